"""Inputs and outputs in .npz files. Nothing is ever unpickled."""

import io
import re
import tokenize
import zipfile
import zlib
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
from numpy.typing import NDArray

from dtx.errors import InputError, nearest
from dtx.files import write_atomically
from dtx.ir import FLOATS, DType, Names
from dtx.output.folder import NamedSignature
from dtx.text import shape_text

Arrays = dict[str, NDArray[Any]]

_PATH = re.compile(r"^/|^[A-Za-z]:[^0-9]|\\|(^|/)\.\./")
_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error, tokenize.TokenError)


def read_arrays(path: Path) -> Arrays:
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy").removesuffix(":0"): np.lib.format.read_array(archive.open(name), False)
                for name in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            advice = "Save strings with .astype(bytes), and numbers as regular arrays."
            raise InputError(f"{path} holds Python objects, which dtx never unpickles. {advice}") from error
        advice = "Write one with numpy.savez(file, KEY=array)."
        raise InputError(f"{path} is damaged or is not an .npz file: {error}. {advice}") from error


def write_arrays(path: Path, arrays: Arrays) -> list[str]:
    """Strings are stored as bytes, and number types that NumPy lacks, such as bfloat16, as float32.

    A key that would lead out of the folder in which the file is unzipped is percent-encoded. Returns a note on each.
    """
    content, names = io.BytesIO(), Names(arrays)
    renamed = {key: names.unique(quote(key, safe="")) for key in arrays if _PATH.search(key) or not key.isprintable()}
    # Not np.savez, which takes the keys `file` and `allow_pickle` for its own arguments.
    with zipfile.ZipFile(content, "w") as archive:
        for key, array in arrays.items():
            if array.dtype.hasobject or array.dtype.isbuiltin == 2:
                array = array.astype(bytes if array.dtype.hasobject else np.float32)
            with archive.open(f"{renamed.get(key, key)}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    write_atomically(path, content.getvalue())
    return [f"{key} is no safe name in a zip file, so it is stored as {name}" for key, name in renamed.items()]


def refuse_unknown_keys(arrays: Arrays, signatures: list[NamedSignature], origin: Path) -> None:
    known = {key for signature in signatures for key in signature.inputs}
    for key in sorted(arrays.keys() - known):
        advice = nearest(key, known) or f" Its inputs are: {', '.join(sorted(known)) or 'none'}."
        raise InputError(f"{origin} holds {key!r}, which is not an input of the model.{advice}")


def as_inputs(arrays: Arrays, signature: NamedSignature, origin: Path) -> Arrays:
    """The arrays that a signature takes, in its dtypes. Every misfit is listed in one InputError."""
    inputs, faults = {}, []
    for key, expected in signature.inputs.items():
        wanted = f"{expected.dtype} {shape_text(expected.shape)}"
        if key not in arrays:
            faults.append(f"{key} is missing; it must be {wanted}")
        elif not _fits(arrays[key].shape, expected.shape):
            faults.append(f"{key} has the shape {shape_text(arrays[key].shape)}; it must be {wanted}")
        elif (converted := _converted(arrays[key], expected.dtype)) is None:
            faults.append(f"{key} is {arrays[key].dtype}; it must be {wanted}")
        else:
            inputs[key] = converted
    if faults:
        raise InputError(f"{origin} does not fit the signature {signature.name}:", *faults)
    return inputs


def _fits(shape: tuple[int, ...], expected: list[int | None] | None) -> bool:
    if expected is None:
        return True
    return len(shape) == len(expected) and all(want in (None, size) for size, want in zip(shape, expected, strict=True))


def _converted(array: NDArray[Any], dtype: DType) -> NDArray[Any] | None:
    """The array in `dtype`, if that is the same kind of number and changes no value."""
    if dtype is DType.string:
        if array.dtype.kind not in "SU":
            return None
        return (np.char.encode(array, "utf-8") if array.dtype.kind == "U" else array).astype(object)
    if array.dtype == dtype.numpy:
        return array
    if array.dtype.kind == "V":  # NumPy saves bfloat16 as raw bytes
        raw = dtype.numpy.kind == "V" and not array.dtype.names and array.itemsize == dtype.size
        return array.view(dtype.numpy) if raw else None
    if array.dtype.kind.replace("u", "i") != ("f" if dtype in FLOATS else dtype.numpy.kind.replace("u", "i")):
        return None
    with np.errstate(all="ignore"):
        converted = array.astype(dtype.numpy)
    return converted if np.all((converted == array) | (array != array)) else None
