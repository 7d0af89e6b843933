"""The usual tensor-parallel split of each weight, read off the graph.

A product that splits its columns, followed by one that splits its rows, needs one all-reduce for the pair.
"""

from typing import NamedTuple

from dtx.analysis.analysis import Analysis
from dtx.ir import Node, Value, Weight, dims
from dtx.rules import Trait, has

_LARGE_ELEMENTS = 10**6  # a table or an unpaired kernel costs a collective of its own, so it must be worth one


class Role(NamedTuple):
    kind: str  # "columns", "rows" or "table"
    dim: int
    groups: int = 1


def find_roles(analysis: Analysis) -> dict[Weight, Role]:
    finder = _Finder(analysis)
    for function in analysis.model.functions:
        for node in function.graph.walk():
            finder.visit(node)
    return finder.roles | {weight: role for weight, role in finder.open.items() if _is_large(weight)}


def _is_large(weight: Weight) -> bool:
    count = dims.product(weight.handle.dims)
    return isinstance(count, int) and count >= _LARGE_ELEMENTS


class _Finder:
    def __init__(self, analysis: Analysis) -> None:
        self._factors = analysis.factors
        self.roles: dict[Weight, Role] = {}
        self.open: dict[Weight, Role] = {}  # column splits that no row split has closed yet
        self._seen: set[Weight] = set()
        self._after: dict[Value, set[Weight]] = {}  # the open splits that a tensor is computed from
        # Each copy of a weight, and the dimension of the weight that each of its own is.
        self._copies = {w.handle: (w, list(range(w.handle.rank))) for w in analysis.model.weights if w.handle.rank > 1}

    def visit(self, node: Node) -> None:
        behind = {weight for value in node.inputs for weight in self._after.get(value, ()) if weight in self.open}
        held = [at for at, value in enumerate(node.inputs) if value in self._copies]
        if node in self._factors and len(held) == 1:
            if has(node, Trait.KEEPS_ELEMENTS):
                self._copy(node)
            elif has(node, Trait.LOOKS_UP) and held == [0]:
                self._lookup(*self._copies[node.inputs[0]])
            elif has(node, Trait.MULTIPLIES):
                behind = self._product(node, held[0], behind)
        if has(node, Trait.NORMALIZES):  # It needs all the features.
            for weight in behind:
                del self.open[weight]
        elif has(node, Trait.DIVIDES) and node in self._factors and len(behind) == 1:
            self._fuse(node, *behind)
        self._after |= dict.fromkeys(node.outputs if behind else (), behind)

    def _copy(self, node: Node) -> None:
        weight, places = self._copies[node.inputs[0]]
        factors = self._factors[node]
        before, after = ([use.labels for use in uses or ()] for uses in (factors.operands[0], factors.results[0]))
        if len(before) == len(places) and set(before) == set(after):
            self._copies[node.outputs[0]] = weight, [places[before.index(labels)] for labels in after]

    def _lookup(self, weight: Weight, places: list[int]) -> None:
        if weight not in self._seen and _is_large(weight):
            self.roles[weight] = Role("table", places[0])
        self._seen.add(weight)

    def _product(self, node: Node, at: int, behind: set[Weight]) -> set[Weight]:
        (weight, places), factors = self._copies[node.inputs[at]], self._factors[node]
        uses = factors.operands[at] or []
        summed = [places[use.dim] for use in uses if use.labels[0] in factors.rule.reduce]
        free = [dim for dim in places if dim not in summed]
        if weight in self._seen or not summed or not free:
            return set()
        self._seen.add(weight)
        if not behind:
            self.open[weight] = Role("columns", free[0])
            return {weight}
        self.roles |= {each: self.open.pop(each) for each in behind} | {weight: Role("rows", summed[0])}
        return set()

    def _fuse(self, node: Node, weight: Weight) -> None:
        """A kernel whose result is cut into equal parts, such as Q, K and V, has each part split alike."""
        role = self.open[weight]
        for use in (use for uses in self._factors[node].operands for use in uses or () if len(use.labels) > 1):
            if dims.product(use.sizes) == weight.handle.dims[role.dim]:
                self.open[weight] = role._replace(groups=len(node.outputs))
