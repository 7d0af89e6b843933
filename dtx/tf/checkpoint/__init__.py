"""TensorFlow's checkpoint format, the tensor bundle, read and written without TensorFlow."""

from dtx.tf.checkpoint.reader import Checkpoint, Entry
from dtx.tf.checkpoint.writer import CheckpointWriter

__all__ = ["Checkpoint", "CheckpointWriter", "Entry"]
