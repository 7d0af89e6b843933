"""The Python modules and shared libraries that register custom ops.

Loading one runs its code, so only the user names them, and never a model, a spec or a report.
TensorFlow has one op registry for each process, so the choice is global too.
"""

import importlib
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dtx.errors import InputError

REGISTRATION_ADVICE = (
    "If it is a custom op, register it with --op-library FILE.so or --import MODULE"
)
_MODULE_FLAG = "--import"
_LIBRARY_FLAG = "--op-library"
_MODULE_ADVICE = "Install it, or put its folder on PYTHONPATH."
_LIBRARY_ADVICE = "Build it for this TensorFlow."


@dataclass(frozen=True)
class CustomOps:
    """What the user has named with --import and --op-library."""

    modules: tuple[str, ...] = ()
    libraries: tuple[str, ...] = ()  # absolute paths

    @property
    def is_empty(self) -> bool:
        return not self.modules and not self.libraries

    @property
    def flags(self) -> list[str]:
        """The command-line words that make the same choice."""
        words = []
        for module in self.modules:
            words += [_MODULE_FLAG, module]
        for library in self.libraries:
            words += [_LIBRARY_FLAG, library]
        return words

    def register(self, tensorflow: Any) -> None:
        """Registers the ops with the `tensorflow` module of this process."""
        # Modules go first, since a library may need what they load.
        for module in self.modules:
            _load(importlib.import_module, _MODULE_FLAG, module)
        for library in self.libraries:
            _load(tensorflow.load_op_library, _LIBRARY_FLAG, library)


def _load(load: Callable[[str], object], flag: str, name: str) -> None:
    try:
        load(name)
    except (Exception, SystemExit) as error:
        cause = " ".join(str(error).split())
        raise _failure(f"{flag} {name} fails: {cause}") from None


def _failure(message: str) -> InputError:
    """The error for a module or library that does not load. The message starts with its flag."""
    advice = _MODULE_ADVICE if message.startswith(_MODULE_FLAG) else _LIBRARY_ADVICE
    return InputError(message[:500], advice)


_chosen = CustomOps()


def chosen() -> CustomOps:
    """The custom ops of the last call of `choose`."""
    return _chosen


def choose(libraries: Sequence[str | Path], modules: Sequence[str]) -> None:
    """Checks and records the user's choice. A process loads it when it first needs TensorFlow."""
    global _chosen
    for library in libraries:
        if not Path(library).is_file():
            raise InputError(
                f"--op-library {library} is not a file. "
                "Give the shared library that defines the op."
            )
    for module in modules:
        if not re.fullmatch(r"\w+(\.\w+)*", module):
            raise InputError(
                f"--import takes the name of a module, such as tensorflow_text, and not {module!r}"
            )
        # Planning may never import the module, so a wrong name could otherwise go unnoticed.
        package = module.partition(".")[0]
        if importlib.util.find_spec(package) is None:
            message = f"--import {module} fails: No module named {package!r}"
            raise InputError(message, _MODULE_ADVICE)
    _chosen = CustomOps(tuple(modules), tuple(os.path.abspath(library) for library in libraries))
