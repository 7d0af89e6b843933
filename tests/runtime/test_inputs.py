"""Files of inputs: records, and what is refused before TensorFlow starts."""

import io
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import dtx
from tests.support.runtime import expand, run
from tests.support.v1_exports import dense, example, export_v1, v1, write_records

RECORDS = [example(size=[1.0, 0.0]), example(size=[0.0, 0.0]), example(size=[2.0, 3.0])]


@pytest.fixture(scope="module")
def out(tmp_path_factory):
    def build():
        records = v1.placeholder(tf.string, [None])
        parsed = tf.io.parse_example(records, {"size": tf.io.FixedLenFeature([2], tf.float32)})
        return {"records": records}, parsed | {"same": records}

    folder = tmp_path_factory.mktemp("records")
    return expand(export_v1(folder, build, numbers=dense), folder / "out", mesh="data=2")


@pytest.mark.parametrize(
    ("name", "compression"), [("a.tfrecord", ""), ("part-00000-of-00001.gz", "GZIP")]
)
def test_records_are_a_batch_and_keep_their_last_bytes(out, name, compression, tmp_path):
    ran = run(
        out, [file := write_records(tmp_path / name, RECORDS, compression)], tmp_path / "y.npz"
    )
    assert (ran.outputs["size"].tolist(), ran.outputs["same"].tolist()) == (
        [[1, 0], [0, 0], [2, 3]],
        RECORDS,
    )
    assert "same end in NUL bytes" in ran.warnings[0]
    assert dtx.validate(out, inputs=file)["warnings"] == [
        f"{file.name} does not fit numbers, so its inputs were made up"
    ]
    with pytest.raises(dtx.InputError, match="need one string input, and numbers has 0"):
        run(out, [file], signature="numbers")


@pytest.mark.parametrize("compression", ["", "GZIP"])
def test_damaged_records_are_refused(out, compression, tmp_path):
    good = write_records(file := tmp_path / "a.tfrecord", RECORDS, compression).read_bytes()
    for damaged in (
        b"",
        good[:5],
        good[:-1],
        good[:30] + bytes([good[30] ^ 1]) + good[31:],
        b"x,y\n1,2\n" * 9,
    ):
        file.write_bytes(damaged)
        with pytest.raises(dtx.InputError, match="TFRecord file"):
            run(out, [file])


@pytest.mark.parametrize("words", [["validate"], ["run", "--signature", "numbers"]])
@pytest.mark.parametrize(("rows", "cause"), [(10**30, "is damaged"), (0, "must be float32 [?, 6]")])
def test_a_bad_file_is_refused_without_tensorflow(out, words, rows, cause, tmp_path):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "<f4", "fortran_order": False, "shape": (rows,)}
    )
    with zipfile.ZipFile(tmp_path / "x.npz", "w") as archive:
        archive.writestr("x.npy", header.getvalue())
    command = [sys.executable, "-m", "dtx", *words, out, "--inputs", tmp_path / "x.npz"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    )
    assert done.returncode == 2 and cause in done.stderr and "tensorflow.python" not in done.stderr
