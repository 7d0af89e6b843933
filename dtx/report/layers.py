"""Divides a signature into layers: which tensors and weights each has, and which feeds which."""

from collections import OrderedDict, defaultdict
from collections.abc import Container

from dtx.report.document import Signature
from dtx.report.names import layer_of
from dtx.rules import Trait, has

_OrderedSet = OrderedDict[str, None]


class Layers:
    """The graph of a signature's layers.

    A tensor belongs to the layer of its name scope, and each input is a layer by itself. A weight
    belongs to all layers that use it, since its name need not say which those are.
    """

    def __init__(self, signature: Signature, weights: Container[str]) -> None:
        self._signature = signature
        self._weights = weights
        self._weight_copies = self._find_weight_copies()
        transfer_layers = [transfer.layer for transfer in signature.collectives]
        self._own_layers = self._find_own_layers(set(transfer_layers))

        # Layers are listed in the order in which their last tensors are computed.
        last_to_first = dict.fromkeys(reversed(self._own_layers.values()))
        self.names = list(dict.fromkeys([*reversed(last_to_first), *transfer_layers]))
        self.edges = self._find_edges()
        self.of_tensor: dict[str, list[str]] = defaultdict(list)
        self.of_weight: dict[str, list[str]] = defaultdict(list)
        self._assign_layers()

    def _is_weight(self, operand: str, op: str) -> bool:
        """Whether an op's operand is a weight. A tensor may have the same name as a weight."""
        if operand not in self._weights:
            return False
        return operand not in self._signature.tensors or has(op, Trait.READS_VARIABLE)

    def _find_weight_copies(self) -> set[str]:
        """The tensors that only read, copy or rearrange a weight."""
        copies: set[str] = set()
        for name, tensor in self._signature.tensors.items():
            if tensor.operands and has(tensor.op, Trait.KEEPS_ELEMENTS):
                source = tensor.operands[0]
                if source in copies or self._is_weight(source, tensor.op):
                    copies.add(name)
        return copies

    def _find_own_layers(self, transfer_layers: set[str]) -> dict[str, str]:
        """The layer of each input, and of each tensor whose own scope counts as a layer.

        JAX exports read and copy all weights in separate scopes. Those are no layers, unless a
        transfer happens in them.
        """
        layers = {key: key for key in self._signature.inputs}
        for name in self._signature.tensors:
            layer = layer_of(name)
            if name not in self._weight_copies or layer in transfer_layers:
                layers[name] = layer
        return layers

    def _find_edges(self) -> set[tuple[str, str]]:
        """The pairs of layers in which the first computes an operand of the second."""
        layers = self._own_layers
        edges = set()
        for name, tensor in self._signature.tensors.items():
            if name not in layers:
                continue
            for operand in tensor.operands:
                if operand in layers and layers[operand] != layers[name]:
                    edges.add((layers[operand], layers[name]))
        return edges

    def _assign_layers(self) -> None:
        """Fills `of_tensor` and `of_weight`. Weights and their copies take their users' layers."""
        of_weight: dict[str, _OrderedSet] = defaultdict(OrderedDict)
        of_copy: dict[str, _OrderedSet] = defaultdict(OrderedDict)
        # Going backward, all users of a copy are seen before the copy passes their layers on.
        for name, tensor in reversed(self._signature.tensors.items()):
            layers = [self._own_layers[name]] if name in self._own_layers else list(of_copy[name])
            for operand in tensor.operands:
                if self._is_weight(operand, tensor.op):
                    _prepend(layers, of_weight[operand])
                elif operand in self._weight_copies and operand not in self._own_layers:
                    _prepend(layers, of_copy[operand])
        self.of_tensor.update({name: [layer] for name, layer in self._own_layers.items()})
        self.of_tensor.update({name: list(layers) for name, layers in of_copy.items()})
        self.of_weight.update({name: list(layers) for name, layers in of_weight.items()})


def _prepend(layers: list[str], ordered_set: _OrderedSet) -> None:
    for layer in reversed(layers):
        ordered_set[layer] = None
        ordered_set.move_to_end(layer, last=False)
