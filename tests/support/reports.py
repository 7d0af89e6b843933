"""The transformer under fixtures/guarded, and variations of its spec."""

import functools
import tempfile
from pathlib import Path

import tensorflow as tf

from fixtures.guarded.build_model import export
from tests.support import export as export_function
from tests.support import normal

FIXTURE = Path(__file__).parents[2] / "fixtures" / "guarded"
SPEC = (FIXTURE / "spec.yaml").read_text()
NO_LIMITS = SPEC.partition("limits:")[0]
COLUMNS = SPEC.replace("variables:\n", "variables:\n  block_1/down/kernel: [null, model]\n")
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def transformer(first_block=0):
    return export(Path(_FOLDER.name) / f"transformer_{first_block}", first_block)


def spec_file(folder, text=SPEC):
    (folder / "spec.yaml").write_text(text)
    return folder / "spec.yaml"


def line_of(text, part):
    return next(at for at, line in enumerate(text.splitlines(), 1) if part in line)


def lopsided(folder):
    """Two stages. The first has the most activations, but weights make the second the fullest."""

    def function(x, small, large):
        with tf.name_scope("first"):
            x = tf.reduce_max(tf.tanh(x[:, :, None] * small), 1)
        with tf.name_scope("second"):
            return tf.reduce_sum(x @ large, 1)

    weights = {"small": normal(64), "large": normal(64, 1024)}
    spec = """\
mesh: {stage: 2}
stages: {axis: stage}
place:
  small: {stage: 0}
  first/*: {stage: 0}
  large: {stage: 1}
  second/*: {stage: 1}
"""
    return export_function(folder / "lopsided", function, {"x": [4, 128]}, weights), spec
