"""TensorLists. A list has the shape and the layout of its items, so each device keeps a list of its
own blocks.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from dtx.emit import Ref
from dtx.ir import HANDLES, INDICES, Dim, DType, Node, Shape, Value, dims, requirements
from dtx.ir.dims import Symbol
from dtx.ir.traversal import source
from dtx.rules.declaration import UNSPLIT, UNUSED, CannotShard, Dims, Rule, Unsplit, Unused, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import counts_up, elements, is_number, labels
from dtx.rules.traits import Trait, mark


class _Stored(NamedTuple):
    """The operand that an op stores in a list."""

    position: int
    leading_dims: int  # 1 if it is a stack of items, and 0 if it is one item


_CREATE_EMPTY = ("TensorListReserve", "EmptyTensorList")
_CREATE_FROM_ROWS = ("TensorListFromTensor", "TensorListScatterV2")
_CREATORS = (*_CREATE_EMPTY, *_CREATE_FROM_ROWS)
_WRITERS = {
    "TensorListSetItem": _Stored(position=2, leading_dims=0),
    "TensorListPushBack": _Stored(position=1, leading_dims=0),
    "TensorListScatterIntoExistingList": _Stored(position=1, leading_dims=1),
}
_KEEP_LENGTH = ("Identity", "TensorListSetItem", "ZerosLike", "AddN")
_LENGTH_CHANGE = dict.fromkeys(_KEEP_LENGTH, 0) | {"TensorListPushBack": 1, "TensorListPopBack": -1}
# The first result of these ops is the list that is their first operand, or a changed copy of it.
_FORWARDERS = (
    *_LENGTH_CHANGE,
    "StopGradient",
    "TensorListResize",
    "TensorListScatterIntoExistingList",
)

mark("TensorList* EmptyTensorList Identity StopGradient ZerosLike AddN", Trait.TAKES_LISTS)


class ListShapes:
    """Infers the shape of each list's items from what is stored in the list.

    It learns over repeated passes of shape inference. A list is known by its origin, the op that
    creates it.
    """

    def __init__(self) -> None:
        # None for a list whose items differ in shape.
        self._item_shapes: dict[Node, Shape | None] = {}
        # The one value that all of a list's items have, as do the shapes that a gradient saves.
        self._item_constants: dict[Node, NDArray[Any] | None] = {}
        # The lists whose shape was learned in this pass. Their values do not show it yet.
        self._learned: set[Node] = set()
        # Whether this pass has withdrawn something that an earlier one had learned.
        self._gave_up = False

    def end_pass(self) -> bool:
        """Ends a pass, and says whether it changed anything, so that another is needed."""
        has_changed = bool(self._learned) or self._gave_up
        self._learned = set()
        self._gave_up = False
        return has_changed

    def before_rule(self, node: Node) -> None:
        """Before a node's rule runs, gives a new list its shape, or learns from a stored item."""
        if node.op in _CREATORS:
            if node.attrs["element_dtype"] in HANDLES:
                node.outputs[0].shape = None
            else:
                node.outputs[0].shape = self._item_shapes.get(node, _declared_item_shape(node))
        elif node.op in _WRITERS:
            position, leading_dims = _WRITERS[node.op]
            item = node.inputs[position]
            if item.shape is None or item.dtype in HANDLES:
                self._learn_shape(node.inputs[0], None)
            else:
                self._learn_shape(node.inputs[0], item.shape[leading_dims:])

    def after_rule(self, node: Node) -> None:
        """After a node's rule has run, records what is known of the list that the node gives."""
        if not node.outputs or node.outputs[0].dtype != DType.variant:
            return
        self._track_constants(node)
        result = node.outputs[0]
        if node.op in _CREATORS:
            result.content_dtype = node.attrs["element_dtype"]
            result.list_origin = node
            result.list_length = _declared_length(node)
            result.list_limit = _declared_limit(node)
        elif node.op in _FORWARDERS:
            operand = node.inputs[0]
            result.content_dtype = operand.content_dtype
            result.list_origin = operand.list_origin
            result.list_limit = None if node.op in ("ZerosLike", "AddN") else operand.list_limit
            result.list_length = operand.list_length if _keeps_length(node) else None

    def unify(self, values: Sequence[Value]) -> None:
        """Unifies lists that stand for one another, in two iterations of a loop or two branches."""
        shapes = {
            value.shape
            for value in values
            if value.dtype == DType.variant and not self._is_undetermined(value)
        }
        if shapes:
            # Items that move go into a new list, which must be given one limit.
            are_alike = len(shapes) == 1 and len({value.list_limit for value in values}) == 1
            shape = shapes.pop() if are_alike else None
            for value in values:
                self._learn_shape(value, shape)
        origins = dict.fromkeys(value.list_origin for value in values if not is_empty_list(value))
        if len(origins) > 1:
            for origin in filter(None, origins):
                self._learn_constant(origin, None)

    def _track_constants(self, node: Node) -> None:
        """If only one constant is ever pushed onto a list, a pop gives that constant."""
        origin = node.inputs[0].list_origin if node.inputs else None
        if origin is None or origin.op != "EmptyTensorList":
            return
        if node.op == "TensorListPopBack":
            item = node.outputs[1]
            item.constant = None if item.shape is None else self._item_constants.get(origin)
        elif node.op == "TensorListPushBack":
            self._learn_constant(origin, _index_constant(node.inputs[1]))
        elif node.op != "Identity":
            self._learn_constant(origin, None)

    def _learn_constant(self, origin: Node, constant: NDArray[Any] | None) -> None:
        """Notes that a list holds this constant, or with None, an item that is not constant."""
        if origin not in self._item_constants:
            # After something was learned in this pass, the item may be a constant in the next.
            if constant is not None or not self._learned:
                self._item_constants[origin] = constant
            return
        known = self._item_constants[origin]
        if known is not None and (constant is None or constant.tolist() != known.tolist()):
            self._item_constants[origin] = None
            self._gave_up = True

    def _is_undetermined(self, value: Value) -> bool:
        """Whether a list's item shape is neither declared nor learned yet."""
        origin = value.list_origin
        if origin is None:
            return False
        return origin not in self._item_shapes and origin.outputs[0].shape is None

    def _learn_shape(self, value: Value, shape: Shape | None) -> None:
        """Notes that a list holds an item of this shape, or with None, of an unknown one."""
        origin = value.list_origin
        if origin is None or self._item_shapes.get(origin, ()) is None:
            return
        if self._is_undetermined(value) and shape is not None and dims.from_inputs(shape):
            self._item_shapes[origin] = shape
            self._learned.add(origin)
            return
        disagrees = shape is None or origin.outputs[0].shape != shape
        # After something was learned in this pass, the shapes may agree in the next.
        if disagrees and not self._learned:
            self._item_shapes[origin] = None
            self._gave_up = True


