"""A Program as text, with a line for each step."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from dtx.sharding import CostModel
from dtx.spmd.collectives import Collective, Send
from dtx.spmd.kernels import BlockSize, ByRule, Check, Primitive, RunReplicated
from dtx.spmd.program import Compute, Loop, Program, Sharded, Step
from dtx.text import Line, counted, rough, shape_text, size


class Printer:
    """Tensors in `names`, such as inputs and weights, go by those. The others are numbered as they are made."""

    def __init__(
        self,
        cost_model: CostModel,
        names: Mapping[Sharded, str],
        shows: Callable[[Step], bool] | None = None,
        guessed_sizes: Container[Step] = (),
        guessed_turns: Container[Step] = (),
    ) -> None:
        self._cost_model, self._names, self._shows = cost_model, dict(names), shows
        self._guessed_sizes, self._guessed_turns = guessed_sizes, guessed_turns
        self._named = len(names)

    def lines(self, program: Program, head: str, indent: str = "") -> list[Line]:
        """With `shows`, only those steps, inside their loops and branches; nothing if there is none."""
        first = Line(f"{indent}{head}({self._defined(program.args)})", "" if indent else "bold")
        steps = [line for step in program.steps for line in self._step(step, f"{indent}  ")]
        last = Line(f"{indent}  return {self._used(program.results)}".rstrip())
        return [first, *steps, last] if self._shows is None else steps and [first, *steps]

    def _step(self, step: Step, indent: str) -> list[Line]:
        known = [
            value.constant
            for value in step.outputs
            if not step.inputs and value.constant is not None
        ]
        # An operand's layout stands where it is made. It is repeated where it changes, or that line may be hidden.
        operands = self._used(step.inputs, isinstance(step, Collective) or self._shows is not None)
        if isinstance(step, Compute) and isinstance(step.kernel, Check):
            operands = "; ".join(each.text.partition("): ")[2] for each in step.kernel.requirements)
        call = f"{title(step)}({str(known[0].tolist())[:60] if known and known[0].size <= 8 else operands})"
        results = f"{self._defined(step.outputs)} = " if step.outputs else ""
        inner = [
            line
            for at, region in enumerate(step.regions)
            for line in self.lines(region, step.node.region_name(at), f"{indent}  ")
        ]
        if self._shows and not inner and not self._shows(step):
            return []
        text = f"{indent}{results}{call}  # {'; '.join([*self._notes(step), step.node.name])}"
        return [Line(text, "yellow" if isinstance(step, Collective) and step.axes else ""), *inner]

    def _notes(self, step: Step) -> Iterator[str]:
        mark = rough(step in self._guessed_sizes)
        if isinstance(step, Collective):
            yield f"moves {mark}{size(int(step.sent(self._cost_model).sum()))}"
        elif step.outputs:
            yield f"{mark}{size(int(sum(value.local_bytes(self._cost_model).max() for value in step.outputs)))} a device"
        if isinstance(step, Loop):
            yield rough(step in self._guessed_turns) + counted(
                round(self._cost_model.runs[step.node][1]), "turn"
            )
        if str(step.at):
            yield f"{'to' if isinstance(step, Send) else 'at'} {step.at}"
        if step.map_axes:
            yield f"shared out along {', '.join(step.map_axes)}"
        if isinstance(step, Compute):
            yield from ["runs whole"] * isinstance(step.kernel, RunReplicated) + [
                "runs once"
            ] * step.once
        if step.leaders:
            yield f"on the first device along {', '.join(step.leaders)}"

    def _name(self, value: Sharded) -> str:
        return self._names.setdefault(value, f"%{len(self._names) - self._named}")

    def _layout(self, value: Sharded) -> str:
        text = (
            f" {value.sharding.describe(value.dims, self._cost_model.mesh)}"
            if not value.sharding.is_replicated
            else ""
        )
        return f"{text} ragged" if value.ragged else text

    def _used(self, values: Iterable[Sharded], laid_out: bool = False) -> str:
        return ", ".join(self._name(value) + self._layout(value) * laid_out for value in values)

    def _defined(self, values: Iterable[Sharded]) -> str:
        def typed(value: Sharded) -> str:
            element = f"list of {value.held}" if value.held else value.carried
            return f"{element}{shape_text(value.static_shape)}"

        return ", ".join(
            f"{self._name(value)}: {typed(value)}{self._layout(value)}" for value in values
        )


def title(step: Step) -> str:
    if isinstance(step, Collective):
        return f"{step.kind}[{', '.join(dict.fromkeys(step.axes))}]" if step.axes else step.kind
    kernel = step.kernel if isinstance(step, Compute) else RunReplicated()
    if isinstance(kernel, ByRule):
        return f"{step.node.op}.{kernel.hook.strip('_')}" if kernel.hook else step.node.op
    if isinstance(kernel, (Check, BlockSize)):
        return type(kernel).__name__
    return (
        kernel.value
        if isinstance(kernel, Primitive)
        else step.node.op
        if isinstance(kernel, RunReplicated)
        else "Const"
    )
