"""`dtx inspect program`: the Program of each signature as text."""

from collections.abc import Callable

from dtx.errors import InputError, nearest
from dtx.planning.guesses import Guesses
from dtx.planning.plan import FunctionPlan, Plan
from dtx.report.building import build_report
from dtx.report.wording import cost_notes
from dtx.spec.globs import matches
from dtx.spmd import Step
from dtx.spmd.printer import Printer, title
from dtx.text import Line, counted


def program_lines(plan: Plan, pattern: str | None = None) -> list[Line]:
    """With a pattern, only the steps whose node, op or kind of collective it matches."""
    seen_names: set[str] = set()  # to suggest, if the pattern matches none

    def is_shown(step: Step) -> bool:
        kind = title(step).partition("[")[0]
        names = [step.node.name, step.node.op, kind]
        seen_names.update(names)
        return matches(names, pattern or "")

    lines = []
    for signature in plan.signatures:
        printer = _printer(plan, signature, None if pattern is None else is_shown)
        if steps := printer.lines(signature.partitioned.program, signature.function.name):
            lines += [*steps, Line()]
    if not lines:
        suggestion = nearest(pattern or "", seen_names)
        raise InputError(f"no step's node, op or kind matches {pattern!r}.{suggestion}")

    devices = counted(plan.mesh.devices, "device")
    head = f"Mesh {plan.mesh}: {devices}. A tensor without a layout is replicated."
    notes = cost_notes(build_report(plan).signatures.values())
    return [Line(head, "bold"), Line(), *lines, *notes]


def _printer(
    plan: Plan, signature: FunctionPlan, is_shown: Callable[[Step], bool] | None
) -> Printer:
    """A printer that names inputs and weights, and marks the figures that are guessed."""
    program = signature.partitioned.program
    held = signature.partitioned.held
    names = {held[weight.handle]: weight.name for weight in plan.model.variables}
    names |= dict(zip(program.args, signature.function.input_keys, strict=True))

    guesses = Guesses(signature, plan.tables)
    guessed_sizes = {step for step, behind in guesses.behind_sizes.items() if behind}
    loops = (step for step in program.walk() if step.node.is_loop and step.regions)
    guessed_iterations = {loop for loop in loops if guesses.of_regions(loop)}
    return Printer(signature.cost_model, names, is_shown, guessed_sizes, guessed_iterations)
