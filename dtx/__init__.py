"""Shard an exported TensorFlow model over a mesh of devices.

The names in `__all__` are the whole public API. Everything else is internal, and may change.
"""

import importlib

from dtx.version import __version__ as __version__

TYPE_CHECKING = False  # Nothing is imported here, not even typing: until `__main__` runs, Ctrl-C prints a traceback.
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
_HOMES = {"Layout": "dtx.sharding.layout", "Mesh": "dtx.sharding.mesh"}


def __getattr__(name: str) -> object:
    """Import on first use, so that `dtx --help` need not wait for NumPy."""
    if name not in __all__:
        raise AttributeError(f"module 'dtx' has no attribute {name!r}")
    return getattr(
        importlib.import_module(
            _HOMES.get(name, "dtx.errors" if name.endswith("Error") else "dtx.api")
        ),
        name,
    )
