"""A signature by layers: what belongs to each, and which feeds which."""

from collections import defaultdict
from collections.abc import Container

from dtx.report.document import Signature
from dtx.report.names import layer_of
from dtx.rules import Trait, has


class Layers:
    """Each input is a layer. A weight belongs to the layers that use it, since its name need not tell."""

    def __init__(self, plan: Signature, weights: Container[str]) -> None:
        self._plan, self._weights = plan, weights
        moving = [transfer.layer for transfer in plan.collectives]
        self._copies = self._copies_of_weights()
        staying = set(moving)
        home = {key: key for key in plan.inputs}
        home |= {
            name: layer_of(name)
            for name in plan.tensors
            if name not in self._copies or layer_of(name) in staying
        }
        ending = list(dict.fromkeys(reversed(home.values())))[::-1]
        self.names = list(dict.fromkeys([*ending, *moving]))  # in the order in which they end
        self.edges = {
            (home[operand], home[name])
            for name, entry in plan.tensors.items()
            for operand in entry.operands
            if name in home and operand in home and home[operand] != home[name]
        }
        self.of_weight, self.of_tensor = (
            defaultdict[str, list[str]](list),
            defaultdict[str, list[str]](list),
        )
        self.of_tensor |= {name: [layer] for name, layer in home.items()}
        for name, entry in reversed(plan.tensors.items()):  # users before their operands
            for operand in entry.operands:
                if self._is_weight(operand, entry.op):
                    self.of_weight[operand] = _joined(self.of_tensor[name], self.of_weight[operand])
                elif operand in self._copies and operand not in home:
                    self.of_tensor[operand] = _joined(self.of_tensor[name], self.of_tensor[operand])

    def _is_weight(self, operand: str, op: str) -> bool:
        """A tensor may have the name of a weight."""
        return operand in self._weights and (
            operand not in self._plan.tensors or has(op, Trait.READS_VARIABLE)
        )

    def _copies_of_weights(self) -> set[str]:
        """JAX exports read and copy all weights in scopes of their own, which are no layers."""
        copies: set[str] = set()
        for name, entry in self._plan.tensors.items():
            sources = entry.operands[:1] if has(entry.op, Trait.KEEPS_ELEMENTS) else []
            if any(source in copies or self._is_weight(source, entry.op) for source in sources):
                copies.add(name)
        return copies


def _joined(first: list[str], second: list[str]) -> list[str]:
    return list(dict.fromkeys([*first, *second]))
