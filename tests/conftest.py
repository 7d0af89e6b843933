"""Every graph and every program that a test makes is verified after each pass."""

import gc
import os

import pytest

from dtx.tf.ops import custom_ops

# The tests compile thousands of tiny programs and run each once or twice, so optimising the machine
# code is no use.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)


os.environ["DTX_VERIFY_EACH"] = "1"
os.environ.pop("COLUMNS", None)  # It would break the printed lines that tests look for.


def pytest_collection_finish():
    """Searching TensorFlow's modules and the graphs for garbage would take a sixth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def no_custom_ops():
    """The choice is the process's, and a test may have made a bad one."""
    yield
    custom_ops.choose((), ())