def is_empty_list(value: Value) -> bool:
    producer = source(value).producer
    return producer is not None and producer.op == "EmptyTensorList"


def list_length_after(
    node: Node, lengths: Sequence[Dim | None], elements: Sequence[Sequence[Dim]]
) -> Dim | None:
    """The length of the list that an op gives, if its operands' lengths and elements tell."""
    if node.op == "EmptyTensorList":
        return 0
    if node.op == "TensorListReserve":
        return next(iter(elements[1]), None)
    if not lengths or lengths[0] is None or node.attrs.get("resize_if_index_out_of_bounds"):
        return None
    return lengths[0] + _LENGTH_CHANGE[node.op] if node.op in _LENGTH_CHANGE else None


def stacked_length(node: Node, lengths: Sequence[Dim | None]) -> Dim | None:
    """The number of rows that an op gives, if it stacks a list whose length is in `lengths`."""
    return lengths[0] if node.op == "TensorListStack" else None


def _keeps_length(node: Node) -> bool:
    if node.op == "TensorListScatterIntoExistingList":
        return counts_up(node.inputs[2], node.inputs[0].list_length)
    return node.op in _KEEP_LENGTH and not node.attrs.get("resize_if_index_out_of_bounds")


def _index_constant(item: Value) -> NDArray[Any] | None:
    """An integer tensor's elements, if they are known and none is read from another tensor."""
    is_fixed = item.dtype in INDICES and item.is_known and not any(item.anchors())
    return item.constant if is_fixed else None


