"""TensorFlow's formats, each written down once: protos, op definitions, checkpoints and SavedModel conventions."""
