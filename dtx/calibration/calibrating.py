"""Finds the devices of this process or of some workers, and measures each figure of a Machine."""

from functools import partial
from statistics import mean, median
from typing import Any, NamedTuple

from dtx.calibration import links
from dtx.calibration.arithmetic import Processors, rate_keys
from dtx.calibration.capacity import free_memory
from dtx.calibration.rig import Rig
from dtx.calibration.sampling import Sampler
from dtx.errors import InputError, RunError
from dtx.ir import DType
from dtx.machine import Link, Machine, OpKind, Rates
from dtx.progress import SILENT, Progress
from dtx.runtime.cluster import Cluster, Workers
from dtx.runtime.cores import usable_cores
from dtx.runtime.gpus import all_gpus
from dtx.runtime.quiet import tf
from dtx.runtime.session import device_incarnations, session_config
from dtx.runtime.tf_errors import Rejected
from dtx.text import counted

# Most of a model's time goes to these.
_MAIN_KINDS = (OpKind.PRODUCT, OpKind.CONVOLUTION, OpKind.ELEMENTWISE)


class Calibration(NamedTuple):
    machine: Machine
    measured_on: str  # such as "2 workers"


def calibrate(workers: Workers, device_type: str, progress: Progress = SILENT) -> Calibration:
    """Measures the CPUs or the GPUs. Other work on them meanwhile lowers the figures."""
    # Local workers get two CPU devices, so that the link between those can be measured.
    with workers.connect(2 * (workers.workers or 1), progress=progress) as cluster:
        progress.start("Finding the devices")
        rig = _rig(cluster, on_gpus=device_type == "gpu")
        try:
            machine = _measure(rig, workers, device_type, progress)
        except Rejected as error:
            raise RunError(f"TensorFlow fails on these devices: {error}") from error
    if cluster:
        return Calibration(machine, counted(len(cluster.tasks), "worker"))
    if rig.on_gpus:
        return Calibration(machine, counted(machine.devices, "GPU"))
    return Calibration(machine, f"one process with {counted(usable_cores(), 'core')}")


def _rig(cluster: Cluster | None, on_gpus: bool) -> Rig:
    config = _config(cluster, on_gpus)
    names = sorted(device_incarnations(cluster, config), key=lambda name: (len(name), name))
    kind = "GPU" if on_gpus else "CPU"
    prefixes = [task.device for task in cluster.tasks] if cluster else ["/job:localhost"]
    devices = [
        [name for name in names if name.startswith(f"{prefix}/") and f"/device:{kind}:" in name]
        for prefix in prefixes
    ]
    if not all(devices):
        where = "some worker" if cluster else "this machine"
        raise InputError(f"TensorFlow finds no GPU on {where}. Drop --device-type to measure CPUs.")
    return Rig(config, cluster, devices, on_gpus)


def _config(cluster: Cluster | None, on_gpus: bool) -> Any:
    """No optimiser runs, since it would merge or drop ops whose results nobody uses."""
    config = session_config(2, all_gpus() if on_gpus and not cluster else None)
    config.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    config.allow_soft_placement = on_gpus  # Ops on strings run on the CPU beside a GPU.
    return config


def _measure(rig: Rig, workers: Workers, device_type: str, progress: Progress) -> Machine:
    memory = free_memory(rig)
    processors = Processors(rig)
    sampler = Sampler()
    memory_bandwidth = sampler.add(processors.memory_bandwidth)
    op_floor = sampler.add(processors.op_floor)
    speedup_when_alone = sampler.add(processors.speedup_when_alone)
    narrow_rate = sampler.add(partial(processors.narrow_rate, False))
    # A device may lack a kernel, and TensorFlow may lack XLA.
    compiled_call_floor = sampler.add(processors.compiled_call_floor, may_fail=True)
    compiled_narrow_rate = sampler.add(partial(processors.narrow_rate, True), may_fail=True)
    rates = {
        key: sampler.add(
            partial(processors.rate, key),
            may_fail=key != (OpKind.PRODUCT, DType.float32, False),
            repeats=key.dtype == DType.float32 and key.kind in _MAIN_KINDS,
        )
        for key in rate_keys()
    }
    client = sampler.add(partial(links.client_link, rig))
    within_process = sampler.add(partial(_link_within_process, rig))
    between_processes = {
        (first, second): sampler.add(
            partial(links.link_between, rig, rig.devices[first][0], rig.devices[second][0])
        )
        for first, second in links.pairs_to_measure(len(rig.devices))
    }
    sampler.run(progress)

    def peak_rates(is_compiled: bool, narrow: list[float]) -> Rates:
        measured = {
            key: median(samples)
            for key, samples in rates.items()
            if samples and key.is_compiled == is_compiled
        }
        return processors.peak_rates(measured, median(narrow))

    # The CPU devices that this process has made up say nothing about the user's.
    has_own_devices = rig.on_gpus or workers.cluster is not None
    devices_per_process = min(map(len, rig.devices)) if has_own_devices else 1
    if rig.on_gpus and len(memory) != len(rig.devices) * devices_per_process:
        memory = (min(memory),)
    return Machine(
        rates=peak_rates(False, narrow_rate),
        compiled_rates=peak_rates(True, compiled_narrow_rate) if compiled_narrow_rate else None,
        memory_bandwidth=median(memory_bandwidth),
        op_floor=median(op_floor),
        compiled_call_floor=median(compiled_call_floor or [0]),
        speedup_when_alone=median(speedup_when_alone),
        client=_typical_link(client),
        within_process=_typical_link(within_process),
        between_processes={pair: _typical_link(each) for pair, each in between_processes.items()},
        device_type=device_type,
        processes=len(rig.devices),
        devices_per_process=devices_per_process,
        memory=memory,
    )


def _typical_link(samples: list[Link]) -> Link:
    """Busy devices fall in and out of step, and over a long call their waits average out."""
    return Link(
        latency=mean(link.latency for link in samples),
        bandwidth=median(link.bandwidth for link in samples),
        overlap=median(link.overlap for link in samples),
    )


def _link_within_process(rig: Rig) -> Link:
    """That between the first and the last device of a process, which is likely its slowest."""
    first, *others = rig.devices[0]
    if others:
        return links.link_between(rig, first, others[-1])
    if not rig.on_gpus:
        return Link(latency=0)
    # A second GPU could at least be reached by way of the CPU's memory.
    cpu = tf.DeviceSpec.from_string(first).replace(device_type="CPU", device_index=0)
    return links.link_between(rig, first, cpu.to_string())
