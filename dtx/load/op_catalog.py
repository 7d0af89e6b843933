"""The definitions of ops: their results and default attributes."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx import protos
from dtx.errors import RunError
from dtx.files import write_atomically
from dtx.ir.dtypes import DType
from dtx.load.attributes import read_attr, read_dtype

_PRINT_OPS = """
import sys
from tensorflow.python.client import pywrap_tf_session as c
sys.stdout.buffer.write(c.TF_GetBuffer(c.TF_GetAllOpList()))
"""


@dataclass(frozen=True)
class OpInfo:
    definition: Any
    defaults: dict[str, Any]
    stateful: bool
    references: int  # how many leading operands are TF1 variable references

    def results(self, attrs: dict[str, Any]) -> list[tuple[str, DType]]:
        """The type of each result, with the name by which a function body refers to it."""
        found: list[tuple[str, DType]] = []
        for arg in self.definition.output_arg:
            if arg.type_list_attr:
                dtypes = attrs[arg.type_list_attr]
            else:
                dtype = attrs[arg.type_attr] if arg.type_attr else read_dtype(arg.type)
                dtypes = [dtype] * (attrs[arg.number_attr] if arg.number_attr else 1)
            found += [(f"{arg.name}:{at}", dtype) for at, dtype in enumerate(dtypes)]
        return found


class OpCatalog:
    """Looks in the export's own list first. That list omits the ops of loop bodies, and a GraphDef has none."""

    def __init__(self, exported: Any) -> None:
        self._exported = {definition.name: definition for definition in exported.op}
        self._known: dict[str, OpInfo | None] = {}

    def get(self, op: str) -> OpInfo | None:
        if op not in self._known:
            definition = self._exported.get(op) or installed_ops().get(op)
            self._known[op] = definition and OpInfo(
                definition,
                {
                    attr.name: read_attr(attr.default_value)
                    for attr in definition.attr
                    if attr.HasField("default_value")
                },
                definition.is_stateful,
                sum(arg.is_ref for arg in definition.input_arg),
            )
        return self._known[op]


@functools.cache
def installed_ops() -> dict[str, Any]:
    """Every op of the installed TensorFlow. Asking takes seconds, so the answer is kept in the user's cache."""
    marker = Path(protos.tensorflow_folder(), "__init__.py")
    key = hashlib.sha256(f"{marker}:{marker.stat().st_mtime_ns}".encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "dtx", f"ops-{key}.pb")
    listed = None
    with contextlib.suppress(OSError, DecodeError):
        listed = protos.OpList.FromString(cache.read_bytes())
    if listed is None or not listed.op:
        asked = subprocess.run([sys.executable, "-P", "-c", _PRINT_OPS], capture_output=True, check=False)
        if asked.returncode:
            raise RunError(f"TensorFlow does not start: {asked.stderr.decode(errors='replace').strip()[-300:]}")
        listed = protos.OpList.FromString(asked.stdout)
        with contextlib.suppress(OSError, RunError):  # A read-only home only costs time.
            cache.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(cache, asked.stdout)
    return {definition.name: definition for definition in listed.op}
