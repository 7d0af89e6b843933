"""A whole model: its signatures, and the weights and tables that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dtx.ir.dims import Dim, Symbol
from dtx.ir.dtypes import DType
from dtx.ir.graph import Graph, Node, PartialShape, Value
from dtx.ir.requirements import Requirement
from dtx.ir.traversal import is_temporary, written_resources


@dataclass(eq=False)
class Weight:
    """A variable, or a constant large enough to be sharded like one."""

    names: tuple[str, ...]  # all that a spec may call it; the first is shown
    handle: Value
    source_node: str
    checkpoint_key: str | None = None
    checkpoint_offset: tuple[int, ...] = ()  # where a part of a partitioned variable starts
    array: NDArray[Any] | None = None  # a constant's value

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def dtype(self) -> DType:
        assert self.handle.held is not None
        return self.handle.held


@dataclass(eq=False)
class Function:
    """A signature. Its graph's arguments and results are its inputs and outputs, in the order of their keys."""

    name: str
    graph: Graph
    input_keys: list[str]
    output_keys: list[str]
    definition: bytes = b""  # the export's SignatureDef, for what the expanded one keeps of it
    output_shapes: list[PartialShape] = field(default_factory=list)  # as the export states them
    aliases: dict[str, str] = field(default_factory=dict)  # further keys of an input, and its first
    composite_inputs: set[Value] = field(
        default_factory=set
    )  # the inputs that make up a sparse or ragged one
    requirements: list[Requirement] = field(
        default_factory=list
    )  # of the inputs' sizes, which the host checks
    usual_sizes: dict[Symbol, Dim] = field(
        default_factory=dict
    )  # of inputs that may have others, as 1 to broadcast
    # Only if the outputs differ in their side effects: for each node's name, those for which TensorFlow runs it.
    needed_by: Mapping[str, frozenset[str]] = field(default_factory=dict)

    @property
    def inputs(self) -> dict[str, Value]:
        return dict(zip(self.input_keys, self.graph.args, strict=True))

    def keys_of(self, key: str) -> list[str]:
        return [key, *(alias for alias, first in self.aliases.items() if first == key)]


@dataclass(eq=False)
class Model:
    path: Path
    functions: list[Function]
    weights: list[Weight]
    initializer: Function | None = None  # fills the tables; its input keys are files under assets/
    resources: list[Node] = field(
        default_factory=list
    )  # ops that make tables and other shared state
    library: list[bytes] = field(
        default_factory=list
    )  # serialized functions that ops name in their attributes
    producer: int = 0  # the GraphDef version, on which some kernels' behaviour depends
    tags: list[str] | None = None
    fetch: Sequence[str] = ()  # the outputs that were asked of a bare GraphDef
    left_out: dict[str, str] = field(default_factory=dict)  # signatures that can never run, and why

    @property
    def all_functions(self) -> list[Function]:
        return [*self.functions, *filter(None, [self.initializer])]

    @property
    def input_names(self) -> dict[Value, list[str]]:
        """All that a spec may call each input."""
        return {
            value: each.keys_of(key)
            for each in self.functions
            for key, value in each.inputs.items()
        }

    @property
    def nodes(self) -> list[Node]:
        """Of the signatures, those in loops and branches too."""
        return [node for function in self.functions for node in function.graph.walk()]

    @property
    def shared(self) -> list[Value]:
        """The values that every function may use."""
        handles = [value for node in self.resources for value in node.outputs]
        return [*(weight.handle for weight in self.weights), *handles]

    @property
    def written(self) -> set[Value]:
        """The variables and tables that some function changes."""
        return {
            handle
            for function in self.all_functions
            for handle in written_resources(function.graph)
        }

    @property
    def changed_by_calls(self) -> set[Value]:
        written = (
            handle for function in self.functions for handle in written_resources(function.graph)
        )
        return {handle for handle in written if not is_temporary(handle)}
