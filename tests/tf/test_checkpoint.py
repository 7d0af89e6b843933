"""The checkpoint reader and writer, against TensorFlow's own."""

import itertools
import random
import tracemalloc
from pathlib import Path

import cramjam
import numpy as np
import pytest
import tensorflow as tf

from dtx.errors import ModelError
from dtx.ir.dtypes import DType
from dtx.sharding.layout import Layout
from dtx.sharding.mesh import Mesh
from dtx.tf.checkpoint import Checkpoint, CheckpointWriter, reader
from dtx.tf.checkpoint import table as table_format
from dtx.tf.checkpoint.encoding import extend_crc, masked, varints
from dtx.tf.checkpoint.table import read_table, write_table

NUMBERS = np.arange(-30, 180).reshape(5, 6, 7)
KINDS = [
    "float32",
    "float64",
    "float16",
    "bfloat16",
    "int8",
    "int32",
    "int64",
    "uint8",
    "bool",
    "complex64",
]
TENSORS = {name: NUMBERS.astype(DType[name].numpy) for name in KINDS} | {
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((3, 0), np.int32),
    "wörds": np.array([[b"", b"a\0"], [b"x" * 300, b"\xff"]], object),
    "word": np.array(b"one\0", object),
}


def save(prefix, tensors):
    names, values = list(tensors), [tf.constant(value) for value in tensors.values()]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=names, shape_and_slices=[""] * len(names), tensors=values
    )
    return prefix


def save_partitioned(prefix, whole, row_cuts):
    spans = list(itertools.pairwise(row_cuts))
    slices = [
        f"{whole.shape[0]} 4 3 {a},{b - a}:{column},2:-" for a, b in spans for column in (0, 2)
    ]
    parts = [whole[a:b, column : column + 2] for a, b in spans for column in (0, 2)]
    tf.raw_ops.SaveV2(
        prefix=str(prefix), tensor_names=["w"] * len(parts), shape_and_slices=slices, tensors=parts
    )
    return prefix


def assert_same(got, want):
    assert (got.dtype, got.shape, got.tolist()) == (want.dtype, want.shape, want.tolist())


def test_reads_what_tensorflow_wrote_in_several_shards(tmp_path):
    items = list(TENSORS.items())
    halves = [str(save(tmp_path / f"half{n}", dict(items[n::2]))) for n in range(2)]
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=halves, destination_prefix=str(tmp_path / "all"), delete_old_dirs=False
    )
    checkpoint = Checkpoint(tmp_path / "all")
    assert sorted(checkpoint) == sorted(TENSORS)
    assert "scalar" in checkpoint and "other" not in checkpoint
    assert (checkpoint.entry("bfloat16").dtype, checkpoint.entry("bfloat16").shape) == (
        DType.bfloat16,
        (5, 6, 7),
    )
    for key, value in TENSORS.items():
        assert_same(checkpoint.read(key), value)


def test_tensorflow_reads_what_dtx_wrote(tmp_path):
    tensors = TENSORS | {f"w/block_{n}": np.array([n]) for n in reversed(range(2500))}
    with CheckpointWriter(tmp_path / "new/variables") as writer:
        for key, value in tensors.items():
            dtype = DType(tf.as_dtype(value.dtype).as_datatype_enum)
            writer.add(key, dtype, value.shape, np.array_split(value.ravel(), 3))
    stock, own = (
        tf.train.load_checkpoint(str(tmp_path / "new/variables")),
        Checkpoint(tmp_path / "new/variables"),
    )
    assert set(stock.get_variable_to_shape_map()) == set(tensors)
    for key, value in tensors.items():
        assert_same(np.asarray(stock.get_tensor(key), value.dtype), value)
        assert_same(own.read(key), value)


def test_a_failed_writer_leaves_no_index(tmp_path):
    with (
        pytest.raises(ValueError, match="given 2 elements"),
        CheckpointWriter(tmp_path / "c") as writer,
    ):
        writer.add("w", DType.int64, [3], [np.arange(2)])
    assert not (tmp_path / "c.index").exists()


