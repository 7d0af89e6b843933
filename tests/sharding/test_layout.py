"""Parsing layouts, the blocks that they give, and the layouts that a JAX export declares."""

import numpy as np
import pytest

from dtx.errors import InputError
from dtx.sharding import Layout, Mesh
from dtx.sharding.exported import ExportedSharding
from tests.sharding.support import MESH, layouts


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (["x", None], "[x, null]"),
        (["~", "None", "unsharded"], "[null, null, null]"),
        ([["y", "x"]], "[[y, x]]"),
        ([["x"]], "[x]"),
        (["x", ..., "y"], "[x, ..., y]"),
        ("Replicated", "[...]"),
        (None, "[...]"),
        ([{"axes": "x", "groups": 3}], "[{axes: x, groups: 3}]"),
        ([{"axes": None, "groups": 3}], "[null]"),
        ("sharding_specs:x,unsharded, mesh:|x=2|0,1", "[x, null]"),
    ],
)
def test_parsing_and_printing(written, text):
    layout = Layout.parse(written)
    assert str(layout) == text
    assert Layout.parse(layout.to_json()) == layout


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("x", "is not a layout"),
        (["...", "..."], "only once"),
        (["x", ["y", "x"]], "used twice"),
        ([3], "is not an axis"),
        ([["x", "null"]], "is not an axis"),
        ([{"axis": "x"}], "unknown key"),
        ([{"groups": 2}], "needs axes"),
        ([{"axes": "x", "groups": 0}], "number of groups"),
        ([{"axes": "x", "groups": True}], "number of groups"),
    ],
)
def test_a_bad_layout_is_refused(written, cause):
    with pytest.raises(InputError, match=cause):
        Layout.parse(written)


def test_the_ellipsis_fills_the_rank():
    layout = Layout.parse(["x", "...", "y"])
    assert str(layout.for_shape([4, 5, None, 6])) == "[x, null, null, y]"
    assert str(layout.for_shape([4, 6])) == "[x, y]"


@pytest.mark.parametrize(
    ("written", "shape", "cause"),
    [
        (["x"], [4, None], r"has rank 1, but the shape \[4, \?\]"),
        (["x", "...", "y"], [4], "has rank 2"),
        ([{"axes": "x", "groups": 3}], [8], "do not divide the size 8"),
        ([{"axes": "x", "groups": 3}], [None], "a dynamic size"),
    ],
)
def test_a_layout_must_suit_the_shape(written, shape, cause):
    with pytest.raises(InputError, match=cause):
        Layout.parse(written).for_shape(shape)


def test_an_unknown_axis_is_refused():
    with pytest.raises(InputError, match="unknown axis 'z'"):
        Layout.parse(["z"]).check_axes(MESH)


@pytest.mark.parametrize(
    ("entry", "size", "ways", "blocks"),
    [
        ("x", 4, 2, [[0, 1], [2, 3]]),
        ("x", 5, 4, [[0, 1], [2, 3], [4], []]),
        ("x", 0, 2, [[], []]),
        (None, 2, 2, [[0, 1], [0, 1]]),
        ({"axes": "x", "groups": 2}, 6, 2, [[0, 1, 3, 4], [2, 5]]),
    ],
)
def test_blocks(entry, size, ways, blocks):
    layout, mesh = Layout.parse([entry]), Mesh({"x": ways})
    for device, block in enumerate(blocks):
        assert layout.block(np.arange(size), mesh, device).tolist() == block
        assert layout.local_shape([size], mesh, device) == (len(block),)


def test_replicas_share_a_checkpoint_key():
    keys = [Layout.parse([None, "y"]).block_key("w", MESH, device) for device in range(6)]
    assert keys == ["w/block_0", "w/block_1", "w/block_2"] * 2


def test_an_exported_sharding_is_matched_by_axis_name():
    exported = ExportedSharding.by_names("tensor", {"x": 4, "z": 2}, [["z"], ["x"]])
    assert str(exported.layout(MESH, ())) == "[null, x]"
    assert exported.mesh_description == "the mesh x=4,z=2"


@pytest.mark.parametrize("written", list(layouts(2)), ids=str)
def test_without_shared_names_it_is_matched_by_device_number(written):
    layout = Layout.parse(written)
    axes = [[axis.upper() for axis in dim.axes] for dim in layout.dims]
    assert ExportedSharding.by_names("tensor", {"X": 2, "Y": 3}, axes).layout(MESH, ()) == layout


def test_an_exported_sharding_that_fits_no_layout():
    reversed_blocks = ExportedSharding("tensor", ((1,), (0,)))
    assert reversed_blocks.layout(Mesh({"x": 2}), ()) is None
    in_order = ExportedSharding("tensor", ((0,), (1,)))
    assert in_order.layout(MESH, ()) is None
    assert str(in_order.layout(MESH, ["y"])) == "[x]"
