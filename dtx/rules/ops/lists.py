"""TensorLists. A list has the shape and the layout of its items, so each device keeps a list of its blocks."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray

from dtx.emit import Ref
from dtx.ir import HANDLES, INDICES, Dim, DType, Node, Shape, Value, dims, requirements
from dtx.ir.dims import Symbol
from dtx.ir.traversal import source
from dtx.rules.declaration import UNSPLIT, UNUSED, CannotShard, Dims, Rule, Unsplit, Unused, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import counts_up, elements, is_number, labels
from dtx.rules.traits import Trait, mark

_EMPTY = ("TensorListReserve", "EmptyTensorList")
_FROM_ROWS = ("TensorListFromTensor", "TensorListScatterV2")
# The operand that is stored, and how many of its leading dimensions count the items.
_WRITERS = {
    "TensorListSetItem": (2, 0),
    "TensorListPushBack": (1, 0),
    "TensorListScatterIntoExistingList": (1, 1),
}
_KEEPING = ("Identity", "TensorListSetItem", "ZerosLike", "AddN")  # the length
_GROWTH = dict.fromkeys(_KEEPING, 0) | {"TensorListPushBack": 1, "TensorListPopBack": -1}
# Their first result is the list that is their first operand, or a changed copy of it.
_HANDING_ON = (*_GROWTH, "StopGradient", "TensorListResize", "TensorListScatterIntoExistingList")

mark("TensorList* EmptyTensorList Identity StopGradient ZerosLike AddN", Trait.TAKES_LISTS)


class ListShapes:
    """Learns the shape of each list's items from what is put into it, over repeated passes of shape inference."""

    def __init__(self) -> None:
        self._items: dict[
            Node, Shape | None
        ] = {}  # by the op that makes the list; None: the items differ
        self._learned: set[Node] = set()  # in this pass; the lists' values do not show it yet
        self._gave_up = False
        self._constants: dict[
            Node, NDArray[Any] | None
        ] = {}  # what every item is, as with a gradient's saved shapes

    def take_news(self) -> bool:
        had_news = bool(self._learned) or self._gave_up
        self._learned, self._gave_up = set(), False
        return had_news

    def prepare(self, node: Node) -> None:
        if node.op in (*_EMPTY, *_FROM_ROWS):
            is_nested = node.attrs["element_dtype"] in HANDLES
            node.outputs[0].shape = (
                None if is_nested else self._items.get(node, _stated_items(node))
            )
        elif node.op in _WRITERS:
            at, skipped = _WRITERS[node.op]
            item = node.inputs[at]
            self._learn(
                node.inputs[0],
                None if item.shape is None or item.dtype in HANDLES else item.shape[skipped:],
            )

    def finish(self, node: Node) -> None:
        if not node.outputs or (made := node.outputs[0]).dtype != DType.variant:
            return
        origin = node.inputs[0].list_origin if node.inputs else None
        if origin and origin.op == "EmptyTensorList" and node.op == "TensorListPopBack":
            node.outputs[1].constant = (
                self._constants.get(origin) if node.outputs[1].shape is not None else None
            )
        elif origin and origin.op == "EmptyTensorList" and node.op != "Identity":
            self._learn_constant(
                origin, node.inputs[1] if node.op == "TensorListPushBack" else None
            )
        if node.op in (*_EMPTY, *_FROM_ROWS):
            made.held, made.list_origin, made.list_length = (
                node.attrs["element_dtype"],
                node,
                _stated_length(node),
            )
            made.list_limit = _stated_limit(node)
        elif node.op in _HANDING_ON:
            given = node.inputs[0]
            made.held, made.list_origin = given.held, given.list_origin
            made.list_limit = None if node.op in ("ZerosLike", "AddN") else given.list_limit
            may_grow = node.attrs.get("resize_if_index_out_of_bounds")
            fills = node.op == "TensorListScatterIntoExistingList" and counts_up(
                node.inputs[2], given.list_length
            )
            made.list_length = (
                given.list_length if (node.op in _KEEPING and not may_grow) or fills else None
            )

    def meet(self, values: Sequence[Value]) -> None:
        """These lists stand for one another: in two turns of a loop, or in two branches."""
        shapes = {
            value.shape
            for value in values
            if value.dtype == DType.variant and not self._is_blank(value)
        }
        # Items that move go into a new list, which must know its one limit.
        are_alike = len(shapes) == 1 and len({value.list_limit for value in values}) == 1
        for value in values if shapes else ():
            self._learn(value, next(iter(shapes)) if are_alike else None)
        origins = dict.fromkeys(value.list_origin for value in values if not is_empty_list(value))
        for origin in filter(None, origins) if len(origins) > 1 else ():
            self._learn_constant(origin, None)

    def _learn_constant(self, origin: Node, item: Value | None) -> None:
        is_fixed = (
            item is not None and item.dtype in INDICES and item.is_known and not any(item.anchors())
        )
        constant = item.constant if item is not None and is_fixed else None
        known = self._constants.get(origin)
        if origin not in self._constants and (constant is not None or not self._learned):
            self._constants[origin] = constant
        elif known is not None and (constant is None or constant.tolist() != known.tolist()):
            self._constants[origin], self._gave_up = None, True

    def _is_blank(self, value: Value) -> bool:
        origin = value.list_origin
        return origin is not None and origin not in self._items and origin.outputs[0].shape is None

    def _learn(self, value: Value, item: Shape | None) -> None:
        origin = value.list_origin
        if origin is None or self._items.get(origin, ()) is None:
            return
        if self._is_blank(value) and item is not None and dims.from_inputs(item):
            self._items[origin] = item
            self._learned.add(origin)
        elif not self._learned and (
            item is None or origin.outputs[0].shape != item
        ):  # Else the next pass may agree.
            self._items[origin], self._gave_up = None, True


