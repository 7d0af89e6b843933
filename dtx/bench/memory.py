"""The memory that a model takes on GPUs. TensorFlow counts none on a CPU."""

from collections.abc import Callable

from dtx.runtime.quiet import tf


class MemoryGauge:
    """Make it before the model is loaded: what the devices hold by then belongs to another."""

    def __init__(self, gpus: int) -> None:
        # Sessions share each GPU's allocator with the eager context, which these functions ask.
        self._before = {
            name: self._read(name, "current") for name in (f"GPU:{at}" for at in range(gpus))
        }

    def peak_of(self, call: Callable[[], object]) -> int:
        """The model's weights and one call's activations, on the fullest device."""
        for name in self._before:
            tf.config.experimental.reset_memory_stats(name)
        call()
        return max(self._read(name, "peak") - before for name, before in self._before.items())

    @staticmethod
    def _read(device: str, key: str) -> int:
        return int(tf.config.experimental.get_memory_info(device)[key])