def _declared_item_shape(creator: Node) -> Shape | None:
    operand = creator.inputs[0]
    if creator.op in _CREATE_FROM_ROWS:
        return None if operand.shape is None else operand.shape[1:]
    if operand.constant is None or not operand.is_known or not operand.rank:
        return None
    sizes = operand.constant.tolist()
    return None if -1 in sizes else tuple(sizes)


def _declared_length(creator: Node) -> Dim | None:
    if creator.op == "TensorListFromTensor":
        return creator.inputs[0].dims[0] if creator.inputs[0].rank else None
    count = creator.inputs[1].constant
    return count.item() if creator.op == "TensorListReserve" and count is not None else None


def _declared_limit(creator: Node) -> Dim | None:
    """The most items that may be pushed onto a list, if there is a limit."""
    if creator.op != "EmptyTensorList" or creator.compiled:
        return None
    operand = source(creator.inputs[1])
    limit = elements(operand)[0] if operand.shape == () else Symbol(operand, 0, "element").dim
    return None if limit == -1 else limit


def _is_unranked(element_shape: Value) -> bool:
    return element_shape.shape == () and is_number(element_shape, -1)


def _unknown_dims(element_shape: Value, rank: int) -> set[int]:
    """The dimensions that an `element_shape` operand is known to give as -1."""
    array = element_shape.constant
    if array is None:
        return set()
    sizes = array.tolist() if element_shape.rank else [array.item()] * rank
    return {dim for dim, size in enumerate(sizes) if size == -1}


def _needs_an_item(reader: Node, shape_position: int) -> bool:
    """Whether an op that reads a list can learn the items' shape only from an item.

    That is so if some size is declared neither by the reader nor by the op that created the list.
    """
    items = reader.inputs[0]
    origin = items.list_origin
    if origin is None or origin.op not in _CREATE_EMPTY or reader.compiled:
        return False
    at_creation = origin.inputs[0]
    at_reading = reader.inputs[shape_position]
    if _is_unranked(at_creation) and _is_unranked(at_reading):
        return True
    return bool(_unknown_dims(at_creation, items.rank) & _unknown_dims(at_reading, items.rank))


def _with_element_shape(
    node: Node,
    operands: Sequence[Dims | Unused | None],
    results: Sequence[Dims],
    shape_position: int,
    leading_dims: int = 0,
) -> Rule:
    """The rule of an op with an `element_shape` operand. Each device passes its blocks' shape.

    `leading_dims` is 1 if the first result is a stack of items.
    """
    element_shape = node.inputs[shape_position]
    the_list = node.outputs[0] if node.op in _CREATORS else node.inputs[0]
    item_shape = the_list.dims

    def keeps_unknown_sizes() -> bool:
        """What the model leaves unknown stays so, for a read without items to fail as it would."""
        if node.compiled or node.op in _CREATE_FROM_ROWS:
            return False
        return node.op in _CREATE_EMPTY or _needs_an_item(node, shape_position)

    def emit(device: Local) -> list[Ref]:
        shape = device.shape()[leading_dims:]
        if keeps_unknown_sizes():
            if _is_unranked(element_shape):
                return device.with_operands({shape_position: -1})
            unknown = _unknown_dims(element_shape, len(item_shape))
            shape = tuple(-1 if dim in unknown else size for dim, size in enumerate(shape))
        return device.with_operands({shape_position: shape})

    requires = []
    if element_shape.constant is not None and element_shape.rank:
        for declared, size in zip(element_shape.constant.tolist(), item_shape, strict=False):
            if declared not in (None, -1):
                text = "its items must have the shape that it declares"
                requires.append(requirements.equal(declared, size, text))
    replicated = [None] * (shape_position - len(operands))
    return Rule(
        [*operands, *replicated, UNUSED], results, emit=emit, requires=requires, may_fail=True
    )