def is_empty_list(value: Value) -> bool:
    return (maker := source(value).producer) is not None and maker.op == "EmptyTensorList"


def length_after(
    node: Node, lengths: Sequence[Dim | None], elements: Sequence[Sequence[Dim]]
) -> Dim | None:
    """Of the list that an op gives, from its operands' lengths and elements. None if those do not tell."""
    if node.op in _EMPTY:
        return next(iter(elements[1]), None) if node.op == "TensorListReserve" else 0
    if not lengths or lengths[0] is None or node.attrs.get("resize_if_index_out_of_bounds"):
        return None
    return lengths[0] + _GROWTH[node.op] if node.op in _GROWTH else None


def stacked_length(node: Node, lengths: Sequence[Dim | None]) -> Dim | None:
    return lengths[0] if node.op == "TensorListStack" else None


def _stated_items(node: Node) -> Shape | None:
    if node.op in _FROM_ROWS:
        return None if node.inputs[0].shape is None else node.inputs[0].shape[1:]
    stated = node.inputs[0]
    sizes = (
        stated.constant.tolist()
        if stated.constant is not None and stated.is_known and stated.rank
        else [-1]
    )
    return None if -1 in sizes else tuple(sizes)


def _stated_length(node: Node) -> Dim | None:
    if node.op == "TensorListFromTensor":
        return node.inputs[0].dims[0] if node.inputs[0].rank else None
    count = node.inputs[1].constant
    return count.item() if node.op == "TensorListReserve" and count is not None else None


def _stated_limit(node: Node) -> Dim | None:
    if node.op != "EmptyTensorList" or node.compiled:
        return None
    stated = source(node.inputs[1])
    limit = elements(stated)[0] if stated.shape == () else Symbol(stated, 0, "element").dim
    return None if limit == -1 else limit


def _open_dims(stated: Value, rank: int) -> set[int]:
    """Those of an item's shape that an operand is known to give as -1."""
    if stated.constant is None:
        return set()
    sizes = stated.constant.tolist() if stated.rank else [stated.constant.item()] * rank
    return {dim for dim, size in enumerate(sizes) if size == -1}


def _needs_an_item(reader: Node, at: int) -> bool:
    """Whether an op that reads a list can learn the items' shape only from an item.

    That is so if some of it is stated neither by the reader's operand at `at`, nor by the op that made the list.
    """
    items, origin = reader.inputs[0], reader.inputs[0].list_origin
    if origin is None or origin.op not in _EMPTY or reader.compiled:
        return False
    stated = (origin.inputs[0], reader.inputs[at])
    is_unranked = all(each.shape == () and is_number(each, -1) for each in stated)
    return is_unranked or bool(set.intersection(*(_open_dims(each, items.rank) for each in stated)))


