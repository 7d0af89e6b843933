"""The programs of a plan, as `dtx inspect program` lists them."""

from dtx.errors import InputError, nearest
from dtx.planning.guesses import Guesses
from dtx.planning.plan import Plan
from dtx.report.building import build_report
from dtx.report.names import matches
from dtx.report.wording import basis
from dtx.spmd import Step
from dtx.spmd.printer import Printer, title
from dtx.text import Line, counted


def program_lines(plan: Plan, pattern: str | None = None) -> list[Line]:
    known: set[str] = set()

    def shows(step: Step) -> bool:
        known.update(names := [step.node.name, step.node.op, title(step).partition("[")[0]])
        return matches(names, pattern or "")

    lines = []
    for each in plan.signatures:
        program, held = each.partitioned.program, each.partitioned.held
        names = {held[weight.handle]: weight.name for weight in plan.model.weights}
        names |= dict(zip(program.args, each.function.input_keys, strict=True))
        guesses = Guesses(each)
        sizes = {step for step, doubt in guesses.sizes.items() if doubt}
        turns = {
            step
            for step in program.walk()
            if step.node.is_loop and step.regions and guesses.of_regions(step)
        }
        printer = Printer(each.cost_model, names, None if pattern is None else shows, sizes, turns)
        if steps := printer.lines(program, each.function.name):
            lines += [*steps, Line()]
    if not lines:
        raise InputError(
            f"no step's node, op or kind matches {pattern!r}.{nearest(pattern or '', known)}"
        )
    head = f"Mesh {plan.mesh}: {counted(plan.mesh.devices, 'device')}. A tensor without a layout is whole."
    return [Line(head, "bold"), Line(), *lines, *basis(build_report(plan).signatures.values())]
