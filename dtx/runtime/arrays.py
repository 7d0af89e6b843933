"""Arrays in .npz files. Nothing is ever unpickled."""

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

Arrays = dict[str, NDArray[Any]]

_PATH = re.compile(r"^/|^[A-Za-z]:[^0-9]|\\|(^|/)\.\./")
_DAMAGE = (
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
    try:
        with zipfile.ZipFile(path) as archive:
            return {
                name.removesuffix(".npy").removesuffix(":0"): np.lib.format.read_array(
                    archive.open(name), False
                )
                for name in archive.namelist()
            }
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        if "allow_pickle" in str(error):
            advice = "Save strings with .astype(bytes), and numbers as regular arrays."
            raise InputError(
                f"{path} holds Python objects, which dtx never unpickles. {advice}"
            ) from error
        advice = "Write one with numpy.savez(file, KEY=array)."
        raise InputError(f"{path} is damaged or is not an .npz file: {error}. {advice}") from error


def write_arrays(destination: FileDestination, arrays: Arrays) -> list[str]:
    """Strings are stored as bytes, and number types that NumPy lacks, such as bfloat16, as float32.

    A key that would lead out of the folder in which the file is unzipped is percent-encoded. Returns warnings.
    """
    content, names = io.BytesIO(), Names(arrays)
    renamed = {
        key: names.unique(quote(key, safe=""))
        for key in arrays
        if _PATH.search(key) or not key.isprintable()
    }
    # Not np.savez, which takes the keys `file` and `allow_pickle` for its own arguments.
    with zipfile.ZipFile(content, "w") as archive:
        archive.comment = bytes(
            seal.LENGTH
        )  # A zip file ends with its comment, and the seal takes that place.
        for key, array in arrays.items():
            if array.dtype.hasobject or array.dtype.isbuiltin == 2:
                array = array.astype(bytes if array.dtype.hasobject else np.float32)
            with archive.open(f"{renamed.get(key, key)}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
    path = destination.path
    destination.write(seal.sealed(content.getvalue()[: -seal.LENGTH]))
    cut = [
        key
        for key, array in arrays.items()
        if array.dtype.hasobject and any(s[-1:] == b"\0" for s in array.flat)
    ]
    return [
        *(
            f"{key} is no safe name in a zip file, so it is stored as {name}"
            for key, name in renamed.items()
        ),
        *(
            f"some strings of {key} end in NUL bytes, which NumPy drops when it reads {path}"
            for key in cut
        ),
    ]
