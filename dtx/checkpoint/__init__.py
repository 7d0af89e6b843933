"""TensorFlow's checkpoint format, the tensor bundle, read and written without TensorFlow."""

from dtx.checkpoint.reader import Checkpoint, Entry
from dtx.checkpoint.writer import CheckpointWriter

__all__ = ["Checkpoint", "CheckpointWriter", "Entry"]
