"""The components of validation that can be tested without an expanded model."""

import io
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from dtx.errors import InputError
from dtx.ir.dtypes import DType
from dtx.output.guard import FileDestination
from dtx.report.document import Input
from dtx.runtime.arrays import read_arrays, write_arrays
from dtx.runtime.inputs import as_inputs
from dtx.validation.comparison import Expectation, tolerance_for
from dtx.validation.inputs.random_source import RandomSource, Style
from dtx.validation.inputs.resizing import other_sizes

HERE = Path("here")


UNPLACED = {"local_shape": None, "origin": "spec", "spec_line": 0}


def signature(**inputs):
    described = {
        key: Input(
            dtype,
            [*shape],
            [size or 6 for size in shape],
            splits=None,
            index_limit=next(iter(limit), None),
            **UNPLACED,
        )
        for key, (dtype, shape, *limit) in inputs.items()
    }
    return SimpleNamespace(
        name="s", inputs=described, fallbacks=[], may_loop_forever=False, tensors={}
    )


def make_inputs(described, style, words=()):
    rng = RandomSource(np.random.default_rng(0), words, style)
    return {
        key: rng.array(v.dtype, v.sample_shape, v.index_limit)
        for key, v in described.inputs.items()
    }


def test_error_is_relative_to_the_largest_magnitude():
    expected = Expectation(np.array([100.0, 0.0]), 1e-4)
    assert expected.compare(np.array([100.0, 0.005])).passed
    assert expected.compare(np.array([100.0, 0.02])).error == pytest.approx(2e-4)


def test_mask_values_do_not_hide_errors_beside_them():
    expected = Expectation(np.array([-1e9, 1.0, -np.inf]), 1e-4)
    assert expected.compare(np.array([-1e9 + 64, 1.0, -np.inf])).passed
    assert not expected.compare(np.array([-1e9, 1.1, -np.inf])).passed


@pytest.mark.parametrize(
    "got",
    [
        np.array([1.0, 2.0]),
        np.array([np.nan, np.nan]),
        np.array([[1.0, np.nan]]),
        np.float32([1, np.nan]),
    ],
)
def test_nans_shapes_and_dtypes_must_be_the_same(got):
    expected = Expectation(np.array([1.0, np.nan]), 1e-4)
    assert expected.compare(np.array([1.0, np.nan])).passed
    assert expected.compare(got).as_match().error is None and not expected.compare(got).passed


def test_integers_and_strings_must_be_equal():
    assert tolerance_for([DType.int32, DType.string]) == 0 < tolerance_for([DType.float64])
    assert tolerance_for([DType.float32, DType.bfloat16]) == tolerance_for([DType.bfloat16])
    assert not Expectation(np.array([10**15, 1]), 0).compare(np.array([10**15 + 1, 1])).passed
    words = np.array([b"a", b"b"], object)
    assert str(Expectation(words, 0).compare(words[[0, 0]])) == "50% of its elements differ"


def test_a_small_update_that_goes_missing_is_seen():
    before = np.linspace(1, 2, 100, dtype=np.float32)
    after = before + np.float32(1e-5)
    assert Expectation(after, 1e-4).compare(before).passed
    assert not Expectation(after, 1e-4, before).compare(before).passed
    assert Expectation(after, 1e-4, before).compare(np.nextafter(after, 9)).passed


def test_made_up_inputs_are_valid():
    described = signature(
        ids=("int32", (None, 9), 5), attention_mask=("int64", (None, 9)), word=("string", (50,))
    )
    made = make_inputs(described, Style.VARIED, [b"de"])
    made["attention_mask"] = RandomSource(np.random.default_rng(0), [], Style.VARIED).mask(
        DType.int64, (6, 9)
    )
    assert made["ids"].dtype == np.int32 and set(made["ids"].flat) == set(range(5))
    assert set(made["attention_mask"].flat) == {0, 1} and made["attention_mask"][:, 0].all()
    assert b"de" in made["word"] and len(set(made["word"])) == 2
    varied = [
        {key: each.shape for key, each in call.items()}
        for call in other_sizes(described, made, devices=4)
    ]
    assert varied == [
        {"ids": (rows, 9), "attention_mask": (rows, 9), "word": (50,)} for rows in (7, 3, 1, 0)
    ]


@pytest.mark.parametrize("style", Style)
def test_every_dtype_can_be_made_up_written_and_read(style, tmp_path):
    names = [
        "float16",
        "bfloat16",
        "float64",
        "complex64",
        "int8",
        "uint8",
        "uint64",
        "bool",
        "string",
    ]
    described = signature(file=("float32", ()), **{name: (name, (2, 3)) for name in names})
    made = make_inputs(described, style)
    write_arrays(FileDestination(tmp_path / "a.npz"), made)
    assert set(np.load(tmp_path / "a.npz")) == set(made)
    read = as_inputs(read_arrays(tmp_path / "a.npz"), described, HERE)
    assert {k: (v.dtype, v.tolist()) for k, v in read.items()} == {
        k: (v.dtype, v.tolist()) for k, v in made.items()
    }


def test_inputs_are_converted_only_without_loss(tmp_path):
    described = signature(ids=("int32", (None,)), x=("bfloat16", (1,)), word=("string", ()))
    np.savez(tmp_path / "a.npz", ids=np.array([7]), x=np.ones(1, ml_dtypes.bfloat16), word="né")
    good = as_inputs(read_arrays(tmp_path / "a.npz"), described, HERE)
    assert (good["ids"].dtype, good["x"][0], good["word"][()]) == (np.int32, 1, "né".encode())
    with pytest.raises(InputError) as error:
        as_inputs({"ids": np.array([1 << 40]), "x": np.ones(2)}, described, HERE)
    assert str(error.value).splitlines()[1:] == [
        "  ids is int64; it must be int32 [?]",
        "  x has the shape [2]; it must be bfloat16 [1]",
        "  word is missing; it must be string []",
    ]
    with pytest.raises(InputError, match="ids is float64"):
        as_inputs(good | {"ids": np.ones(1), "word": np.array("")}, described, HERE)


def test_nothing_is_unpickled(tmp_path):
    np.savez(tmp_path / "objects.npz", x=np.array([{}], object))
    with pytest.raises(InputError, match="never unpickles"):
        read_arrays(tmp_path / "objects.npz")
    (tmp_path / "pickle.npz").write_bytes(pickle.dumps({"x": 1}))
    with pytest.raises(InputError, match=r"not an \.npz file"):
        read_arrays(tmp_path / "pickle.npz")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_damaged_npz_files(save, tmp_path):
    rng, content, refused = random.Random(0), io.BytesIO(), 0
    save(content, x=np.arange(20))
    good = content.getvalue()
    for _ in range(500):
        at = rng.randrange(len(good))
        (tmp_path / "a.npz").write_bytes(
            good[:at] + rng.choice([b"", rng.randbytes(1) + good[at + 1 :]])
        )
        try:
            assert all(
                array.tolist() == list(range(20))
                for array in read_arrays(tmp_path / "a.npz").values()
            )
        except InputError:
            refused += 1
    assert refused > 250
