"""Serving from workers, which are only ever started inside a network namespace of their own."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import isolated


@pytest.mark.slow
def test_a_server_outlives_its_workers_and_never_their_state(many_signatures, tmp_path):
    scenario = ["-m", "tests.server.workers_scenario", many_signatures, tmp_path]
    done = subprocess.run(
        [*isolated(), sys.executable, *scenario],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=Path(__file__).parents[2],
    )
    assert done.returncode == 0, done.stderr
