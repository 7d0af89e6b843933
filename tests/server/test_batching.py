"""Which requests share a call, and what bounds the memory of compiled shapes."""

import asyncio
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from dtx import bounds
from dtx.output.folder import OutputFolder
from dtx.server.calls import bucket_for
from dtx.server.metrics import Metrics
from dtx.server.refusals import Refusal
from dtx.server.scheduler import Scheduler
from dtx.server.servable import Servable
from tests.server.support import TABLE, serving, until
from tests.support.runtime import expand, export, normal


@pytest.fixture(scope="module")
def servable(many_signatures):
    loaded = Servable(OutputFolder(many_signatures), None, allow_unsafe_ops=False)
    yield loaded
    loaded.close()


def submit_together(servable, name, requests, monkeypatch, cancelled=()):
    """The outcomes of requests that arrive at once, and how many each batch had."""
    batches = []

    def answer(calls):
        batches.append(len(calls))
        return Servable.answer(servable, calls)

    async def run():
        settings = types.SimpleNamespace(max_batch_rows=4, batch_wait_seconds=0, concurrent_calls=1)
        scheduler = Scheduler(servable, settings, Metrics("m"))
        signature = servable.signatures[name]
        futures = [scheduler.submit(servable.fit(signature, inputs)) for inputs in requests]
        for position in cancelled:
            futures[position].cancel()
        return await asyncio.gather(*futures, return_exceptions=True)

    monkeypatch.setattr(servable, "answer", answer)
    return asyncio.run(run()), batches


def ids(*numbers):
    return {"ids": np.array(numbers, np.int32)}


def test_requests_fill_batches_and_get_their_own_rows(servable, monkeypatch):
    requests = [ids(0), ids(1, 2), ids(3, 4), ids(4, 0), ids(0, 1, 2, 3, 4), ids()]
    outcomes, batches = submit_together(servable, "lookup", requests, monkeypatch)
    assert sorted(batches) == [1, 1, 2, 2]
    for request, outputs in zip(requests, outcomes, strict=True):
        np.testing.assert_array_equal(outputs["rows"], TABLE[request["ids"]])


def test_a_bad_request_fails_alone(servable, monkeypatch):
    (first, bad, last), batches = submit_together(
        servable, "lookup", [ids(1), ids(9), ids(2)], monkeypatch
    )
    assert batches == [3] and "indices[0] = 9" in str(bad)
    np.testing.assert_array_equal([first["rows"][0], last["rows"][0]], TABLE[1:3])


def test_only_requests_of_one_shape_and_setting_share_a_call(servable, monkeypatch):
    kinds = [(2, 2.0), (3, 2.0), (2, 5.0), (2, 2.0)]
    requests = [{"x": normal(1, width), "scale": np.array(by, "f")} for width, by in kinds]
    outcomes, batches = submit_together(servable, "scaled", requests, monkeypatch)
    assert sorted(batches) == [1, 1, 2]
    for request, outputs in zip(requests, outcomes, strict=True):
        np.testing.assert_array_equal(outputs["y"], request["x"] * request["scale"])


@pytest.mark.parametrize(("name", "x"), [("centred", normal(1, 2)), ("count", np.int32([0]))])
def test_rows_that_mix_and_writes_run_alone(servable, name, x, monkeypatch):
    assert submit_together(servable, name, [{"x": x}] * 3, monkeypatch)[1] == [1, 1, 1]


def test_a_request_that_was_given_up_does_not_run(servable, monkeypatch):
    requests = [{"x": np.int32([0])}] * 3
    (first, _, last), _ = submit_together(servable, "count", requests, monkeypatch, cancelled=[1])
    assert last["calls"] == first["calls"] + 1


def test_requests_that_were_given_up_hold_no_memory_while_they_wait(servable):
    async def run():
        settings = types.SimpleNamespace(
            max_batch_rows=4, batch_wait_seconds=60, concurrent_calls=1
        )
        scheduler = Scheduler(servable, settings, Metrics("m"))
        call = servable.fit(servable.signatures["lookup"], ids(1))
        scheduler.submit(call).cancel()
        held = weakref.ref(call)
        del call
        await asyncio.sleep(0)
        assert held() is None
        await scheduler.drain()

    asyncio.run(run())


def test_a_server_batches_and_says_what_it_cannot(many_signatures):
    def ask(number):
        return server.ask(":predict", {"instances": [[number]]})[1]["predictions"]

    flags = ("--max-batch-size", 4, "--batch-timeout", 60_000)
    with serving(many_signatures, *flags) as server, ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [[[2 + number / 2]] for number in range(4)]
        assert server.metric("dtx_requests_per_call_count") == 1
        assert "Requests for lookup are batched" in server.log
        assert "requests for centred are not batched, since Sum (Sum) may combine" in server.log


def test_buckets_are_few_and_close():
    buckets = {rows: bucket_for(rows) for rows in range(1, 1025)}
    assert all(rows <= bucket < 1.25 * rows + 1 for rows, bucket in buckets.items())
    assert len({*buckets.values()}) == 36


def compiled(folder, function, **weights):
    model = export(folder / "model", function, {"x": ([None, 2], "float32")}, **weights)
    return expand(model, folder / "out", mesh="d=2", compile="on")


def call_with_rows(servable, rows):
    call = servable.fit(servable.signatures["serving_default"], {"x": normal(rows, 2)})
    return servable.answer([call])[0]


def test_independent_rows_are_padded_to_few_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_SERVED_VARIANTS", 16)
    out = compiled(tmp_path, lambda m, x: {"y": tf.tanh(x)})
    servable = Servable(OutputFolder(out), None, allow_unsafe_ops=False)
    for rows in range(1, 33):
        outputs = call_with_rows(servable, rows)
        np.testing.assert_allclose(outputs["y"], np.tanh(normal(rows, 2)), atol=1e-6)


def test_a_model_with_state_refuses_shapes_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(bounds, "MAX_SERVED_VARIANTS", 2)
    out = compiled(tmp_path, lambda m, x: {"y": tf.tanh(x) + m.calls.assign_add(1.0)}, calls=0.0)
    servable = Servable(OutputFolder(out), None, allow_unsafe_ops=False)
    *_, refusal, known = (call_with_rows(servable, rows) for rows in (1, 2, 3, 1))
    assert isinstance(refusal, Refusal) and "--compile off" in refusal.message
    np.testing.assert_allclose(known["y"], np.tanh(normal(1, 2)) + 3, atol=1e-6)
    assert not servable.needs_reloading


@pytest.mark.slow
def test_a_model_is_loaded_anew_after_many_shapes(tmp_path):
    with serving(compiled(tmp_path, lambda m, x: {"y": tf.cumsum(x, 0)})) as server:
        for rows in range(1, bounds.MAX_SERVED_VARIANTS // 2 + 20):
            status, answer = server.ask(":predict", {"inputs": [[1, 1]] * rows})
            assert (status, answer["outputs"][-1]) == (200, [rows, rows])
        until(lambda: server.log.count("Serving version 1") == 2)
