"""What an op type is, whatever its operands. Passes ask for a trait, and never for an op by name."""

import enum
import functools
from fnmatch import fnmatchcase

from dtx.ir import DType, Node, Value


class Trait(enum.Flag):
    NONE = 0
    # Of its rule.
    ANY_RANK = enum.auto()  # it also takes operands of unknown rank
    SHAPE_ONLY = (
        enum.auto()
    )  # it gives the results' shapes and splits nothing, so every device runs all of the op
    TAKES_LISTS = (
        enum.auto()
    )  # it knows that a list's `shape` is that of its items. Other ops run whole on variants.
    INTERNAL = enum.auto()  # TensorFlow has no such op; a rewrite makes it
    # Of its shape function in TensorFlow.
    TRUSTS_RANKS = (
        enum.auto()
    )  # given too few dimensions, it reads past them, and then crashes or gives garbage
    TRUSTS_AXIS = (
        enum.auto()
    )  # if its last operand, an axis, is no constant, it infers shapes as along the last
    # Of its effects. An op that TensorFlow calls stateful is taken to write, unless it only reads or hints.
    ONLY_READS = enum.auto()
    ONLY_HINTS = enum.auto()  # it changes no result
    RANDOM = enum.auto()
    PICKS_SEEDS = (
        enum.auto()
    )  # TensorFlow calls it stateless, but without seeds each of its kernels draws others
    REPEATABLE = enum.auto()  # validation can have it draw the same numbers in both models
    CHECKS = enum.auto()  # it is there to fail the call, and changes nothing
    READS_VARIABLE = enum.auto()  # its result is all of the variable
    ASSIGNS = enum.auto()  # it sets all of a variable
    INDEXES_VARIABLE = (
        enum.auto()
    )  # after it, TensorFlow copies the variable for every read of the whole
    PER_DEVICE = enum.auto()  # each device has its own copy of the resource that it makes
    WRITES_TABLE = enum.auto()
    ASKS_HOST = enum.auto()  # whether the caller has fetched some outputs
    # Of what it computes.
    MISHANDLES_EMPTY = (
        enum.auto()
    )  # on an empty tensor, its CPU kernel may crash or give a wrong shape or garbage
    KEEPS_ELEMENTS = (
        enum.auto()
    )  # its result is its first operand, in another type or arrangement at most
    CONVERTS = enum.auto()
    STATES_LAYOUT = enum.auto()  # its attribute `layout` pins its result
    REDUCES = (
        enum.auto()
    )  # along axes that it is given, to a result that is cheaper to move than the operand
    SUMS_OPERANDS = enum.auto()  # any number of them, of one shape
    PICKS = enum.auto()  # it touches only the elements that it returns
    # Under XLA.
    DRAWS_FROM_SEED = (
        enum.auto()
    )  # its numbers are the original's only if both are compiled, or neither is
    SIZED_BY_DATA = enum.auto()  # XLA pads its result, and not every op takes that
    REFUSES_EMPTY = enum.auto()  # XLA may refuse it even where its result is empty
    SUMS_BATCH = (
        enum.auto()
    )  # over its operands' first dimension. XLA gives zeros if that is empty.


_NAMED: dict[str, Trait] = {}
_GLOBS: list[tuple[str, Trait]] = []


def mark(ops: str, traits: Trait) -> None:
    """Give traits to op types or globs of them, separated by white space. They need have no rule."""
    for op in ops.split():
        if "*" in op:
            _GLOBS.append((op, traits))
        else:
            _NAMED[op] = _NAMED.get(op, Trait.NONE) | traits
    _traits_of.cache_clear()


def has(op: Node | str | None, trait: Trait) -> bool:
    return op is not None and trait in _traits_of(op if isinstance(op, str) else op.op)


def original(value: Value) -> Value:
    """The tensor or the variable that this is a copy of, in whatever type or arrangement."""
    while value.producer is not None and has(value.producer, Trait.KEEPS_ELEMENTS):
        value = value.producer.inputs[0]
    return value


def is_weight(value: Value) -> bool:
    return original(value).dtype == DType.resource


@functools.cache
def _traits_of(op: str) -> frozenset[Trait]:
    matched = (traits for pattern, traits in _GLOBS if fnmatchcase(op, pattern))
    return frozenset(trait for traits in (_NAMED.get(op, Trait.NONE), *matched) for trait in traits)
