"""Reads a user's inputs from an .npz or a TFRecord file, and fits them to a signature."""

import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, nearest
from dtx.files import refuse_url
from dtx.ir import FLOATS, DType
from dtx.output.folder import NamedSignature, OutputFolder
from dtx.runtime.arrays import Arrays, read_arrays
from dtx.spec import InputSizes
from dtx.text import shape_text
from dtx.tf.records import read_records


class InputFile:
    """The contents of an input file: arrays by key, or serialized records."""

    def __init__(self, path: Path) -> None:
        refuse_url(path)
        self.path = path
        self._arrays: Arrays = {}
        self._records: list[bytes] | None = None
        if path.suffix in (".npz", ".npy") or zipfile.is_zipfile(path):
            self._arrays = read_arrays(path)
        else:
            self._records = _read_tfrecord(path)

    @property
    def sizes(self) -> InputSizes:
        shapes = {key: array.shape for key, array in self._arrays.items()}
        return InputSizes(shapes, records=len(self._records or ()))

    def refuse_unknown_keys(self, folder: OutputFolder) -> None:
        """Raise InputError if the file has an array that no signature takes."""
        known = {
            key for signature in folder.signatures.values() for key in signature.inputs_by_any_key
        }
        unknown = self._arrays.keys() - known
        if not unknown:
            return
        key = min(unknown)
        advice = nearest(key, known)
        if not advice:
            advice = f" Its inputs are: {', '.join(sorted(known)) or 'none'}."
        raise InputError(f"{self.path} holds {key!r}, which is not an input of the model.{advice}")

    def inputs_of(self, signature: NamedSignature, folder: OutputFolder) -> Arrays:
        """The inputs for one signature. Raises InputError if the file does not fit it."""
        if self._records is None:
            arrays = self._arrays
        else:
            arrays = as_batch(self._records, signature, self.path)
        return as_inputs(arrays, signature, self.path, lambda: folder.defaults(signature.name))

    def inputs_of_each(
        self, names: Iterable[str], folder: OutputFolder
    ) -> tuple[dict[str, Arrays], dict[str, InputError]]:
        """The inputs for each of these signatures that the file fits, and errors for the others."""
        self.refuse_unknown_keys(folder)
        inputs = {}
        errors = {}
        for name in names:
            try:
                inputs[name] = self.inputs_of(folder.signatures[name], folder)
            except InputError as error:
                errors[name] = error
        return inputs, errors


def _read_tfrecord(path: Path) -> list[bytes]:
    try:
        records = list(read_records(path))
    except ValueError as error:
        raise InputError(
            f"{path} is not an .npz file, nor a whole TFRecord file: {error}"
        ) from error
    if not records:
        raise InputError(
            f"{path} holds no records. Give an .npz file, or a TFRecord file with at least one."
        )
    return records


def read_inputs(path: Path, folder: OutputFolder, signature: NamedSignature) -> Arrays:
    """The inputs in a file, fitted to one signature."""
    file = InputFile(path)
    file.refuse_unknown_keys(folder)
    return file.inputs_of(signature, folder)


def as_batch(records: list[bytes], signature: NamedSignature, origin: Path | str) -> Arrays:
    """Serialized records as one batch for the signature's only string input."""
    keys = [key for key, described in signature.inputs.items() if described.dtype is DType.string]
    if len(keys) != 1:
        raise InputError(
            f"the records in {origin} need one string input, and {signature.name} has {len(keys)}"
        )
    (key,) = keys
    shape = signature.inputs[key].shape
    batch = np.array(records, object)
    if shape:
        trailing_ones = [1] * (len(shape) - 1)
        batch = batch.reshape([-1, *trailing_ones])
    elif shape is not None and len(records) == 1:
        batch = batch.reshape([])
    return {key: batch}


def as_inputs(
    arrays: Arrays,
    signature: NamedSignature,
    origin: Path | str,
    defaults: Callable[[], Arrays] = dict,
) -> Arrays:
    """The arrays that a signature takes, in its dtypes. One InputError lists every mismatch."""
    inputs = {}
    faults = []
    for key, expected in signature.inputs.items():
        wanted = f"{expected.dtype} {shape_text(expected.shape)}"
        names = [key, *expected.aliases]
        given = [arrays[name] for name in names if name in arrays]
        array = given[0] if given else defaults().get(key)
        if array is None:
            faults.append(f"{key} is missing; it must be {wanted}")
        elif len(given) > 1:
            faults.append(f"{' and '.join(names)} name one tensor; give only one of them")
        elif not has_shape(array, expected.shape):
            faults.append(f"{key} has the shape {shape_text(array.shape)}; it must be {wanted}")
        elif (value := converted(array, expected.dtype)) is None:
            faults.append(f"{key} is {array.dtype}; it must be {wanted}")
        else:
            inputs[key] = value
    if faults:
        raise InputError(f"{origin} does not fit the signature {signature.name}:", *faults)
    return inputs


def has_shape(array: NDArray[Any], expected: list[int | None] | None) -> bool:
    if expected is None:
        return True
    if array.ndim != len(expected):
        return False
    return all(wanted in (None, size) for size, wanted in zip(array.shape, expected, strict=True))


def converted(array: NDArray[Any], dtype: DType) -> NDArray[Any] | None:
    """The array in `dtype`. None if that is another kind of number, or would change a value."""
    if dtype is DType.string:
        if array.dtype.kind == "U":
            return np.char.encode(array, "utf-8", "surrogatepass").astype(object)
        return array.astype(object) if array.dtype.kind in "SO" else None
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind == "V":  # NumPy saves bfloat16 as raw bytes.
        is_raw = dtype.numpy.kind == "V" and not array.dtype.names and array.itemsize == dtype.size
        return array.view(dtype.numpy) if is_raw else None
    wanted_kind = "f" if dtype in FLOATS else _kind(dtype.numpy)
    if _kind(array.dtype) != wanted_kind:
        return None
    with np.errstate(all="ignore"):
        cast = array.astype(dtype.numpy)
    is_nan = array != array
    return cast if np.all((cast == array) | is_nan) else None


def _kind(dtype: np.dtype[Any]) -> str:
    """NumPy's letter for the kind of a type, with signed and unsigned integers as one kind."""
    return "i" if dtype.kind == "u" else dtype.kind
