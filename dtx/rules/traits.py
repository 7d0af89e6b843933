"""Traits: properties of an op type that hold whatever its operands are, as in MLIR.

Passes ask whether an op has a trait, instead of testing for its name.
"""

import enum
import functools
from fnmatch import fnmatchcase

from dtx.ir import DType, Node, Value


class Trait(enum.Flag):
    """A property of an op type. Each comment describes an op that has the trait below it."""

    NONE = 0

    # -- Its rule.

    # The rule also accepts operands of unknown rank.
    ANY_RANK = enum.auto()
    # The rule gives only the results' shapes and splits nothing, so the op runs replicated.
    SHAPE_ONLY = enum.auto()
    # The rule knows that a list's `shape` is that of its items. Without this trait, an op on
    # variants runs replicated.
    TAKES_LISTS = enum.auto()
    # TensorFlow has no such op. A pass of dtx creates it.
    INTERNAL = enum.auto()

    # -- Its shape function in TensorFlow.

    # Given too few dimensions, the shape function reads past them, and crashes or gives garbage.
    TRUSTS_RANKS = enum.auto()
    # If the last operand, an axis, is not a constant, the shape function assumes the last axis.
    TRUSTS_AXIS = enum.auto()

    # -- Its side effects. A stateful op is assumed to write, unless it has one of the first two.

    # It reads state, and changes none.
    ONLY_READS = enum.auto()
    # It is a hint, and changes no result.
    ONLY_HINTS = enum.auto()
    # It draws random numbers.
    RANDOM = enum.auto()
    # TensorFlow calls it stateless, but without seeds each of its kernels picks its own.
    PICKS_SEEDS = enum.auto()
    # Validation can make it draw the same numbers in the original and the expanded model.
    REPEATABLE = enum.auto()
    # Its only purpose is to fail the call, like an assertion.
    CHECKS = enum.auto()
    # Its result is the full value of a variable.
    READS_VARIABLE = enum.auto()
    # It sets the full value of a variable.
    ASSIGNS_VARIABLE = enum.auto()
    # It accesses a variable by index. After that, TensorFlow copies the variable on each full read.
    INDEXES_VARIABLE = enum.auto()
    # Each device has its own copy of the resource that it creates.
    PER_DEVICE = enum.auto()
    # It changes a lookup table.
    WRITES_TABLE = enum.auto()
    # It fills a lookup table from a file.
    FILLS_TABLE_FROM_FILE = enum.auto()
    # It lists a table's entries, in an order that differs between copies of the table.
    LISTS_TABLE = enum.auto()
    # It asks the host whether the caller has fetched certain outputs.
    ASKS_HOST = enum.auto()

    # -- What it computes.

    # On an empty tensor, its CPU kernel may crash, or give a wrong shape or garbage.
    MISHANDLES_EMPTY = enum.auto()
    # Its result is its first operand, at most in another type or arrangement.
    KEEPS_ELEMENTS = enum.auto()
    # It converts its operand to another type.
    CONVERTS = enum.auto()
    # Its attribute `layout` pins the layout of its result.
    PINS_LAYOUT = enum.auto()
    # It reduces along axes that it is given, so its result is cheaper to move than its operand.
    REDUCES = enum.auto()
    # It adds up any number of operands of one shape.
    SUMS_OPERANDS = enum.auto()
    # It joins its operands along one of their dimensions.
    CONCATENATES = enum.auto()
    # It touches only the elements that it returns, like a gather.
    GATHERS = enum.auto()

    # -- Its behaviour under XLA.

    # It draws the same numbers as in the original model only if both are compiled, or neither is.
    DRAWS_FROM_SEED = enum.auto()
    # Its result's size depends on data, so XLA pads it, which not every later op accepts.
    SIZED_BY_DATA = enum.auto()
    # XLA may refuse it even where its result is empty.
    REFUSES_EMPTY = enum.auto()
    # It sums over its operands' first dimension. XLA gives zeros if that is empty.
    SUMS_BATCH = enum.auto()


_BY_OP: dict[str, Trait] = {}
_BY_GLOB: list[tuple[str, Trait]] = []


def mark(ops: str, traits: Trait) -> None:
    """Give traits to op types, or to globs of them, separated by white space. They need no rule."""
    for op in ops.split():
        if "*" in op:
            _BY_GLOB.append((op, traits))
        else:
            _BY_OP[op] = _BY_OP.get(op, Trait.NONE) | traits
    _traits_of.cache_clear()


def has(op: Node | str | None, trait: Trait) -> bool:
    """Whether a node or an op type has this one trait. It is False for a missing producer."""
    if op is None:
        return False
    return trait in _traits_of(op if isinstance(op, str) else op.op)


def original(value: Value) -> Value:
    """The tensor or variable behind a chain of reads, copies, casts and rearrangements."""
    while value.producer is not None and has(value.producer, Trait.KEEPS_ELEMENTS):
        value = value.producer.inputs[0]
    return value


def is_weight(value: Value) -> bool:
    return original(value).dtype == DType.resource


@functools.cache
def _traits_of(op: str) -> frozenset[Trait]:
    combined = _BY_OP.get(op, Trait.NONE)
    for pattern, traits in _BY_GLOB:
        if fnmatchcase(op, pattern):
            combined |= traits
    return frozenset(combined)
