"""Turns TensorFlow's errors into short messages."""

import re
from typing import Any

from dtx.runtime.quiet import tf

_ROOT_ERRORS_HEADER = re.compile(r"^.*?\d+ root error\(s\) found\.\s*\(0\) \w+: ", re.DOTALL)
# A cluster gives the errors of several workers between rules of equals signs.
_FIRST_BETWEEN_RULES = re.compile(r"^\s*={5,}\s*\w+: (.*?)(\n={5,}.*)?$", re.DOTALL)
_LOCATION_START = re.compile(r"\n\t ?\[\[")
_NODE_TAG = re.compile(r"\{\{node ([^}]*)\}\}")
_FUNCTION_TAG = re.compile(r"\{\{function_node [^}]*\}\}")
_MAX_LINES = 3
_MAX_CHARACTERS = 800


class Rejected(Exception):
    """TensorFlow raised an error in a call. The caller decides whose fault that is."""

    def __init__(self, error: Any) -> None:
        super().__init__(root_cause(error))
        self.node = _parse(error)[1]
        self.code: int = error.error_code


def root_cause(error: BaseException) -> str:
    """The first of TensorFlow's root errors on one line, with the node at which it arose."""
    summary, node = _parse(error)
    return f"{summary} (at {node})" if node else summary


def _parse(error: BaseException) -> tuple[str, str]:
    """The first root error's text, and its node or ""."""
    # A session raises the kernel's error again, with Python's stack traces woven into its message.
    if isinstance(error.__context__, tf.errors.OpError):
        error = error.__context__
    message = _FIRST_BETWEEN_RULES.sub(r"\1", str(getattr(error, "message", error)))
    message = _ROOT_ERRORS_HEADER.sub("", message)
    description, *locations = _LOCATION_START.split(message)
    lines = _FUNCTION_TAG.sub("", description).strip().splitlines()
    summary = " ".join(line.strip() for line in lines[:_MAX_LINES])[:_MAX_CHARACTERS]
    node = _NODE_TAG.match(locations[0]) if locations else None
    return summary, node[1] if node else ""
