"""TensorFlow, imported without its log noise. Set TF_CPP_MIN_LOG_LEVEL=0 to see the log."""

import importlib
import logging
import os
import sys
from typing import Any

from dtx.files import silenced


def _import_quietly() -> Any:
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return importlib.import_module("tensorflow")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with silenced(2):  # Some lines are written before the log level is read.
        tensorflow = importlib.import_module("tensorflow")
    for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
        logger.setLevel(logging.ERROR)
    return tensorflow


tf: Any = _import_quietly()
