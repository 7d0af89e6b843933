"""The ops and kernels of the installed TensorFlow. Another process is asked, and its answers are cached on disk."""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx.errors import RunError
from dtx.files import write_atomically
from dtx.tf import protos
from dtx.tf.ops import custom_ops
from dtx.tf.ops.custom_ops import CustomOps

# What is imported may print, so the answer comes last, after a mark.
_MARK = b"\0dtx-answer\0"
_ANSWER = f"import sys; sys.stdout.flush(); sys.stdout.buffer.write({_MARK!r} + answer); sys.stdout.flush()"
_ASK_PYTHON = """
from tensorflow.python.client import pywrap_tf_session as c
answer = c.TF_GetBuffer(c.{}())
"""
# XLA's kernels are registered with its devices. Only those of the devices say which operands must be constant.
_START_XLA = """
import os
os.environ.update(TF_XLA_FLAGS="--tf_xla_enable_xla_devices", CUDA_VISIBLE_DEVICES="")
import tensorflow
tensorflow.config.list_logical_devices()
"""
_ASK_LIBRARY = """
import ctypes
ask = ctypes.CDLL({!r}).TF_GetAllOpList
ask.restype = ctypes.POINTER(ctypes.c_size_t * 2)
answer = ctypes.string_at(*ask().contents)
"""


def c_library() -> Path | None:
    """The library with TensorFlow's C API, where the package holds it as the wheels do."""
    return min(Path(protos.tensorflow_folder()).glob("libtensorflow_cc*"), default=None)


@functools.cache
def core_ops() -> dict[str, Any]:
    """Nearly all ops. Their library loads in a tenth of the time that importing TensorFlow takes."""
    if (library := c_library()) is None:
        return registered_ops(CustomOps())
    return _by_name(
        _cached("core-ops", _ASK_LIBRARY.format(str(library)), protos.OpList.FromString)
    )


@functools.cache
def registered_ops(custom: CustomOps) -> dict[str, Any]:
    """All that there are once TensorFlow is imported, and these are registered."""
    script, parse = custom.script + _ASK_PYTHON.format("TF_GetAllOpList"), protos.OpList.FromString
    return _by_name(parse(_ask(script)) if custom.steps else _cached("all-ops", script, parse))


def retired_in(op: str) -> int:
    """The first GraphDef version that may not hold the op, or 0."""
    return int(core_ops()[op].deprecation.version) if op in core_ops() else 0


def is_current(op: str) -> bool:
    """Whether it is one of TensorFlow's own, and not retired."""
    return op in core_ops() and not retired_in(op)


def installed_op(op: str) -> Any | None:
    return core_ops().get(op) or registered_ops(custom_ops.chosen()).get(op)


@functools.cache
def installed_kernels(custom: CustomOps) -> list[Any]:
    script, parse = (
        custom.script + _ASK_PYTHON.format("TF_GetAllRegisteredKernels"),
        protos.KernelList.FromString,
    )
    return list((parse(_ask(script)) if custom.steps else _cached("kernels", script, parse)).kernel)


@functools.cache
def kernels_with_xla() -> list[Any]:
    script = _START_XLA + _ASK_PYTHON.format("TF_GetAllRegisteredKernels")
    return list(_cached("xla-kernels", script, protos.KernelList.FromString).kernel)


def _by_name(listed: Any) -> dict[str, Any]:
    return {definition.name: definition for definition in listed.op}


def _cached(name: str, script: str, parse: Callable[[bytes], Any]) -> Any:
    marker = Path(protos.tensorflow_folder(), "__init__.py")
    key = hashlib.sha256(f"{marker}:{marker.stat().st_mtime_ns}".encode()).hexdigest()[:16]
    cache = Path(
        os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"),
        "dtx",
        f"{name}-{key}.pb",
    )
    with contextlib.suppress(OSError, DecodeError):
        if stored := cache.read_bytes():
            return parse(stored)
    answer = _ask(script)
    with contextlib.suppress(OSError, RunError):  # A read-only home only costs time.
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cache, answer)
    return parse(answer)


def _ask(script: str) -> bytes:
    asked = subprocess.run(
        [sys.executable, "-P", "-c", script + _ANSWER], capture_output=True, check=False
    )
    if asked.returncode:
        said = asked.stderr.decode(errors="replace").strip()
        raise custom_ops.failure(said) or RunError(f"TensorFlow does not start: {said[-300:]}")
    return asked.stdout.partition(_MARK)[2]
