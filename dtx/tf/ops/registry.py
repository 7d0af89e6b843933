"""The op definitions and kernels of the installed TensorFlow.

A child process lists them, so that this one need not import TensorFlow. Lists without custom ops
are cached on disk.
"""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx.errors import RunError
from dtx.files import write_atomically
from dtx.subprocesses import ChildCrashed, call_once
from dtx.tf import protos
from dtx.tf.ops import custom_ops
from dtx.tf.ops.custom_ops import CustomOps

# Only the kernels of the XLA devices say which operands must be compile-time constants.
_WITH_XLA_DEVICES = {"TF_XLA_FLAGS": "--tf_xla_enable_xla_devices", "CUDA_VISIBLE_DEVICES": ""}


def c_library() -> Path | None:
    """The shared library with TensorFlow's C API, if the package holds it, as the wheels do."""
    return min(Path(protos.tensorflow_folder()).glob("libtensorflow_cc*"), default=None)


@functools.cache
def core_ops() -> dict[str, Any]:
    """The OpDefs in TensorFlow's C library, by name. They are nearly all, and quick to list."""
    library = c_library()
    if library is None:
        return registered_ops(CustomOps())
    query = functools.partial(_ask_tensorflow, "dtx.tf.child.c_api:op_list", str(library))
    return _by_name(_cached("core-ops", protos.OpList, query))


@functools.cache
def registered_ops(custom: CustomOps) -> dict[str, Any]:
    """All OpDefs, by name, once TensorFlow is imported and these custom ops are registered."""
    query = functools.partial(_ask_tensorflow, "dtx.tf.child.python_api:op_list", custom)
    if custom.is_empty:
        return _by_name(_cached("all-ops", protos.OpList, query))
    return _by_name(protos.OpList.FromString(query()))


def is_core(op: str) -> bool:
    """Whether the op is one of TensorFlow's own, and not a custom op."""
    return op in core_ops()


def deprecated_in(op: str) -> int:
    """The first GraphDef version that may not hold the op, or 0 if the op is not deprecated."""
    if not is_core(op):
        return 0
    return int(core_ops()[op].deprecation.version)


def is_current(op: str) -> bool:
    """Whether the op is one of TensorFlow's own, and is not deprecated."""
    return is_core(op) and not deprecated_in(op)


def installed_op(op: str) -> Any | None:
    """The op's OpDef, or None. Only an op outside the C library costs the full import."""
    return core_ops().get(op) or registered_ops(custom_ops.chosen()).get(op)


@functools.cache
def installed_kernels(custom: CustomOps) -> list[Any]:
    """The KernelDefs of TensorFlow and of these custom ops."""
    query = functools.partial(_ask_tensorflow, "dtx.tf.child.python_api:kernel_list", custom)
    if custom.is_empty:
        return list(_cached("kernels", protos.KernelList, query).kernel)
    return list(protos.KernelList.FromString(query()).kernel)


@functools.cache
def kernels_with_xla() -> list[Any]:
    """The KernelDefs of TensorFlow, XLA's included."""
    function = "dtx.tf.child.python_api:kernel_list_with_xla"
    query = functools.partial(_ask_tensorflow, function, environment=_WITH_XLA_DEVICES)
    return list(_cached("xla-kernels", protos.KernelList, query).kernel)


def _by_name(op_list: Any) -> dict[str, Any]:
    return {definition.name: definition for definition in op_list.op}


def _cached(name: str, message_type: Any, query: Callable[[], bytes]) -> Any:
    """The parsed answer to `query`, which is run only if the disk cache lacks it."""
    file = _cache_file(name)
    with contextlib.suppress(OSError, DecodeError):
        if stored := file.read_bytes():
            return message_type.FromString(stored)
    answer = query()
    with contextlib.suppress(OSError, RunError):  # A read-only home directory only costs time.
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, answer)
    return message_type.FromString(answer)


def _cache_file(name: str) -> Path:
    """A path that is different for each installation of TensorFlow."""
    marker = Path(protos.tensorflow_folder(), "__init__.py")
    key = hashlib.sha256(f"{marker}:{marker.stat().st_mtime_ns}".encode()).hexdigest()[:16]
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "dtx", f"{name}-{key}.pb")


def _ask_tensorflow(
    function: str, *args: object, environment: Mapping[str, str] | None = None
) -> bytes:
    try:
        return bytes(call_once(function, *args, environment=environment))
    except ChildCrashed as crash:
        raise RunError(f"TensorFlow does not start: {str(crash)[-300:]}") from None
