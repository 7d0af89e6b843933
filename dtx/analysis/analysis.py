"""Everything about a model that does not depend on the mesh or the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dtx.analysis.derivation import Derivation
from dtx.errors import SpecError
from dtx.ir import Function, Model, Node, PartialShape, Value
from dtx.rules.factors import Factors
from dtx.rules.inference.maps import Map
from dtx.spec import Sizes, Spec, match


@dataclass
class Analysis:
    """A model with its shapes inferred and its shape arithmetic folded. Many plans can be made from one."""

    model: Model
    factors: dict[Node, Factors] = field(default_factory=dict)
    fallbacks: dict[Node, str] = field(
        default_factory=dict
    )  # why each op without factors runs whole
    folded: dict[Function, list[Value]] = field(
        default_factory=dict
    )  # tensors that no device computes, such as those of shape arithmetic
    derivations: dict[Function, Derivation] = field(default_factory=dict)
    faults: list[str] = field(default_factory=list)  # in the spec's `shapes`
    maps: dict[Node, Map] = field(default_factory=dict)  # by their loops


def match_sizes(
    entries: Sequence[Sizes], model: Model, spec: Spec, faults: list[str]
) -> dict[Value, PartialShape]:
    """The shapes of the inputs that these entries name."""
    shapes: dict[Value, PartialShape] = {}
    for value, entry in match(entries, model.input_names, "input", spec, faults).items():
        declared = (None,) * len(entry.sizes) if value.declared is None else value.declared
        pairs = list(zip(entry.sizes, declared, strict=False))
        if len(declared) != len(entry.sizes) or any(
            None not in (new, old) and new != old for new, old in pairs
        ):
            stated = ", ".join("?" if size is None else str(size) for size in declared)
            fault = f"{spec.where(entry.line)}: the sizes given for {value.name} do not fit its shape [{stated}]"
            faults += [] if fault in faults else [fault]
        else:
            shapes[value] = tuple(old if new is None else new for new, old in pairs)
    return shapes


def raise_faults(faults: Sequence[str]) -> None:
    if faults:
        raise SpecError(list(dict.fromkeys(faults)))
