"""Parsing a mesh, and numbering its devices."""

import itertools

import pytest

from dtx import bounds
from dtx.errors import InputError
from dtx.sharding import MICRO, Mesh
from tests.sharding.support import MESH


@pytest.mark.parametrize("text", ["x=2,y=3", " x = 2 , y = 3 ", "name|x=2,y=3|0,1|0,1|/job:a"])
def test_parsing(text):
    assert Mesh.parse(text) == MESH
    assert str(Mesh.parse(text)) == "x=2,y=3"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x", "NAME=SIZE"),
        ("x=-1", "NAME=SIZE"),
        ("x=2,x=2", "given twice"),
        ("x=0", "1 or more"),
        ("2x=2", "cannot name an axis"),
        ("Null=2", "cannot name an axis"),
        (f"{MICRO}=2", "cannot name an axis"),
        (f"x={bounds.MAX_DEVICES + 1}", "the limit is"),
    ],
)
def test_a_bad_mesh_is_refused(text, cause):
    with pytest.raises(InputError, match=cause):
        Mesh.parse(text)


def test_the_order_of_axes_matters():
    assert Mesh({"y": 3, "x": 2}) != MESH
    assert MESH.ordered(["y", "x", "y"]) == ("x", "y")


def test_devices_are_numbered_row_major():
    assert [MESH.index(device, ("x",)) for device in range(6)] == [0, 0, 0, 1, 1, 1]
    assert [MESH.index(device, ("y",)) for device in range(6)] == [0, 1, 2, 0, 1, 2]
    assert [MESH.index(device, ("y", "x")) for device in range(6)] == [0, 2, 4, 1, 3, 5]
    assert (MESH.devices, MESH.ways(["y"]), MESH.ways([])) == (6, 3, 1)


@pytest.mark.parametrize("axes", [("a",), ("c", "a"), ("b", "c")])
def test_a_peer_differs_only_along_the_given_axes(axes):
    mesh = Mesh({"a": 2, "b": 3, "c": 2})
    others = tuple(axis for axis in mesh if axis not in axes)
    for device, index in itertools.product(range(mesh.devices), range(mesh.ways(axes))):
        peer = mesh.peer(device, axes, index)
        assert mesh.index(peer, axes) == index
        assert mesh.index(peer, others) == mesh.index(device, others)


def test_groups_are_in_block_order():
    assert MESH.groups(("x",)) == [[0, 3], [1, 4], [2, 5]]
    assert MESH.groups(("y", "x")) == [[0, 3, 1, 4, 2, 5]]
    assert MESH.groups(("y",), among=[3, 4, 5]) == [[3, 4, 5]]


def test_micro_batches_are_a_leading_axis():
    mesh = Mesh({"x": 2}, micro_batches=3)
    assert dict(mesh) == {MICRO: 3, "x": 2}
    assert mesh.physical == Mesh({"x": 2})
    assert mesh.groups((MICRO,)) == [[0, 2, 4], [1, 3, 5]]
    with pytest.raises(InputError, match="fewer micro-batches"):
        Mesh({"x": 2}, micro_batches=bounds.MAX_DEVICES)
