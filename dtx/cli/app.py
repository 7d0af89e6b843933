"""The Typer application, with the commands of dtx in the order that --help lists them."""

from typing import Annotated

import typer

from dtx.cli import console, options
from dtx.cli.commands import (
    bench,
    calibrate,
    check,
    example,
    expand,
    explain,
    gather,
    init,
    inspect_model,
    inspect_plan,
    plan,
    run,
    serve,
    validate,
    worker,
)
from dtx.version import __version__

_INSPECT_COMMANDS: tuple[options.Command, ...] = (
    inspect_plan.layouts,
    inspect_plan.collectives,
    inspect_plan.costs,
    inspect_plan.program,
    inspect_model.shapes,
    inspect_model.names,
    inspect_model.ops,
)
_COMMANDS: tuple[options.Command, ...] = (
    example.example,
    expand.expand,
    plan.plan,
    calibrate.calibrate,
    init.init,
    explain.explain,
    check.check,
    check.diff,
    validate.validate,
    run.run,
    serve.serve,
    bench.bench,
    gather.gather,
    worker.worker,
    init.schema,
)

app = typer.Typer(
    name="dtx",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
inspect_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None)


def _print_version(context: typer.Context, requested: bool) -> None:
    # Shell completion also parses the line, and must print nothing but its candidates.
    if requested and not context.resilient_parsing:
        console.show(f"dtx {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version and exit."
        ),
    ] = False,
    debug: options.Debug = False,
) -> None:
    """Shard an exported TensorFlow model over a mesh of devices.

    Exit status: 0 success, 1 a check or a validation failed, 2 bad input or usage, 3 a failure at
    run time.
    """


@inspect_app.callback()
def _inspect(debug: options.Debug = False) -> None:
    """Look at a model or a plan, without running it."""


for command in _INSPECT_COMMANDS:
    inspect_app.command()(options.with_debug_option(command))
app.add_typer(inspect_app, name="inspect")
for command in _COMMANDS:
    app.command()(options.with_debug_option(command))
