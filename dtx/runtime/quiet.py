"""TensorFlow, imported without its log noise. Set TF_CPP_MIN_LOG_LEVEL=0 to see the log."""

import importlib
import logging
import os
import sys
from typing import Any


def _import_quietly() -> Any:
    if "tensorflow" in sys.modules or os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3") == "0":
        return importlib.import_module("tensorflow")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # Some lines are written before the log level is read, straight to the descriptor.
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        tensorflow = importlib.import_module("tensorflow")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
    for logger in (tensorflow.get_logger(), logging.getLogger("absl")):
        logger.setLevel(logging.ERROR)
    return tensorflow


tf: Any = _import_quietly()
