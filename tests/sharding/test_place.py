"""Places: their members, and which member serves each device."""

from dtx.sharding import EVERYWHERE, MICRO, Mesh, Place
from tests.sharding.support import MESH


def test_parsing_and_printing():
    place = Place.parse({"y": [2, 0], "x": 1})
    assert place == Place.parse({"x": [1], "y": [0, 2]})
    assert place.to_json() == {"x": 1, "y": [0, 2]}
    assert place.appended_to("[null]") == "[null] at x=1, y=0+2"
    assert EVERYWHERE.appended_to("[null]") == "[null]"


def test_users_never_see_the_axis_of_micro_batches():
    place = Place.parse({MICRO: 0})
    assert (str(place), place.to_json(), place.appended_to("[x]")) == ("", {}, "[x]")


def test_members():
    assert list(EVERYWHERE.members(MESH)) == [0, 1, 2, 3, 4, 5]
    assert list(Place.parse({"y": [0, 2]}).members(MESH)) == [0, 2, 3, 5]
    assert list(Place.parse({"x": 1, "y": 1}).members(MESH)) == [4]
    assert list(Place.parse({"x": 1, MICRO: 0}).members(MESH)) == [3, 4, 5]


def test_a_device_is_served_by_the_nearest_member_before_it_or_else_the_first():
    assert list(Place.parse({"s": [1, 3]}).nearest_members(Mesh({"s": 5}))) == [1, 1, 1, 3, 3]
    assert list(Place.parse({"x": 1}).nearest_members(MESH)) == [3, 4, 5, 3, 4, 5]


def test_the_indices_along_an_axis():
    place = Place.parse({"x": 1})
    assert [list(place.along(axis, MESH)) for axis in ("x", "y", MICRO)] == [[1], [0, 1, 2], [0]]
    assert place.differs(EVERYWHERE, "x")
    assert not place.differs(EVERYWHERE, "y")


def test_an_axis_with_all_its_indices_is_dropped():
    place = Place.parse({"y": 1}).narrowed("x", [0], MESH)
    assert place == Place.parse({"x": 0, "y": 1})
    assert place.narrowed("y", [2, 0], MESH) == Place.parse({"x": 0, "y": [0, 2]})
    assert place.narrowed("y", range(3), MESH) == Place.parse({"x": 0})


def test_covering_is_inclusion_of_members():
    places = [Place.parse(at) for at in ({}, {"x": 0}, {"y": 1}, {"y": [1, 2]}, {"x": 0, "y": 2})]
    for outer in places:
        for inner in places:
            is_included = set(inner.members(MESH)) <= set(outer.members(MESH))
            assert outer.covers(inner, MESH) == is_included
