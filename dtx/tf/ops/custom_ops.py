"""The libraries and modules that register custom ops. Only the user names them: never a model, a spec or a report.

TensorFlow has one registry for the process, and so this choice is the process's too.
"""

import importlib.util
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dtx.errors import InputError

WAY_OUT = "If it is a custom op, register it with --op-library FILE.so or --import MODULE"
_FIND_MODULE = "Install it, or put its folder on PYTHONPATH."
_REGISTER = """
import importlib
import tensorflow as tf
for kind, name in {steps!r}:
    try:
        importlib.import_module(name) if kind == "--import" else tf.load_op_library(name)
    except (Exception, SystemExit) as error:
        raise SystemExit(f"{{kind}} {{name}} fails: {{' '.join(str(error).split())}}")
"""


@dataclass(frozen=True)
class CustomOps:
    steps: tuple[tuple[str, str], ...] = ()  # each a flag and its value

    @property
    def flags(self) -> list[str]:
        return [word for step in self.steps for word in step]

    @property
    def script(self) -> str:
        """Python that imports TensorFlow as `tf` and registers the ops. A failure exits with its cause."""
        return _REGISTER.format(steps=self.steps)


_chosen = CustomOps()


def chosen() -> CustomOps:
    return _chosen


def choose(libraries: Sequence[str | Path], modules: Sequence[str]) -> None:
    """They are loaded when TensorFlow is first needed, in each process that needs it."""
    global _chosen
    for library in libraries:
        if not Path(library).is_file():
            raise InputError(
                f"--op-library {library} is not a file. Give the shared library that defines the op."
            )
    for module in modules:
        if not re.fullmatch(r"\w+(\.\w+)*", module):
            raise InputError(
                f"--import takes the name of a module, such as tensorflow_text, and not {module!r}"
            )
        if (
            importlib.util.find_spec(package := module.partition(".")[0]) is None
        ):  # A plan may never load it.
            raise InputError(f"--import {module} fails: No module named {package!r}", _FIND_MODULE)
    imports = [
        ("--import", module) for module in modules
    ]  # first, since a library may need what they load
    _chosen = CustomOps(
        (*imports, *(("--op-library", os.path.abspath(library)) for library in libraries))
    )


def failure(said: str) -> InputError | None:
    """The error for what the script said as it exited, if a flag is at fault."""
    if found := re.search(r"^--(import|op-library) .* fails: .*", said, re.MULTILINE):
        is_module = found[1] == "import"
        advice = _FIND_MODULE if is_module else "Build it for this TensorFlow."
        return InputError(found[0][:500], advice)
    return None
