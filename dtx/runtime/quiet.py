"""Provides `tf`, which imports TensorFlow at its first use and hides its log noise.

The import takes seconds, so deferring it lets dtx refuse bad arguments at once. Set
TF_CPP_MIN_LOG_LEVEL=0 to see the log.
"""

import contextlib
import functools
import importlib
import logging
import os
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from dtx.files import silenced
from dtx.tf.ops import custom_ops
from dtx.tf.ops.custom_ops import CustomOps

_STDERR = 2
# TensorFlow imports these if they are installed.
_OPTIONAL_PACKAGES = ("keras", "tf_keras", "jax", "scipy", "pandas", "h5py")

_left_out: set[str] = set()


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
    with _hiding(_left_out):
        tensorflow = _import_quietly()
    custom.register(tensorflow)
    return tensorflow


def leave_out_optional_packages() -> None:
    """Keep TensorFlow from importing Keras, JAX and other packages that it can do without.

    Running a graph needs none, and they take a fifth of the memory and half the time of the
    import. Only a process of dtx's own may ask this, since `import tensorflow.keras` then fails.
    """
    if not custom_ops.chosen().modules:  # The user's modules may need them.
        _left_out.update(_OPTIONAL_PACKAGES)


@contextlib.contextmanager
def _hiding(modules: Iterable[str]) -> Iterator[None]:
    """Make imports of these modules fail, as if they were not installed."""
    hidden = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]


def load_tensorflow() -> Any:
    """Import TensorFlow now, if that has not happened yet."""
    return _tensorflow_with(custom_ops.chosen())


def tf_module(name: str) -> Any:
    """A module of TensorFlow that `tf` does not export, such as "core.protobuf.config_pb2"."""
    return importlib.import_module(f"{tf.__name__}.{name}")


class _LazyTensorFlow:
    def __getattr__(self, name: str) -> Any:
        return getattr(load_tensorflow(), name)


tf: Any = _LazyTensorFlow()
