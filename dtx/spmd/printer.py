"""Prints a Program as text, with a line for each step, as `dtx inspect program` shows it."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping

from dtx.sharding import CostModel
from dtx.spmd.collectives import Collective, Send
from dtx.spmd.kernels import BlockSize, ByRule, Check, Constant, Primitive, RunReplicated, Slice
from dtx.spmd.program import Compute, Loop, Program, Sharded, Step
from dtx.spmd.tile_loop import TileLoop
from dtx.text import Line, counted, guess_mark, shape_text, size_text

# A constant is shown by its elements if it has at most this many, in at most this many characters.
_MAX_SHOWN_ELEMENTS = 8
_MAX_CONSTANT_LENGTH = 60


class Printer:
    """Prints the tensors in `names`, such as inputs and weights, by name, and numbers the others.

    `shows` selects the steps to print. The guessed sizes and iteration counts are marked with `~`.
    """

    def __init__(
        self,
        cost_model: CostModel,
        names: Mapping[Sharded, str],
        shows: Callable[[Step], bool] | None = None,
        guessed_sizes: Container[Step] = (),
        guessed_iterations: Container[Step] = (),
    ) -> None:
        self._cost_model = cost_model
        self._names = dict(names)
        self._given_names = len(names)
        self._shows = shows
        self._guessed_sizes = guessed_sizes
        self._guessed_iterations = guessed_iterations

    def lines(self, program: Program, head: str, indent: str = "") -> list[Line]:
        """The lines of a program that is titled `head`.

        With `shows`, they are only the selected steps inside their loops and branches, and there
        are no lines if no step is selected.
        """
        style = "" if indent else "bold"
        header = Line(f"{indent}{head}({self._definitions(program.args)})", style)
        body = [line for step in program.steps for line in self._step_lines(step, f"{indent}  ")]
        footer = Line(f"{indent}  return {self._uses(program.results)}".rstrip())
        if self._shows is None:
            return [header, *body, footer]
        return [header, *body] if body else []

    def _step_lines(self, step: Step, indent: str) -> list[Line]:
        # Hidden steps are formatted too, so that tensors are numbered as in a full listing.
        call = f"{title(step)}({self._arguments(step)})"
        results = f"{self._definitions(step.outputs)} = " if step.outputs else ""
        region_lines = []
        for index, region in enumerate(step.regions):
            head = "body" if isinstance(step, TileLoop) else step.node.region_name(index)
            region_lines += self.lines(region, head, f"{indent}  ")
        if self._shows and not region_lines and not self._shows(step):
            return []
        comment = "; ".join([*self._notes(step), step.node.name])
        style = "yellow" if isinstance(step, Collective) and step.axes else ""
        return [Line(f"{indent}{results}{call}  # {comment}", style), *region_lines]

    def _arguments(self, step: Step) -> str:
        """The text in a step's parentheses: a small constant, what it checks, or its operands."""
        # An operand's layout is shown where the operand is defined. It is repeated where it
        # changes, and where that line may be hidden.
        with_layouts = isinstance(step, Collective) or self._shows is not None
        operands = self._uses(step.inputs, with_layouts)
        constants = [value.constant for value in step.outputs if value.constant is not None]
        if not step.inputs and constants and constants[0].size <= _MAX_SHOWN_ELEMENTS:
            return str(constants[0].tolist())[:_MAX_CONSTANT_LENGTH]
        if isinstance(step, Compute) and isinstance(step.kernel, Check):
            # A requirement's text begins with "name (Op): ", which the line's comment repeats.
            texts = (requirement.text for requirement in step.kernel.requirements)
            return "; ".join(text.partition("): ")[2] for text in texts)
        return operands

    def _notes(self, step: Step) -> Iterator[str]:
        cost_model = self._cost_model
        mark = guess_mark(step in self._guessed_sizes)
        if isinstance(step, Collective):
            yield f"moves {mark}{size_text(int(step.sent(cost_model).sum()))}"
        elif step.outputs:
            largest = sum(int(value.local_bytes(cost_model).max()) for value in step.outputs)
            yield f"{mark}{size_text(largest)} a device"
        if isinstance(step, Loop):
            _, body_runs = cost_model.region_runs[step.node]
            yield guess_mark(step in self._guessed_iterations) + counted(
                round(body_runs), "iteration"
            )
        if isinstance(step, TileLoop):
            yield counted(step.tile_count(cost_model), "tile")
        if str(step.place):
            yield f"to {step.place}" if isinstance(step, Send) else f"at {step.place}"
        if step.map_axes:
            yield f"iterations split along {', '.join(step.map_axes)}"
        if isinstance(step, Compute) and isinstance(step.kernel, RunReplicated):
            yield "runs replicated"
        if isinstance(step, Compute) and step.runs_once:
            yield "runs once"
        if isinstance(step, Compute) and step.holder_of is not None:
            holders = sorted(set(step.holder_of.values()))
            yield f"where the table is held: device {', '.join(map(str, holders))}"
        if step.leader_axes:
            yield f"on the first device along {', '.join(step.leader_axes)}"

    def _name(self, value: Sharded) -> str:
        return self._names.setdefault(value, f"%{len(self._names) - self._given_names}")

    def _layout_suffix(self, value: Sharded) -> str:
        suffix = ""
        if not value.sharding.is_replicated:
            suffix += f" {value.sharding.describe(value.dims, self._cost_model.mesh)}"
        if value.explicit_indices:
            suffix += " ragged"
        return suffix

    def _uses(self, values: Iterable[Sharded], with_layouts: bool = False) -> str:
        if with_layouts:
            return ", ".join(self._name(value) + self._layout_suffix(value) for value in values)
        return ", ".join(map(self._name, values))

    def _definitions(self, values: Iterable[Sharded]) -> str:
        return ", ".join(
            f"{self._name(value)}: {_type_text(value)}{self._layout_suffix(value)}"
            for value in values
        )


def _type_text(value: Sharded) -> str:
    element = f"list of {value.content_dtype}" if value.content_dtype else value.block_dtype
    return f"{element}{shape_text(value.static_shape)}"


def title(step: Step) -> str:
    """What a step is called in listings, such as `MatMul` or `AllReduce[model]`."""
    if isinstance(step, Collective):
        return f"{step.kind}[{', '.join(dict.fromkeys(step.axes))}]" if step.axes else step.kind
    if isinstance(step, Compute):
        match step.kernel:
            case ByRule(hook=hook) if hook:
                return f"{step.node.op}.{hook.strip('_')}"
            case Check() | BlockSize() | Slice():
                return type(step.kernel).__name__
            case Primitive():
                return step.kernel.value
            case Constant():
                return "Const"
    return step.node.op
