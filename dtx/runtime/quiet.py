"""TensorFlow, imported at its first use and without its log noise. Set TF_CPP_MIN_LOG_LEVEL=0 to see the log.

The import takes seconds, so whatever can be refused before that use is refused at once.
"""

import functools
import importlib
import logging
import os
import sys
from typing import Any

from dtx.files import silenced
from dtx.tf.ops import custom_ops
from dtx.tf.ops.custom_ops import CustomOps


def _import_quietly() -> Any:
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return importlib.import_module("tensorflow")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with silenced(2):  # Some lines are written before the log level is read.
        tensorflow = importlib.import_module("tensorflow")
    for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
        logger.setLevel(logging.ERROR)
    return tensorflow


@functools.cache
def _started(custom: CustomOps) -> Any:
    tensorflow = _import_quietly()
    try:
        exec(custom.script, {})  # as the processes that planning asks do
    except SystemExit as stop:
        raise custom_ops.failure(str(stop)) or stop from None
    return tensorflow


class _AtFirstUse:
    def __getattr__(self, name: str) -> Any:
        return getattr(_started(custom_ops.chosen()), name)


tf: Any = _AtFirstUse()
