"""Shard an exported TensorFlow model over a mesh of devices.

The names in `__all__` are the entire public API. Everything else is internal, and may change.
"""

import importlib

from dtx.version import __version__ as __version__

# Even `typing` is not imported: until `__main__` runs, Ctrl-C prints a traceback, so this module
# must load at once.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from dtx.api import analyze, check, expand, validate
    from dtx.errors import DtxError, InputError, ModelError, RunError, SpecError, ValidationError
    from dtx.sharding.layout import Layout
    from dtx.sharding.mesh import Mesh

__all__ = [
    "DtxError",
    "InputError",
    "Layout",
    "Mesh",
    "ModelError",
    "RunError",
    "SpecError",
    "ValidationError",
    "analyze",
    "check",
    "expand",
    "validate",
]
_SHARDING_MODULES = {"Layout": "dtx.sharding.layout", "Mesh": "dtx.sharding.mesh"}


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that `dtx --help` need not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'dtx' has no attribute {name!r}")
    if name in _SHARDING_MODULES:
        module = _SHARDING_MODULES[name]
    elif name.endswith("Error"):
        module = "dtx.errors"
    else:
        module = "dtx.api"
    return getattr(importlib.import_module(module), name)