def _require_items(declared: Rule, count: Dim) -> None:
    """Fails the call on an empty list. Where devices share out a map, no kernel would object."""
    not_empty = requirements.not_empty(count, "a list of items of an undeclared shape")
    declared.requires = [*declared.requires, not_empty]


def _item_shape(creator: Node) -> Shape:
    shape = creator.outputs[0].shape
    if shape is None:
        raise CannotShard("its items' shapes differ, or are not known")
    return shape


@rule(" ".join(_CREATE_EMPTY))
def empty_list(node: Node) -> Rule:
    shape = _item_shape(node)
    declared = _with_element_shape(node, [], [labels(len(shape))], shape_position=0)
    declared.sizes = dict(enumerate(shape))
    return declared


@rule(" ".join(_CREATE_FROM_ROWS))
def list_from_rows(node: Node) -> Rule:
    item = labels(len(_item_shape(node)))
    shape_position = 1 if node.op == "TensorListFromTensor" else 2
    return _with_element_shape(node, [[UNSPLIT, *item]], [item], shape_position)


@rule(" ".join(_WRITERS))
def store(node: Node) -> Rule:
    position, leading_dims = _WRITERS[node.op]
    if node.inputs[position].dims[leading_dims:] != node.inputs[0].dims:
        raise CannotShard("its items' shapes differ")
    item = labels(node.inputs[0])
    stored = [*[UNSPLIT] * leading_dims, *item]
    return Rule([item, *[None] * (position - 1), stored], [item], is_view=True, may_fail=True)


@rule("TensorListGetItem")
def get_item(node: Node) -> Rule:
    item = labels(node.inputs[0])
    return _with_element_shape(node, [item], [item], shape_position=2)


@rule("TensorListPopBack")
def pop_back(node: Node) -> Rule:
    item = labels(node.inputs[0])
    return _with_element_shape(node, [item], [item, item], shape_position=1)


@rule("TensorListGather")
def gather_items(node: Node) -> Rule:
    item = labels(node.inputs[0])
    count = node.inputs[1].dims[0]
    if not _needs_an_item(node, shape_position=2):
        return _with_element_shape(
            node, [item, ["index"]], [["index", *item]], shape_position=2, leading_dims=1
        )
    # The kernel learns the shape from the items that it takes, and a block of the indices might
    # take none. So the indices stay unsplit.
    declared = _with_element_shape(
        node, [item, [UNSPLIT]], [[Unsplit(count), *item]], shape_position=2, leading_dims=1
    )
    _require_items(declared, count)
    return declared


@rule("TensorListStack")
def stack(node: Node) -> Rule:
    item = labels(node.inputs[0])
    count = node.attrs["num_elements"]
    if count < 0:
        count = node.inputs[0].list_length
    result = [Unsplit(count), *item]
    declared = _with_element_shape(node, [item], [result], shape_position=1, leading_dims=1)
    if count is not None and _needs_an_item(node, shape_position=1):
        _require_items(declared, count)
    return declared


@rule("TensorListResize")
def resize(node: Node) -> Rule:
    return Rule([labels(node.inputs[0])], [labels(node.inputs[0])], may_fail=True)


@rule("TensorListLength")
def length(node: Node) -> Rule:
    """Every device's list is equally long, so the items stay split, though the result is not."""
    return Rule([labels(node.inputs[0])], [[]], expand_if_split=range(node.inputs[0].rank))


@rule("TensorListElementShape", Trait.SHAPE_ONLY)
def element_shape(node: Node) -> Rule:
    shape = node.inputs[0].dims

    def emit(device: Local) -> Ref:
        return device.ints(shape, node.outputs[0].dtype)

    return Rule([UNUSED], [[Unsplit(len(shape))]], emit=emit)
