"""Sizes that are known only at run time."""

import numpy as np
import pytest

from dtx.ir import dims
from dtx.ir.dims import Symbol
from dtx.ir.dtypes import DType
from dtx.ir.graph import Value


@pytest.mark.parametrize("seed", range(20))
def test_symbolic_arithmetic_agrees_with_numbers(seed):
    rng = np.random.default_rng(seed)
    anchor = Value("x", DType.int32)
    sample = {
        Symbol(anchor, at, kind): int(rng.integers(low, 40))
        for at, (kind, low) in enumerate([("input", 0), ("input", 0), ("element", -40)])
    }
    pool = [(symbol.dim, number) for symbol, number in sample.items()] + [
        (number, number) for number in (-3, 1, 2, 4)
    ]
    functions = [
        (dims.minimum, min),
        (dims.maximum, max),
        *((f, f) for f in (lambda a, b: a + b, lambda a, b: a - b, lambda a, b: a * b)),
    ]
    for _ in range(60):
        (a, x), (b, y) = (pool[at] for at in rng.integers(len(pool), size=2))
        divisor = int(rng.integers(1, 7))
        symbolic, plain = functions[rng.integers(len(functions))]
        found = [
            (symbolic(a, b), plain(x, y)),
            (a // divisor, x // divisor),
            (a % divisor, x % divisor),
        ]
        assert [dims.evaluate(dim, sample) for dim, _ in found] == [number for _, number in found]
        assert x <= y or not dims.at_most(a, b)
        pool += [pair for pair in found if len(str(pair[0])) < 60]