@pytest.mark.parametrize("chunk_bytes", [8, 40, 200, 1 << 20])
@pytest.mark.parametrize("kind", ["plain", "partitioned", "strings"])
def test_blocks(kind, chunk_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", chunk_bytes)
    whole, mesh = np.arange(7 * 4 * 3).reshape(7, 4, 3), Mesh({"x": 2, "y": 3})
    whole = whole.astype(bytes).astype(object) if kind == "strings" else whole
    prefix = tmp_path / "c"
    checkpoint = Checkpoint(
        save(prefix, {"w": whole})
        if kind == "plain"
        else save_partitioned(prefix, whole, [0, 3, 7])
    )
    for written in (
        ["x", "y", None],
        [None, None, ["y", "x"]],
        ["y", {"axes": "x", "groups": 2}, None],
    ):
        layout = Layout.parse(written)
        for device in range(mesh.devices):
            ranges = [
                split.ranges(size, mesh, device)
                for split, size in zip(layout.dims, whole.shape, strict=True)
            ]
            chunks = list(checkpoint.read_block("w", ranges))
            assert [x for chunk in chunks for x in chunk] == list(
                layout.block(whole, mesh, device).flat
            )
            assert all(chunk.nbytes <= chunk_bytes for chunk in chunks)


def test_partitions_with_long_offsets(tmp_path):
    whole = np.arange(9000 * 12).reshape(9000, 4, 3)
    checkpoint = Checkpoint(
        save_partitioned(tmp_path / "c", whole, [0, 63, 64, 128, 8191, 8192, 9000])
    )
    assert list(checkpoint) == ["w"]
    assert_same(checkpoint.read("w"), whole)


def test_a_block_is_streamed_in_little_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CHUNK_BYTES", 1 << 16)
    checkpoint = Checkpoint(save(tmp_path / "c", {"w": np.ones((2, 1 << 21), np.float32)}))
    tracemalloc.start()
    total = sum(chunk.sum() for chunk in checkpoint.read_block("w", [[range(2)], [range(1 << 20)]]))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 1 << 21 and peak < 1 << 20


@pytest.mark.parametrize("key", ["float32", "wörds"])
def test_damaged_data_is_found_before_a_block_is_given(key, tmp_path):
    prefix = save(tmp_path / "c", {key: TENSORS[key]})
    data = tmp_path / "c.data-00000-of-00001"
    good, corner = data.read_bytes(), [[range(1)]] * TENSORS[key].ndim
    for content, cause in ((good[:-1] + b"?", "fails its checksum"), (good[:-1], "cut short")):
        data.write_bytes(content)
        with pytest.raises(ModelError, match=f"damaged at the tensor '{key}'.*{cause}"):
            next(Checkpoint(prefix).read_block(key, corner))
    data.unlink()
    checkpoint = Checkpoint(prefix)
    assert checkpoint.entry(key).shape == TENSORS[key].shape
    with pytest.raises(ModelError, match="No such file"):
        checkpoint.read(key)


def test_the_fingerprint_follows_the_values(tmp_path):
    prints = [
        Checkpoint(save(tmp_path / str(n), {"w": NUMBERS + n // 2})).fingerprint for n in range(3)
    ]
    assert prints[0] == prints[1] != prints[2]


def read_all(prefix):
    checkpoint = Checkpoint(prefix)
    keys = list(checkpoint)
    return {key: checkpoint.read(key).tolist() for key in keys}


def test_a_fuzzed_index_is_refused_or_read_right(tmp_path):
    rng, prefix = random.Random(0), save(tmp_path / "c", TENSORS)
    index = Path(f"{prefix}.index")
    good, expected, refused = index.read_bytes(), read_all(prefix), 0
    for _ in range(600):
        at = rng.randrange(len(good))
        index.write_bytes(
            rng.choice([good[:at], good[:at] + rng.randbytes(1) + good[at + 1 :], good[at:]])
        )
        try:
            assert read_all(prefix) == expected
        except ModelError:
            refused += 1
    assert refused > 500


def test_fuzzed_entries_with_valid_checksums_raise_only_model_errors(tmp_path):
    rng, refused = random.Random(0), 0
    for prefix in (
        save(tmp_path / "c", TENSORS),
        save_partitioned(tmp_path / "p", np.ones((7, 4, 3)), [0, 3, 7]),
    ):
        index = Path(f"{prefix}.index")
        table = read_table(index.read_bytes())
        for _ in range(500):
            key = rng.choice(list(table))
            value = bytearray(table[key])
            at = rng.randrange(len(value))
            value[at : at + 1] = rng.choice(
                [rng.randbytes(1), bytes([rng.randrange(32)]), b"\xff" * 8 + b"\x7f"]
            )
            index.write_bytes(write_table(table | {key: bytes(value)}))
            try:
                read_all(prefix)
            except ModelError:
                refused += 1
    assert refused > 800


def snappy_table(table, spoil=bytes):
    """As write_table, with each block compressed."""
    data = bytearray()

    def append(entries):
        block = spoil(cramjam.snappy.compress_raw(table_format._block(entries))) + b"\1"
        handle = varints(len(data), len(block) - 1)
        data.extend(block + masked(extend_crc(0, block)).to_bytes(4, "little"))
        return handle

    index = [(max(table), append(sorted(table.items())))]
    footer = append([]) + append(index)
    return bytes(data) + footer.ljust(40, b"\0") + table_format._MAGIC


def test_an_index_compressed_with_snappy(tmp_path):
    save(
        tmp_path / "c",
        tensors := {f"layer_{at}/kernel": np.full(3, at, np.float32) for at in range(40)},
    )
    table = read_table((index := tmp_path / "c.index").read_bytes())
    index.write_bytes(snappy_table(table))
    for read in (
        tf.train.load_checkpoint(str(tmp_path / "c")).get_tensor,
        Checkpoint(tmp_path / "c").read,
    ):
        assert all(read(key).tolist() == value.tolist() for key, value in tensors.items())
    for spoil in (
        lambda block: bytes(block)[:-3],
        lambda block: b"\xff\xff\xff\xff\x0f" + bytes(block),
    ):
        index.write_bytes(snappy_table(table, spoil))
        with pytest.raises(ModelError, match="compressed"):
            Checkpoint(tmp_path / "c")
