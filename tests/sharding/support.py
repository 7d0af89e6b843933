"""Brute-force answers, against which the sharding arithmetic is tested."""

import itertools

import numpy as np

from dtx.ir import DType, Value
from dtx.ir.dims import Symbol
from dtx.sharding import Layout, Mesh, Sharding

MESH = Mesh({"x": 2, "y": 3})
# Every way to split one dimension over MESH.
ENTRIES = [None, "x", "y", ["x", "y"], ["y", "x"]]


def dynamic_size(name="batch"):
    """The symbol of an input's first dimension."""
    return Symbol(Value(name, DType.float32), 0, "input")


def sharding_of(written, shape, mesh=MESH):
    return Sharding.of(Layout.parse(written), shape, mesh)


def layouts(rank):
    """Every layout of this rank on MESH that has no groups."""
    for entries in itertools.product(ENTRIES, repeat=rank):
        axes = [axis for entry in entries for axis in entry or ()]
        if len(axes) == len(set(axes)):
            yield list(entries)


def indices(*runs):
    return [index for run in runs for index in range(run.start, run.stop, run.step)]


def block_of(sharding, shape, device, mesh=MESH):
    """A device's block of a tensor whose elements are numbered, by the definition of a Split."""
    block = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    for dim, (splits, size) in enumerate(zip(sharding.dims, shape, strict=True)):
        is_held = np.ones(size, bool)
        for split in splits:
            extent = size // (split.outer * split.inner)
            block_size = -(-extent // mesh.ways(split.axes))
            owner = np.arange(size) // split.inner % extent // block_size
            is_held &= owner == mesh.index(device, split.axes)
        block = np.compress(is_held, block, dim)
    return block
