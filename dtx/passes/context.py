"""What the passes over one model share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from dtx.analysis.shapes.inference import Annotations
from dtx.ir import Function, Model, Node, PartialShape, Value


@dataclass
class PassContext:
    """The model, what the spec says of it, and what earlier passes leave for later ones."""

    model: Model
    # The handles of TF1 reference variables. Only the importer can tell them from other handles.
    reference_variables: set[Value] = field(default_factory=set)

    # From the spec, which the passes that run at load time do not have.
    input_shapes: Mapping[Value, PartialShape] = field(default_factory=dict)
    pinned: set[Value] = field(default_factory=set)  # tensors that no fusion may remove
    has_placement: bool = False  # the spec has `stages` or `place`

    # The last result of `infer_shapes`, and the functions that have changed since.
    annotations: dict[Function, Annotations] = field(default_factory=dict)
    stale: set[Function] = field(default_factory=set)
    # With DTX_VERIFY_EACH: each node with its op and its operands, as of that inference.
    inferred_nodes: dict[Function, list[tuple[object, ...]]] = field(default_factory=dict)
    # Ops whose work and run-time checks a fused op has taken over.
    fused_away: list[Node] = field(default_factory=list)
    # Every tensor that a function had before `fold_constants`.
    before_folding: dict[Function, list[Value]] = field(default_factory=dict)

    def invalidate_shapes(self, function: Function) -> None:
        """Make the pipeline's next `infer_shapes` run. Until then, new values have no shape."""
        self.stale.add(function)

    @cached_property
    def written(self) -> set[Value]:
        """The variables and tables that some function of the model changes."""
        return self.model.written


# A pass changes one function in place. Its name is that of its dump.
Pass: TypeAlias = Callable[[Function, PassContext], None]
