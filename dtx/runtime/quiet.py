"""Provides `tf`, which imports TensorFlow at its first use and hides its log noise.

The import takes seconds, so deferring it lets dtx refuse bad arguments at once. Set
TF_CPP_MIN_LOG_LEVEL=0 to see the log.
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

_STDERR = 2


def _import_quietly() -> Any:
    if "tensorflow" in sys.modules:  # The program has imported it, and chosen its own log level.
        return importlib.import_module("tensorflow")
    log_level = os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if log_level == "0":
        return importlib.import_module("tensorflow")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with silenced(_STDERR):  # Some lines are written before the log level is read.
        tensorflow = importlib.import_module("tensorflow")
    for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
        logger.setLevel(logging.ERROR)
    return tensorflow


@functools.cache
def _tensorflow_with(custom: CustomOps) -> Any:
    """TensorFlow, with the user's custom ops loaded."""
    tensorflow = _import_quietly()
    custom.register(tensorflow)
    return tensorflow


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        return getattr(_tensorflow_with(custom_ops.chosen()), name)


tf: Any = _LazyTensorFlow()
