"""A trial: a sequence of calls of one signature, with the results that the original gave."""

from collections.abc import Container
from dataclasses import dataclass, field, replace
from typing import Any, Self

from msgspec.structs import replace as struct_replace
from numpy.typing import NDArray

from dtx.output.folder import NamedSignature, OutputFolder
from dtx.report.document import TypedEntry, Variable
from dtx.runtime.arrays import Arrays
from dtx.validation.comparison import Expectation, is_inexact, tolerance_for
from dtx.validation.random_ops import SeededResults
from dtx.validation.spill import Results


@dataclass
class Trial:
    """Calls of one signature in order, starting from the checkpoint.

    Each signature has one *main* trial, and may have *resized* ones of a single call each.
    """

    signature: NamedSignature
    tolerance: float
    variables: list[Variable]  # those that the signature updates
    inputs: list[Arrays] = field(default_factory=list)  # of each call
    outputs: list[Results] = field(default_factory=list)  # of each call of the original
    # The original's variables before and after all the calls, by the names of their nodes.
    state_before: Results = field(default_factory=dict)
    state_after: Results = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The keys of the inputs that are components of a sparse or ragged tensor.
    component_keys: Container[str] = ()
    # Whether its second call only has other made-up values than the first.
    has_second_draw: bool = False
    # Whether it repeats a call of the main trial at other sizes.
    is_resized: bool = False
    # Whether both models run their own random ops, and not the stateless replacements.
    keeps_random_ops: bool = False
    # Its name among the optional calls, if it may need more memory than the user's own.
    optional_name: str | None = None

    def expect(
        self, tensor: TypedEntry, value: NDArray[Any], before: NDArray[Any] | None = None
    ) -> Expectation:
        """Expect a value within the trial's tolerance, or exactly if its dtype does not round."""
        tolerance = self.tolerance if is_inexact(tensor.dtype) else 0.0
        return Expectation(value, tolerance, before)

    def expect_update(self, variable: Variable) -> Expectation | None:
        """Expect a variable's value after the calls. None if there is none to compare with."""
        node = variable.source_node
        if not variable.is_comparable or node not in self.state_after:
            return None
        return self.expect(variable, self.state_after[node], self.state_before[node])

    def describe_sizes(self) -> str:
        """The shapes of the first call's inputs, in the notation of --shape."""
        shapes = {key: array.shape for key, array in self.inputs[0].items() if array.ndim}
        return " ".join(f"{key}={','.join(map(str, shape))}" for key, shape in shapes.items())

    def with_own_random_ops(self, seeded: SeededResults) -> Self:
        """This trial for models whose random ops are not replaced.

        A random result can then be compared with the original's only if it is among `seeded`.
        Others are compared only between replicas.
        """
        name = self.signature.name
        outputs = {
            key: struct_replace(output, repeatable=(name, key) in seeded.outputs)
            for key, output in self.signature.outputs.items()
        }
        variables = [
            struct_replace(variable, repeatable=variable.source_node in seeded.variables)
            for variable in self.variables
        ]
        signature = struct_replace(self.signature, outputs=outputs)
        return replace(self, signature=signature, variables=variables, keeps_random_ops=True)

    @property
    def compares_random(self) -> bool:
        """Whether some result that depends on random ops is compared with the original's."""
        results = (*self.signature.outputs.values(), *self.variables)
        return any(result.random and result.is_comparable for result in results)

    @property
    def compares_seeded(self) -> bool:
        """Whether the models' own random ops must give the same numbers."""
        return self.keeps_random_ops and self.compares_random

    @property
    def comparable_calls(self) -> int:
        """How many calls can be compared with the original's.

        Only the first can, if it leaves different random numbers in the two models' variables.
        """
        if all(variable.is_comparable for variable in self.variables):
            return len(self.inputs)
        return 1


def new_trial(signature: NamedSignature, folder: OutputFolder, tolerance: float | None) -> Trial:
    """A trial with no calls yet. By default, the tolerance follows from the signature's dtypes."""
    variables = [folder.variables[name] for name in signature.updates]
    if tolerance is None:
        tensors = [*signature.tensors.values(), *signature.outputs.values(), *variables]
        tolerance = tolerance_for(tensor.dtype for tensor in tensors)
    return Trial(signature, tolerance, variables)
