"""The result of analysing a model: everything that depends on neither the mesh nor the layouts."""

from dataclasses import dataclass, field

from dtx.analysis.derivation import SizeFormulas
from dtx.errors import Fault
from dtx.ir import Function, Model, Node, Value
from dtx.rules.factors import Factors
from dtx.rules.inference.maps import Map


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
    size_formulas: dict[Function, SizeFormulas] = field(default_factory=dict)
    # Errors in the spec's `shapes`. They are reported later, with the spec's other errors.
    faults: list[Fault] = field(default_factory=list)
    # The loops whose iterations are independent of one another.
    maps: dict[Node, Map] = field(default_factory=dict)
