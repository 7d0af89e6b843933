import os

import pytest

from dtx.rules import supported_ops
from tests.rules.cases import elementwise, media, movement, reduction, sparse, state, windows, xla
from tests.support.harness import build, sweep

MODULES = (elementwise, reduction, windows, movement, state, xla, sparse, media)
CASES = [case for module in MODULES for case in module.CASES]
ROUNDS = int(os.environ.get("DTX_SWEEP_ROUNDS", "2"))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=[case.name for case in CASES])
def test_rule(case):
    sweep(case, ROUNDS)


def test_every_supported_op_is_swept():
    graphs = [build(case.function, case.inputs)[0] for case in CASES]
    nodes = [
        node
        for graph in graphs
        for nodes in (graph.node, *(f.node_def for f in graph.library.function))
        for node in nodes
    ]
    assert set(supported_ops()) - {node.op for node in nodes} == set()
    assert len(supported_ops()) >= 504  # A family that is no longer found would lower this.
