"""Reads and writes arrays in .npz files. Nothing is ever unpickled."""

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

from dtx import seal
from dtx.errors import InputError
from dtx.ir import Names
from dtx.output.guard import FileDestination
from dtx.spec.globs import canonical

Arrays = dict[str, NDArray[Any]]

# A name that would lead out of the folder in which the file is unzipped.
_ESCAPING_PATH = re.compile(r"^/|^[A-Za-z]:[^0-9]|\\|(^|/)\.\./")
_USER_DEFINED = 2  # the value of `dtype.isbuiltin` for types such as bfloat16
# What zipfile and NumPy raise on a damaged file.
_DAMAGE_ERRORS = (
    ValueError,
    EOFError,
    OverflowError,
    MemoryError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    tokenize.TokenError,
)


def read_arrays(path: Path) -> Arrays:
    """The arrays of an .npz file. A key such as `x:0` is read as `x`."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for name in archive.namelist():
                key = canonical(name.removesuffix(".npy"))
                arrays[key] = np.lib.format.read_array(archive.open(name), allow_pickle=False)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE_ERRORS as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{path} holds Python objects, which dtx never unpickles. "
                "Save strings with .astype(bytes), and numbers as regular arrays."
            ) from error
        raise InputError(
            f"{path} is damaged or is not an .npz file: {error}. "
            "Write one with numpy.savez(file, KEY=array)."
        ) from error
    return arrays


def write_arrays(destination: FileDestination, arrays: Arrays) -> list[str]:
    """Write a sealed .npz file, and return warnings.

    A key that is not a safe file name is percent-encoded.
    """
    names = Names(arrays)
    renamed = {
        key: names.unique(quote(key, safe=""))
        for key in arrays
        if _ESCAPING_PATH.search(key) or not key.isprintable()
    }
    content = io.BytesIO()
    # np.savez will not do, since it takes the keys `file` and `allow_pickle` as its own arguments.
    with zipfile.ZipFile(content, "w") as archive:
        # A zip file ends with its comment, so a blank comment reserves the place of the seal.
        archive.comment = bytes(seal.LENGTH)
        for key, array in arrays.items():
            with archive.open(f"{renamed.get(key, key)}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _storable(array), allow_pickle=False)
    destination.write(seal.sealed(content.getvalue()[: -seal.LENGTH]))

    warnings = [
        f"{key} is no safe name in a zip file, so it is stored as {name}"
        for key, name in renamed.items()
    ]
    for key, array in arrays.items():
        if array.dtype.hasobject and any(string[-1:] == b"\0" for string in array.flat):
            warnings.append(
                f"some strings of {key} end in NUL bytes, "
                f"which NumPy drops when it reads {destination.path}"
            )
    return warnings


def _storable(array: NDArray[Any]) -> NDArray[Any]:
    """Strings become bytes, and number types that NumPy lacks, such as bfloat16, become float32."""
    if array.dtype.hasobject:
        return array.astype(bytes)
    if array.dtype.isbuiltin == _USER_DEFINED:
        return array.astype(np.float32)
    return array
