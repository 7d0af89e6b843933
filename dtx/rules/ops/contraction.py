"""Matrix products. Splitting a contracted dimension leaves a pending sum."""

from collections.abc import Sequence

from dtx.ir import Dim, Node, Value, dims
from dtx.rules.declaration import CannotShard, Entry, Rule, rule
from dtx.rules.helpers.operands import broadcast, dimension_numbers, named, plain, replaced
from dtx.rules.traits import Trait
from dtx.sharding import Reducer
from dtx.spmd import Label
from dtx.tf import protos


def _contract(
    node: Node, operands: Sequence[Sequence[Entry]], result: Sequence[Entry], batch: Sequence[Entry]
) -> Rule:
    sizes: dict[Label, Dim] = {}
    for value, entries in zip(node.inputs, operands, strict=True):
        sizes |= {
            label: size
            for label, size in zip(entries, value.dims, strict=False)
            if isinstance(label, (str, int))
        }
    summed = {label: Reducer.ADD for label in sizes if label not in plain(result)}
    flops = dims.product(sizes.values()) * len(operands)
    return Rule(operands, [result], reduce=summed, broadcasts=plain(batch), flops=flops)


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def matmul(node: Node) -> Rule:
    a = "km" if node.attrs.get("transpose_a") or node.attrs.get("adj_x") else "mk"
    b = "nk" if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else "kn"
    (left, right), batch = broadcast([value.dims[:-2] for value in node.inputs])
    return _contract(
        node,
        [[*left, *a], [*right, *b]],
        [*batch, *"mn"],
        () if node.op == "BatchMatMul" else batch,
    )


@rule("XlaDot XlaDotV2", Trait.TRUSTS_RANKS)
def dot(node: Node) -> Rule:
    numbers = dimension_numbers(node, protos.DotDimensionNumbers)
    batch = named("batch", len(numbers.lhs_batch_dimensions))
    summed = named("summed", len(numbers.lhs_contracting_dimensions))

    def side(name: str, value: Value) -> list[Entry]:
        paired = (
            *getattr(numbers, f"{name}_batch_dimensions"),
            *getattr(numbers, f"{name}_contracting_dimensions"),
        )
        return replaced(named(name, value.rank), dict(zip(paired, batch + summed, strict=True)))

    operands = [side("lhs", node.inputs[0]), side("rhs", node.inputs[1])]
    free = [entry for entries in operands for entry in entries if entry not in batch + summed]
    return _contract(node, operands, batch + free, ())


@rule("Einsum XlaEinsum")
def einsum(node: Node) -> Rule:
    written, _, output = node.attrs["equation"].replace(" ", "").partition("->")
    terms = [term.partition("...") for term in written.split(",")]
    if len(terms) != len(node.inputs):
        raise CannotShard("its equation does not fit its operands")
    pairs = zip(node.inputs, terms, strict=True)
    middles, batch = broadcast(
        [v.dims[len(head) : v.rank - len(tail)] if dots else () for v, (head, dots, tail) in pairs]
    )
    head, dots, tail = output.partition("...")
    operands = [
        [*before, *middle, *after]
        for (before, _, after), middle in zip(terms, middles, strict=True)
    ]
    declared = _contract(node, operands, [*head, *(batch if dots else ()), *tail], batch)
    if node.op == "XlaEinsum":  # It sums each operand by itself along a letter whose sizes differ.
        sizes = {
            pair
            for each, v in zip(operands, node.inputs, strict=True)
            for pair in zip(each, v.dims, strict=True)
        }
        if len(sizes) > len({entry for entry, _ in sizes}):
            raise CannotShard("its operands' sizes may differ")
    return declared