def _with_item_shape(
    node: Node,
    at: int,
    operands: Sequence[Dims | Unused | None],
    results: Sequence[Dims],
    stacked: int = 0,
) -> Rule:
    """The operand at `at` states the items' shape. Each device states that of its own blocks."""

    stated, items = (
        node.inputs[at],
        (node.outputs if node.op in (*_EMPTY, *_FROM_ROWS) else node.inputs)[0].dims,
    )

    def emit(device: Local) -> list[Ref]:
        shape = device.shape()[stacked:]
        if (
            node.compiled
            or node.op in _FROM_ROWS
            or not (node.op in _EMPTY or _needs_an_item(node, at))
        ):
            return device.changed({at: shape})
        # What the export leaves open stays so. Then reading a list without items fails where the original's does.
        if stated.shape == () and is_number(stated, -1):
            return device.changed({at: -1})
        unstated = _open_dims(stated, len(items))
        return device.changed(
            {at: [-1 if dim in unstated else size for dim, size in enumerate(shape)]}
        )

    sizes = stated.constant.tolist() if stated.constant is not None and stated.rank else []
    pairs = [
        (size, item) for size, item in zip(sizes, items, strict=False) if size not in (None, -1)
    ]
    requires = [
        requirements.equal(*pair, "its items must have the shape that it states") for pair in pairs
    ]
    return Rule(
        [*operands, *[None] * (at - len(operands)), UNUSED],
        results,
        emit=emit,
        requires=requires,
        fails=True,
    )


def _items_of(node: Node) -> Shape:
    if (shape := node.outputs[0].shape) is None:
        raise CannotShard("its items' shapes differ, or are not known")
    return shape


@rule(" ".join(_EMPTY))
def empty_list(node: Node) -> Rule:
    declared = _with_item_shape(node, 0, [], [labels(len(_items_of(node)))])
    declared.sizes = dict(enumerate(_items_of(node)))
    return declared


@rule(" ".join(_FROM_ROWS))
def list_from_rows(node: Node) -> Rule:
    item = labels(len(_items_of(node)))
    return _with_item_shape(
        node, 1 if node.op == "TensorListFromTensor" else 2, [[UNSPLIT, *item]], [item]
    )


@rule(" ".join(_WRITERS))
def store(node: Node) -> Rule:
    (at, stacked), item = _WRITERS[node.op], labels(node.inputs[0])
    if node.inputs[at].dims[stacked:] != node.inputs[0].dims:
        raise CannotShard("its items' shapes differ")
    return Rule(
        [item, *[None] * (at - 1), [*[UNSPLIT] * stacked, *item]], [item], view=True, fails=True
    )


@rule("TensorListGetItem")
def get_item(node: Node) -> Rule:
    return _with_item_shape(node, 2, [labels(node.inputs[0])], [labels(node.inputs[0])])


@rule("TensorListPopBack")
def pop_back(node: Node) -> Rule:
    return _with_item_shape(node, 1, [labels(node.inputs[0])], [labels(node.inputs[0])] * 2)


@rule("TensorListGather")
def gather_items(node: Node) -> Rule:
    item, count = labels(node.inputs[0]), node.inputs[1].dims[0]
    if not _needs_an_item(node, 2):
        return _with_item_shape(node, 2, [item, ["index"]], [["index", *item]], stacked=1)
    # The kernel learns the shape from the items that it takes. With a block of the indices, it might take none.
    return _not_empty(
        _with_item_shape(node, 2, [item, [UNSPLIT]], [[Unsplit(count), *item]], stacked=1), count
    )


@rule("TensorListStack")
def stack(node: Node) -> Rule:
    item, stated = labels(node.inputs[0]), node.attrs["num_elements"]
    count = node.inputs[0].list_length if stated < 0 else stated
    declared = _with_item_shape(node, 1, [item], [[Unsplit(count), *item]], stacked=1)
    return (
        _not_empty(declared, count) if count is not None and _needs_an_item(node, 1) else declared
    )


def _not_empty(declared: Rule, count: Dim) -> Rule:
    """Where devices share out a map, no kernel would object."""
    declared.requires = [
        *declared.requires,
        requirements.not_empty(count, "a list of items of an unstated shape"),
    ]
    return declared


@rule("TensorListResize")
def resize(node: Node) -> Rule:
    return Rule([labels(node.inputs[0])], [labels(node.inputs[0])], fails=True)


@rule("TensorListLength")
def length(node: Node) -> Rule:
    return Rule([labels(node.inputs[0])], [[]], special=range(node.inputs[0].rank))


@rule("TensorListElementShape", Trait.SHAPE_ONLY)
def element_shape(node: Node) -> Rule:
    shape = node.inputs[0].dims
    return Rule(
        [UNUSED],
        [[Unsplit(len(shape))]],
        emit=lambda device: device.ints(shape, node.outputs[0].dtype),
    )
