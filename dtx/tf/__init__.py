"""TensorFlow's formats: protos, op definitions, checkpoints and the conventions of a SavedModel.

Only `child`, which runs in other processes, imports TensorFlow itself.
"""
