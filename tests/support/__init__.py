"""Building small models for tests, and running commands."""

import numpy as np
import pytest
import tensorflow as tf

from dtx.cli import main
from scripts import private_network


def export(path, function, inputs, variables=None):
    """Save `function(*inputs, *variables)` as a SavedModel, with the outputs out0, out1, ..."""
    module = tf.Module()
    module.held = {name: tf.Variable(value, name=name) for name, value in (variables or {}).items()}

    def serve(*fed):
        results = tf.nest.flatten(function(*fed, *(module.held[name] for name in variables or {})))
        return {f"out{at}": result for at, result in enumerate(results)}

    specs = [
        tf.TensorSpec(*(spec if isinstance(spec, tuple) else (spec,)), name=name)
        for name, spec in inputs.items()
    ]
    module.serve = tf.function(serve, specs, autograph=False)
    tf.saved_model.save(module, str(path), signatures=module.serve)
    return path


def call(model, signature="serving_default", **inputs):
    """Load a SavedModel as its users do, and call it once."""
    loaded = tf.saved_model.load(str(model))
    results = loaded.signatures[signature](
        **{key: tf.constant(value) for key, value in inputs.items()}
    )
    return {key: np.asarray(value) for key, value in results.items()}


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)


def dtx(capsys, *words):
    """The status, stdout and stderr of a command, run in this process."""
    with pytest.raises(SystemExit) as stop:
        main([str(word) for word in words])
    return stop.value.code, *capsys.readouterr()


def isolated():
    """The prefix that runs a command in a network namespace of its own, as workers need."""
    return private_network.command_prefix() or pytest.skip("there are no network namespaces here")
