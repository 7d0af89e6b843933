"""A user's inputs, from an .npz or a TFRecord file, fitted to a signature."""

import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, nearest
from dtx.files import refuse_url
from dtx.ir import FLOATS, DType
from dtx.output.folder import Folder, NamedSignature
from dtx.runtime.arrays import Arrays, read_arrays
from dtx.text import shape_text
from dtx.tf.records import read_records


class InputFile:
    """Holds arrays by key, or records."""

    def __init__(self, path: Path) -> None:
        refuse_url(path)
        self.path, self._arrays, self._records = path, Arrays(), None
        if path.suffix in (".npz", ".npy") or zipfile.is_zipfile(path):
            self._arrays = read_arrays(path)
            return
        try:
            self._records = list(read_records(path))
        except ValueError as error:
            raise InputError(
                f"{path} is not an .npz file, nor a whole TFRecord file: {error}"
            ) from error
        if not self._records:
            raise InputError(
                f"{path} holds no records. Give an .npz file, or a TFRecord file with at least one."
            )

    def refuse_unknown_keys(self, folder: Folder) -> None:
        known = {
            key for signature in folder.signatures.values() for key in signature.inputs_by_any_key
        }
        for key in sorted(self._arrays.keys() - known):
            advice = (
                nearest(key, known) or f" Its inputs are: {', '.join(sorted(known)) or 'none'}."
            )
            raise InputError(
                f"{self.path} holds {key!r}, which is not an input of the model.{advice}"
            )

    def inputs_of(self, signature: NamedSignature, folder: Folder) -> Arrays:
        arrays = (
            self._arrays if self._records is None else as_batch(self._records, signature, self.path)
        )
        return as_inputs(arrays, signature, self.path, lambda: folder.defaults(signature.name))


def read_inputs(path: Path, folder: Folder, signature: NamedSignature) -> Arrays:
    (file := InputFile(path)).refuse_unknown_keys(folder)
    return file.inputs_of(signature, folder)


def as_batch(records: list[bytes], signature: NamedSignature, origin: Path) -> Arrays:
    """The records as the batch of the signature's one string input."""
    keys = [key for key, described in signature.inputs.items() if described.dtype is DType.string]
    if len(keys) != 1:
        raise InputError(
            f"the records in {origin} need one string input, and {signature.name} has {len(keys)}"
        )
    shape, batch = signature.inputs[keys[0]].shape, np.array(records, object)
    if shape is None or (not shape and len(records) != 1):
        return {keys[0]: batch}
    return {keys[0]: batch.reshape([-1, *[1] * (len(shape) - 1)] if shape else [])}


def as_inputs(
    arrays: Arrays, signature: NamedSignature, origin: Path, defaults: Callable[[], Arrays] = dict
) -> Arrays:
    """The arrays that a signature takes, in its dtypes. Every misfit is listed in one InputError."""
    inputs, faults = {}, []
    for key, expected in signature.inputs.items():
        wanted = f"{expected.dtype} {shape_text(expected.shape)}"
        given = [arrays[alias] for alias in (key, *expected.aliases) if alias in arrays]
        if (array := given[0] if given else defaults().get(key)) is None:
            faults.append(f"{key} is missing; it must be {wanted}")
        elif len(given) > 1:
            faults.append(
                f"{' and '.join([key, *expected.aliases])} name one tensor; give only one of them"
            )
        elif not _fits(array.shape, expected.shape):
            faults.append(f"{key} has the shape {shape_text(array.shape)}; it must be {wanted}")
        elif (converted := _converted(array, expected.dtype)) is None:
            faults.append(f"{key} is {array.dtype}; it must be {wanted}")
        else:
            inputs[key] = converted
    if faults:
        raise InputError(f"{origin} does not fit the signature {signature.name}:", *faults)
    return inputs


def _fits(shape: tuple[int, ...], expected: list[int | None] | None) -> bool:
    if expected is None:
        return True
    return len(shape) == len(expected) and all(
        want in (None, size) for size, want in zip(shape, expected, strict=True)
    )


def _converted(array: NDArray[Any], dtype: DType) -> NDArray[Any] | None:
    """The array in `dtype`, if that is the same kind of number and changes no value."""
    if dtype is DType.string:
        if array.dtype.kind not in "SUO":
            return None
        return (
            np.char.encode(array, "utf-8", "surrogatepass") if array.dtype.kind == "U" else array
        ).astype(object)
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind == "V":  # NumPy saves bfloat16 as raw bytes
        raw = dtype.numpy.kind == "V" and not array.dtype.names and array.itemsize == dtype.size
        return array.view(dtype.numpy) if raw else None
    if array.dtype.kind.replace("u", "i") != (
        "f" if dtype in FLOATS else dtype.numpy.kind.replace("u", "i")
    ):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    return converted if np.all((converted == array) | (array != array)) else None
