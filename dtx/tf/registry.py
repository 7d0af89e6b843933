"""The ops and kernels of the installed TensorFlow. Asking takes seconds, so the answers are cached on disk."""

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx.errors import RunError
from dtx.files import write_atomically
from dtx.tf import protos

_ASK = """
import sys
from tensorflow.python.client import pywrap_tf_session as c
sys.stdout.buffer.write(c.TF_GetBuffer(getattr(c, sys.argv[1])()))
"""


@functools.cache
def installed_ops() -> dict[str, Any]:
    return {definition.name: definition for definition in _ask("TF_GetAllOpList", protos.OpList).op}


@functools.cache
def installed_kernels() -> list[Any]:
    return list(_ask("TF_GetAllRegisteredKernels", protos.KernelList).kernel)


def _ask(function: str, message: Any) -> Any:
    marker = Path(protos.tensorflow_folder(), "__init__.py")
    key = hashlib.sha256(f"{marker}:{marker.stat().st_mtime_ns}".encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dtx", f"{function}-{key}.pb")
    with contextlib.suppress(OSError, DecodeError):
        if stored := cache.read_bytes():
            return message.FromString(stored)
    asked = subprocess.run([sys.executable, "-P", "-c", _ASK, function], capture_output=True, check=False)
    if asked.returncode:
        raise RunError(f"TensorFlow does not start: {asked.stderr.decode(errors='replace').strip()[-300:]}")
    with contextlib.suppress(OSError, RunError):  # A read-only home only costs time.
        cache.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(cache, asked.stdout)
    return message.FromString(asked.stdout)
