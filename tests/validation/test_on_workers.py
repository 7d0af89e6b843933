"""With workers, every part of a validation runs on them."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import isolated, spreadable

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    script = [sys.executable, "-m", "tests.validation.workers_scenario"]
    command = [*isolated(), *script, tmp_path_factory.mktemp("workers")]
    done = subprocess.run(
        command, capture_output=True, text=True, timeout=900, cwd=Path(__file__).parents[2]
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_each_kind_of_model_and_of_finding(seen):
    names = [build.__name__ for build in spreadable.MODELS]
    for name in (*names, "wide_outputs", "stages", "expand"):
        result = seen[name]
        assert (name, result["passed"], result["not_compared"]) == (name, True, [])
        assert result["ran_on"] == "3 devices in 3 workers"
    assert len(seen["training_step"]["signatures"]["serving_default"]["variables"]) == 12

    # The scenario takes a while, so its other findings are checked here too.
    assert "rounding alone" in seen["cancelling"]["not_compared"][0]["reason"]
    divergence = seen["wrong"]["first_divergence"]
    assert (divergence["tensor"], divergence["op"]) == ("gate", "Sigmoid")
    assert "x=3,8 was skipped, since it ran out of memory" in seen["greedy"]["warnings"][0]
    assert (seen["survivors"], seen["leftovers"]) == (3, [])
    (target,) = seen["targets"]  # No session ran in the client.
    assert target.startswith("grpc://")
