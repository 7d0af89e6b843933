"""The commands of dtx, in the order that --help lists them."""

from typing import Annotated

import typer

from dtx.cli import console
from dtx.cli.commands import (
    bench,
    check,
    example,
    expand,
    explain,
    gather,
    init,
    plan,
    run,
    validate,
    worker,
)
from dtx.cli.commands.inspect_model import names, ops, shapes
from dtx.cli.commands.inspect_plan import collectives, costs, layouts, program
from dtx.version import __version__

app = typer.Typer(
    name="dtx",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(asked: bool) -> None:
    if asked:
        console.show(f"dtx {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
    # Declared for --help and completion only: `main` takes it from anywhere on the line.
    debug: Annotated[bool, typer.Option("--debug", help="Show the traceback of an error.")] = False,
) -> None:
    """Shard an exported TensorFlow model over a mesh of devices.

    Exit status: 0 success, 1 a check or a validation failed, 2 bad input or usage, 3 a failure at run time.
    """


inspect = typer.Typer(
    no_args_is_help=True,
    rich_markup_mode=None,
    help="Look at a model or a plan, without running it.",
)
for view in (layouts, collectives, costs, program, shapes, names, ops):
    inspect.command()(view)
app.add_typer(inspect, name="inspect")
app.command()(example.example)
app.command()(expand.expand)
app.command()(plan.plan)
app.command()(init.init)
app.command()(explain.explain)
app.command()(check.check)
app.command()(check.diff)
app.command()(validate.validate)
app.command()(run.run)
app.command()(bench.bench)
app.command()(gather.gather)
app.command()(worker.worker)
app.command()(init.schema)
