"""Reading and writing a machine's file."""

import math

import pytest

from dtx.errors import InputError, SpecError
from dtx.ir import DType
from dtx.machine import Link, OpKind, read_machine
from dtx.machine.writing import machine_text
from dtx.planning.topology import Topology
from dtx.sharding import Mesh
from tests.support.machines import TWO_WORKERS


def read(folder, text=TWO_WORKERS, encoding="utf-8"):
    (folder / "m.yaml").write_bytes(text.encode(encoding))
    return read_machine(folder / "m.yaml")


def test_figures_have_units_and_missing_rates_have_substitutes(tmp_path):
    machine = read(tmp_path)
    assert (machine.memory, machine.memory_bandwidth, machine.op_floor) == ((1 << 30,), 1e10, 2e-6)
    assert machine.between_processes == {(0, 1): Link(300e-6, 1e9, 0.1)}
    assert machine.within_process == Link(5e-6, math.inf, 1)
    assert machine.rates.of(OpKind.DEPTHWISE_CONVOLUTION, DType.bfloat16) == 200e9
    assert machine.rates.of(OpKind.SORT, DType.int32) == 2e9


def test_what_is_written_reads_the_same(tmp_path):
    machine = read(tmp_path, TWO_WORKERS.replace("1 GiB", "[1 GiB, 512MiB]"))
    assert read(tmp_path, machine_text(machine, "2 workers")) == machine


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_another_editor_reads_as_a_clean_one(tmp_path, encoding):
    edited = TWO_WORKERS.replace("\n", "\r\n").replace(" us", "\xa0µs")
    assert read(tmp_path, edited, encoding) == read(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        (
            "memory_bandwidth",
            "memory_bandwith",
            r"m.yaml:4: unknown key .* Nearest: memory_bandwidth",
        ),
        ("10 GB/s", "fast", "m.yaml:4: memory_bandwidth: 'fast' is not a bandwidth"),
        ("10 GB/s", "0", "at least 1"),
        ("10 GB/s", "", "is not a bandwidth"),
        ("2 us", "2", "m.yaml:5: op_floor: 2 is not a time: write it as in 5 us"),
        ("2 us", "-2 us", "is not a time"),
        ("float32: 100", "float31: 100", "float32 is missing"),
        ("product", "products", "product is missing"),
        ("overlap: 0.1", "overlap: 10", "from 0 to 1"),
        ("overlap: 0.1", "overlap: .nan", "from 0 to 1"),
        ("0-1", "0-2", "the processes are 0 to 1"),
        ("0-1", "network", "unknown link 'network'"),
        ("  0-1", "  #", "need a link between them"),
        ("1 GiB", "[1GiB, 1GiB, 1GiB]", "one for each process, of which there are 2"),
        ("cpu", "tpu", "neither cpu nor gpu"),
        ("processes: 2", "processes: 99999", "from 1 to 4,096"),
        ("processes: 2", "processes: 2\nprocesses: 3", "given twice"),
        ("{latency: 5 us}", "5 us", "write `key: value` entries"),
        ("device_type", "dtx_machine: 2\ndevice_type", "cannot read that format"),
        (TWO_WORKERS, "mesh: {x: 2}", "not a machine file"),
        (TWO_WORKERS, "", "not a machine file"),
        (TWO_WORKERS, "links: {", "not valid YAML"),
    ],
)
def test_a_fault_is_named_with_its_line(tmp_path, old, new, fault):
    with pytest.raises(SpecError, match=fault):
        read(tmp_path, TWO_WORKERS.replace(old, new))


def test_all_faults_are_listed_together(tmp_path):
    with pytest.raises(SpecError, match="2 faults in the machine file"):
        read(tmp_path, TWO_WORKERS.replace("2 us", "soon").replace("cpu", "abacus"))


def test_the_processes_and_the_type_of_device_follow_from_the_machine(tmp_path):
    read(tmp_path, TWO_WORKERS.replace("cpu", "gpu") + "devices_per_process: 4\n")
    topology = Topology.from_options(tmp_path / "m.yaml")
    assert topology.device_type == "gpu"
    assert [topology.process_count(Mesh({"x": count})) for count in (4, 5, 32)] == [1, 2, 8]
    with pytest.raises(InputError, match="--machine describes GPUs"):
        Topology.from_options(tmp_path / "m.yaml", device_type="cpu")


def test_a_machine_of_one_process_knows_no_link_between_processes(tmp_path):
    read(tmp_path, TWO_WORKERS.replace("processes: 2", "").replace("  0-1", "  #"))
    with pytest.raises(InputError, match="calibrate with --workers"):
        Topology.from_options(tmp_path / "m.yaml", processes=2)
