"""Dumps and verifies a Program after a pass, as `ir/instrumentation.py` does for a graph."""

from dtx.ir.instrumentation import after_pass
from dtx.sharding import CostModel
from dtx.spmd.printer import Printer
from dtx.spmd.program import Program
from dtx.spmd.verifier import verify_program


def after_program_pass(name: str, signature: str, program: Program, cost_model: CostModel) -> None:
    def lines() -> list[str]:
        names = {arg: arg.name for arg in program.args}
        return [line.text for line in Printer(cost_model, names).lines(program, signature)]

    after_pass(name, signature, lines, lambda: verify_program(program))
