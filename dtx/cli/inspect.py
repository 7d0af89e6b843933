"""dtx inspect"""

import typer

from dtx.cli import inspect_model, inspect_plan

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Look at a model or a plan, without running it.")
app.command()(inspect_plan.layouts)
app.command()(inspect_plan.collectives)
app.command()(inspect_plan.costs)
app.command()(inspect_model.shapes)
app.command()(inspect_model.names)
app.command()(inspect_model.ops)
