"""Matrix products. Splitting a contracted dimension leaves a pending sum."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from dtx.emit import Ref
from dtx.ir import Dim, Node, Shape, Value, dims
from dtx.rules.declaration import CannotShard, Entry, Rule, rule
from dtx.rules.expansion import Local
from dtx.rules.helpers.operands import broadcast, dimension_numbers, named, replaced, single_labels
from dtx.rules.traits import Trait
from dtx.sharding import Reducer
from dtx.spmd import Label
from dtx.tf import protos


def _contraction(
    node: Node,
    operands: Sequence[Sequence[Entry]],
    result: Sequence[Entry],
    broadcasts: Sequence[Entry] = (),
) -> Rule:
    """The rule of a product that sums over every label which its result lacks."""
    sizes: dict[Label, Dim] = {}
    for value, entries in zip(node.inputs, operands, strict=True):
        for entry, size in zip(entries, value.dims, strict=False):
            if isinstance(entry, (str, int)):
                sizes[entry] = size
    summed = {label: Reducer.ADD for label in sizes if label not in single_labels(result)}
    flops = dims.product(sizes.values()) * len(operands)
    return Rule(
        operands, [result], reduce=summed, broadcasts=single_labels(broadcasts), flops=flops
    )


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(node: Node) -> Rule:
    left = "km" if node.attrs.get("transpose_a") or node.attrs.get("adj_x") else "mk"
    right = "nk" if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else "kn"
    (left_batch, right_batch), batch = broadcast([value.dims[:-2] for value in node.inputs])
    operands = [[*left_batch, *left], [*right_batch, *right]]
    broadcasts = () if node.op == "BatchMatMul" else batch
    return _contraction(node, operands, [*batch, "m", "n"], broadcasts)


@rule("XlaDot XlaDotV2", Trait.TRUSTS_RANKS)
def dot_general(node: Node) -> Rule:
    numbers = dimension_numbers(node, protos.DotDimensionNumbers)
    batch = named("batch", len(numbers.lhs_batch_dimensions))
    shared = batch + named("summed", len(numbers.lhs_contracting_dimensions))

    def operand_labels(side: str, value: Value) -> list[Entry]:
        shared_dims = (
            *getattr(numbers, f"{side}_batch_dimensions"),
            *getattr(numbers, f"{side}_contracting_dimensions"),
        )
        return replaced(named(side, value.rank), dict(zip(shared_dims, shared, strict=True)))

    left = operand_labels("lhs", node.inputs[0])
    right = operand_labels("rhs", node.inputs[1])
    free = [entry for entry in left + right if entry not in shared]
    return _contraction(node, [left, right], batch + free)


class _Term(NamedTuple):
    """The letters of one tensor in an einsum equation, before and after its `...`, if any."""

    before: str
    ellipsis: str
    after: str

    @classmethod
    def parse(cls, text: str) -> "_Term":
        return cls(*text.partition("..."))

    def ellipsis_shape(self, value: Value) -> Shape:
        return value.dims[len(self.before) : value.rank - len(self.after)] if self.ellipsis else ()

    def labels(self, for_ellipsis: Sequence[Entry]) -> list[Entry]:
        return [*self.before, *(for_ellipsis if self.ellipsis else ()), *self.after]


@rule("Einsum XlaEinsum")
def einsum(node: Node) -> Rule:
    inputs, _, output = node.attrs["equation"].replace(" ", "").partition("->")
    terms = [_Term.parse(text) for text in inputs.split(",")]
    if len(terms) != len(node.inputs):
        raise CannotShard("its equation does not fit its operands")
    shapes = [term.ellipsis_shape(value) for term, value in zip(terms, node.inputs, strict=True)]
    operand_batches, batch = broadcast(shapes)
    operands = [term.labels(own) for term, own in zip(terms, operand_batches, strict=True)]
    declared = _contraction(node, operands, _Term.parse(output).labels(batch), batch)
    # Along a letter whose sizes differ, XlaEinsum sums each operand by itself.
    if node.op == "XlaEinsum" and _has_label_with_two_sizes(node, operands):
        raise CannotShard("its operands' sizes may differ")
    if node.op == "Einsum" and len(terms) == 2 and not any(term.ellipsis for term in terms):
        declared.emit = functools.partial(_emit_einsum, [term.before for term in terms], output)
    return declared


def _emit_einsum(terms: Sequence[str], output: str, device: Local) -> list[Ref]:
    """Transposes an operand that is the same for all tiles once, before their loop.

    The kernel would do that in each iteration, as for attention's keys and values.
    """
    if not device.kernel.tiles:
        return device.unchanged()
    new_terms = list(terms)
    transposed = {}
    for position, block in device.inputs.items():
        order = _order_for_kernel(terms, output, position)
        if block.node.scope is not device.scope and order != terms[position]:
            permutation = [terms[position].index(letter) for letter in order]
            outside = device.on(device.device, block.node.scope)
            transposed[position] = outside.op("Transpose", block, permutation)
            new_terms[position] = order
    return device.with_operands(transposed, equation=f"{','.join(new_terms)}->{output}")


def transposed_by_kernel(node: Node) -> list[int]:
    """Which of an Einsum's two operands (0 and 1) and its result (-1) TensorFlow transposes."""
    inputs, _, output = node.attrs["equation"].replace(" ", "").replace("...", ".").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        return []

    def role(letter: str) -> str:
        if letter not in output:
            return "summed"
        return "batch" if all(letter in term for term in terms) else "free"

    letters = list(dict.fromkeys("".join(terms)))

    def in_order(own: str, *roles: str) -> str:
        kept = [letter for letter in letters if letter in own]
        return "".join(sorted(kept, key=lambda letter: roles.index(role(letter))))

    positions = []
    for position, term in enumerate(terms):
        usable = (
            in_order(term, "batch", "free", "summed"),
            in_order(term, "batch", "summed", "free"),
        )
        if term not in usable:
            positions.append(position)
    if output != in_order(output, "batch", "free"):
        positions.append(-1)
    return positions


def _order_for_kernel(terms: Sequence[str], output: str, position: int) -> str:
    """An operand's letters in an order that Einsum's kernel does not transpose.

    That has the batch first, then the free and the summed letters in either order, and each kind as
    the equation first has them. An operand without a batch keeps its order, since it is mostly a
    weight, whose copy would take memory for all of the loop.
    """
    own, other = terms[position], terms[1 - position]
    letters = [letter for letter in dict.fromkeys("".join(terms)) if letter in own]
    batch = "".join(letter for letter in letters if letter in other and letter in output)
    free = "".join(letter for letter in letters if letter not in other and letter in output)
    summed = "".join(letter for letter in letters if letter in other and letter not in output)
    is_plain = len(batch + free + summed) == len(own)  # No letter repeats, or is summed alone.
    return batch + summed + free if batch and is_plain and own != batch + free + summed else own


def _has_label_with_two_sizes(node: Node, operands: Sequence[Sequence[Entry]]) -> bool:
    sized_labels: set[tuple[Entry, Dim]] = set()
    for entries, value in zip(operands, node.inputs, strict=True):
        sized_labels.update(zip(entries, value.dims, strict=True))
    return len(sized_labels) > len({entry for entry, _ in sized_labels})
