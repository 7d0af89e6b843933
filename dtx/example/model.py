"""The example model, a small transformer language model with random weights, and its spec."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtx.runtime.quiet import tf

_VOCABULARY = 1001
_WIDTH = 64
_HEADS = 4
_LAYERS = 2
_HEAD_SIZE = _WIDTH // _HEADS

SPEC = """\
# Four devices, as a grid of two by two. The names of the axes are yours to choose.
mesh: {data: 2, model: 2}

# The batch and the length stay dynamic. Costs are worked out for these sizes.
samples:
  tokens: [4, 16]

# A layout has one entry for each dimension: the axis that splits it, or null to leave it unsplit.
inputs:
  tokens: [data, null]  # [batch, length]

# dtx infers the layout of everything that is not named here, such as up_bias.
variables:
  # [vocabulary, width]. Its 1,001 rows give blocks of 501 and 500.
  embedding: [model, null]
  # A device computes its own heads, and one all-reduce adds up their results.
  "*/attention/qkv": [null, null, model, null]  # [width, 3, heads, head size]
  "*/attention/out": [model, null, null]        # [heads, head size, width]
  # Columns first and then rows, so that this pair costs one all-reduce too.
  "*/mlp/up": [null, model]    # [width, hidden]
  "*/mlp/down": [model, null]  # [hidden, width]

outputs:
  logits: [data, null, model]  # [batch, length, vocabulary]

# dtx check fails if a change to the model or to this file breaks one of these.
limits:
  max_communication: 200KiB
  max_device_weights: 400KiB
  allow_fallbacks: false
"""


def sample_tokens() -> NDArray[np.int32]:
    return np.random.default_rng(7).integers(0, _VOCABULARY, (4, 16), np.int32)


def export(path: Path) -> None:
    """Save the model as a SavedModel with a dynamic batch size and sequence length."""
    weights = _random_weights()
    module = tf.Module()
    # A SavedModel holds only the variables that its module tracks.
    module.held = list(weights.values())
    serve = tf.function(lambda tokens: {"logits": _logits(weights, tokens)}, autograph=False)
    signature = serve.get_concrete_function(tf.TensorSpec([None, None], tf.int32, "tokens"))
    tf.saved_model.save(module, str(path), signatures=signature)


def _random_weights() -> dict[str, Any]:
    shapes: dict[str, tuple[int, ...]] = {"embedding": (_VOCABULARY, _WIDTH)}
    for layer in range(_LAYERS):
        shapes |= {
            f"block_{layer}/attention/qkv": (_WIDTH, 3, _HEADS, _HEAD_SIZE),
            f"block_{layer}/attention/out": (_HEADS, _HEAD_SIZE, _WIDTH),
            f"block_{layer}/mlp/up": (_WIDTH, 4 * _WIDTH),
            f"block_{layer}/mlp/up_bias": (4 * _WIDTH,),
            f"block_{layer}/mlp/down": (4 * _WIDTH, _WIDTH),
        }
    rng = np.random.default_rng(0)
    return {
        name: tf.Variable(rng.normal(0, _WIDTH**-0.5, shape).astype(np.float32), name=name)
        for name, shape in shapes.items()
    }


def _logits(weights: dict[str, Any], tokens: Any) -> Any:
    """Run the forward pass.

    In the einsums, b is the batch; s, q and k are positions; d is the width; f is the MLP's width;
    v is the vocabulary; h is the heads; e is the head size; and t selects query, key or value.
    """
    positions = tf.range(tf.shape(tokens)[1], dtype=tf.float32)[:, None]
    position_encoding = tf.sin(positions * np.geomspace(1, 1e-3, _WIDTH, dtype=np.float32))
    x = tf.gather(weights["embedding"], tokens) * _WIDTH**0.5 + position_encoding
    causal_mask = tf.where(positions < tf.transpose(positions), -1e9, 0.0)
    for layer in range(_LAYERS):
        scope = f"block_{layer}/attention"
        with tf.name_scope(scope):
            x += _attention(
                _rms_norm(x), weights[f"{scope}/qkv"], weights[f"{scope}/out"], causal_mask
            )
        scope = f"block_{layer}/mlp"
        with tf.name_scope(scope):
            hidden = tf.einsum("bsd,df->bsf", _rms_norm(x), weights[f"{scope}/up"], name="widen")
            hidden = tf.nn.relu(hidden + weights[f"{scope}/up_bias"], name="hidden")
            x += tf.einsum("bsf,fd->bsd", hidden, weights[f"{scope}/down"], name="narrow")
    return tf.einsum("bsd,vd->bsv", _rms_norm(x), weights["embedding"], name="unembed")


def _attention(x: Any, qkv: Any, out: Any, causal_mask: Any) -> Any:
    query, key, value = tf.unstack(tf.einsum("bsd,dthe->tbshe", x, qkv, name="project"))
    scores = tf.einsum("bqhe,bkhe->bhqk", query, key, name="scores") * _HEAD_SIZE**-0.5
    heads = tf.einsum("bhqk,bkhe->bqhe", tf.nn.softmax(scores + causal_mask), value, name="heads")
    return tf.einsum("bshe,hed->bsd", heads, out, name="mix")


def _rms_norm(x: Any) -> Any:
    with tf.name_scope("norm"):
        return x * tf.math.rsqrt(tf.reduce_mean(tf.square(x), -1, keepdims=True) + 1e-6)
