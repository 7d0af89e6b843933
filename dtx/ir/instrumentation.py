"""What happens after each pass, when debugging asks for it.

DTX_VERIFY_EACH=1   runs the verifier, so that a fault is blamed on the pass that made it
DTX_DUMP_DIR=DIR    writes the graph or the program to DIR/run-N/SIGNATURE/NN-PASS.txt
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from urllib.parse import quote

from dtx.errors import InputError
from dtx.ir.verifier import Malformed
from dtx.text import printable

_LONGEST_FOLDER_NAME = 200  # file systems take 255 bytes


def after_pass(
    name: str, signature: str, lines: Callable[[], Iterable[str]], verify: Callable[[], None]
) -> None:
    """`lines` prints what the pass has left, and `verify` checks it. Both run only on request."""
    if root := os.environ.get("DTX_DUMP_DIR"):
        _dump(Path(root), signature, name, lines())
    if verifies_each():
        try:
            verify()
        except Malformed as error:
            raise Malformed(f"after the pass {name}, {error}") from error


def verifies_each() -> bool:
    return bool(os.environ.get("DTX_VERIFY_EACH"))


def _dump(root: Path, signature: str, name: str, lines: Iterable[str]) -> None:
    # A signature's name comes from the model, and must not lead out of the folder.
    folder_name = quote(signature, safe="").replace(".", "%2E")[:_LONGEST_FOLDER_NAME]
    try:
        folder = _run_folder(root) / folder_name
        folder.mkdir(exist_ok=True)
        number = len(os.listdir(folder)) + 1
        text = "".join(f"{printable(line)}\n" for line in lines)
        (folder / f"{number:02}-{name}.txt").write_text(text, "utf-8")
    except OSError as error:
        raise InputError(
            f"cannot write to DTX_DUMP_DIR={root}: {error.strerror}. "
            "Name a folder that you can write to, or unset the variable."
        ) from None


@functools.cache
def _run_folder(root: Path) -> Path:
    """A new folder for this process, so that it replaces no earlier dump."""
    root.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = root / f"run-{next(numbers)}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
