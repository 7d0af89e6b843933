"""The result of analysing a model: everything that depends on neither the mesh nor the layouts."""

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
    """A model with its shapes inferred and its shape arithmetic folded.

    Many plans can be made from one analysis.
    """

    model: Model
    # The sharding rule of each op, bound to the op's shapes.
    factors: dict[Node, Factors] = field(default_factory=dict)
    # For each op that has no factors, the reason why it runs replicated.
    fallbacks: dict[Node, str] = field(default_factory=dict)
    # Tensors that no device computes, such as those of shape arithmetic.
    folded: dict[Function, list[Value]] = field(default_factory=dict)
    # Formulas for the run-time sizes and trip counts of each function.
    derivations: dict[Function, Derivation] = field(default_factory=dict)
    # Errors in the spec's `shapes`. They are reported later, with the spec's other errors.
    faults: list[str] = field(default_factory=list)
    # The loops whose iterations are independent of one another.
    maps: dict[Node, Map] = field(default_factory=dict)


def match_sizes(
    entries: Sequence[Sizes], model: Model, spec: Spec, faults: list[str]
) -> dict[Value, PartialShape]:
    """The shapes that entries of the spec's `shapes` or `samples` give to the model's inputs.

    A size that an entry leaves open is taken from the shape that the model declares. An entry that
    contradicts that shape adds a message to `faults`.
    """
    shapes: dict[Value, PartialShape] = {}
    for value, entry in match(entries, model.input_names, "input", spec, faults).items():
        declared = (None,) * len(entry.sizes) if value.declared is None else value.declared
        pairs = list(zip(entry.sizes, declared, strict=False))
        sizes_conflict = any(None not in (new, old) and new != old for new, old in pairs)
        if len(declared) == len(entry.sizes) and not sizes_conflict:
            shapes[value] = tuple(old if new is None else new for new, old in pairs)
            continue
        declared_text = ", ".join("?" if size is None else str(size) for size in declared)
        fault = (
            f"{spec.where(entry.line)}: the sizes given for {value.name} "
            f"do not fit its shape [{declared_text}]"
        )
        if fault not in faults:
            faults.append(fault)
    return shapes


def raise_faults(faults: Sequence[str]) -> None:
    """Raise one SpecError that lists each distinct message, if there are any."""
    if faults:
        raise SpecError(list(dict.fromkeys(faults)))
