"""A decoder's cache stays where it is, and its masks are computed block by block."""

import pytest
import tensorflow as tf
import yaml
from tensorflow.compiler.tf2xla.python import xla

import dtx as package
from tests.support import dtx, export, normal
from tests.support.harness import Bench, F, N

BEAMS, WIDTH, HEADS, SIZE, WORDS, LENGTH = 3, 32, 4, 8, 128, 6
SHAPES = {
    "table": (WORDS, WIDTH),
    "q": (WIDTH, HEADS, SIZE),
    "k": (WIDTH, HEADS, SIZE),
    "o": (HEADS, SIZE, WIDTH),
}
BY_HEADS = {
    "table": ["x", None],
    "q": [None, "x", None],
    "k": [None, "x", None],
    "o": ["x", None, None],
}


@tf.function(jit_compile=True, autograph=False)
def beam_search(tokens, table, q, k, o):
    """Pads the cache as transformers does, and chooses and reorders beams as KerasHub does."""

    def body(at, tokens, cache):
        x = tf.gather(table, tokens)
        cache = xla.dynamic_update_slice(
            cache, tf.einsum("bd,dhs->bhs", x, k)[:, None], [0, at, 0, 0]
        )
        weights = tf.nn.softmax(tf.einsum("bhs,bths->bht", tf.einsum("bd,dhs->bhs", x, q), cache))
        x += tf.einsum("bhs,hsd->bd", tf.einsum("bht,bths->bhs", weights, cache), o)
        best = tf.math.top_k(
            tf.reshape(tf.matmul(x, table, transpose_b=True), [-1]), BEAMS, sorted=False
        ).indices
        return at + 1, best % WORDS, tf.gather(cache, best // WORDS)

    cache = tf.pad(tf.zeros([BEAMS, 1, HEADS, SIZE]), tf.scatter_nd([[1, 1]], [LENGTH - 1], [4, 2]))
    return tf.while_loop(lambda at, *_: at < LENGTH, body, (0, tokens, cache))[1]


def test_only_sums_and_candidates_move_for_each_token():
    bench = Bench(beam_search, [N(BEAMS, high=WORDS), *(F(*shape) for shape in SHAPES.values())])
    outcome = bench.run(
        {"x": 4},
        inputs={f"a{at}": each for at, each in enumerate(["replicated", *BY_HEADS.values()])},
    )
    assert outcome.kinds == ["AllReduce", "AllReduce", "Combine"]
    assert outcome.moved == pytest.approx(outcome.plan.signatures[0].costs.communication, rel=0.01)


def test_init_and_plan_split_it_by_heads(tmp_path, capsys):
    weights = {name: normal(*shape) for name, shape in SHAPES.items()}
    model = export(
        tmp_path / "m", beam_search.python_function, {"tokens": ([BEAMS], tf.int32)}, weights
    )
    starter = yaml.safe_load(
        dtx(capsys, "init", model, "--mesh", "model=4")[1].replace("model", "x")
    )
    assert all(starter["variables"][name] == BY_HEADS[name] for name in "qko")
    quarter = sum(each.nbytes for each in weights.values()) // 4
    found = yaml.safe_load(
        dtx(capsys, "plan", model, "--mesh", "x=4", "--max-device-weights", quarter)[1]
    )
    transfers = package.analyze(model, spec=found)["signatures"]["serving_default"]["collectives"]
    assert transfers and not any(each["weight"] for each in transfers)


def test_a_cache_that_is_split_along_its_length_sends_only_what_is_read():
    def step(cache, new, at):
        cache = xla.dynamic_update_slice(cache, new, [at, 0])
        return cache, cache[9, 2:4]

    bench = Bench(step, [F(16, 64), F(3, 64), N(low=7, high=8)])
    assert bench.run({"x": 4}, inputs={"a0": ["x", None], "a1": "replicated"}).moved == 3 * 2 * 4


def test_keys_take_the_batch_of_the_queries_and_stay_split():
    def attend(queries, keys):
        keys = tf.reshape(keys, [tf.shape(queries)[0], -1, HEADS, SIZE])
        return tf.einsum("bhs,bths->bht", queries, keys)

    bench = Bench(attend, [F(5, HEADS, SIZE), F(5, 7, HEADS * SIZE)], dynamic=(5,))
    assert (
        bench.run({"x": 2, "y": 2}, inputs={"a0": ["x", "y", None], "a1": ["x", None, "y"]}).moved
        == 0
    )


@pytest.mark.parametrize(
    "mask",
    [
        lambda n: tf.linalg.band_part(tf.ones([n, n]), -1, 0),
        lambda n: tf.eye(n),
        lambda n: tf.sign((steps := tf.range(tf.cast(n, tf.float32)))[:, None] - steps),
    ],
)
def test_a_mask_is_computed_block_by_block(mask):
    outcome = Bench(lambda x: x * mask(tf.shape(x)[0]), [F(32, 32)], dynamic=(32,)).run({"x": 4})
    plan = outcome.plan.signatures[0]
    blocks = (
        value.local_bytes(plan.cost_model)
        for step in plan.partitioned.program.walk()
        for value in step.outputs
    )
    assert outcome.moved == 0 and max(each.max() for each in blocks) == 8 * 32 * 4
