"""dtx validate"""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from dtx.cli import console, options

_MAX_LISTED = 8


def validate(
    out: options.Out,
    model: options.Original = None,
    inputs: options.Inputs = None,
    steps: Annotated[int, Option(metavar="N", min=1, help="Calls of a signature that updates variables.")] = 3,
    tolerance: Annotated[
        float | None, Option(metavar="X", min=0, help="The relative error to allow. Default: by dtype.")
    ] = None,
    as_json: options.Json = False,
    allow_unsafe_ops: options.AllowUnsafeOps = False,
    workers: options.Workers = None,
    cluster: options.Cluster = None,
    trust_network: options.TrustNetwork = False,
    timeout: options.Timeout = 60,
) -> None:
    """Run an expanded model against the original."""
    validate_and_print(
        out,
        as_json,
        model=model,
        inputs=inputs,
        steps=steps,
        tolerance=tolerance,
        allow_unsafe_ops=allow_unsafe_ops,
        workers=workers,
        cluster=cluster,
        trust_network=trust_network,
        timeout=timeout,
    )


def validate_and_print(out: Path, as_json: bool = False, **arguments: Any) -> None:
    """Print the result even if it is a failure, whose ValidationError then goes on."""
    results: list[dict[str, Any]] = []
    try:
        with console.progress() as progress:
            progress("Starting TensorFlow")
            from dtx import api
            from dtx.validation import validating as validation

            validation.validate(out, expand=api.expand, progress=progress, on_result=results.append, **arguments)
    finally:
        for result in results:
            print(json.dumps(result, indent=1)) if as_json else _print_result(result)


def _print_result(result: dict[str, Any]) -> None:
    from rich.table import Column, Table
    from rich.text import Text

    from dtx.text import counted, listed, printable

    names = (Column(title, overflow="fold") for title in ("signature", "result"))
    numbers = (Column(title, justify="right") for title in ("error", "tolerance"))
    table = Table(*names, *numbers, "", box=None, pad_edge=False)
    skipped = {(entry["signature"], entry["name"]) for entry in result["not_compared"]}
    for signature, found in result["signatures"].items():
        rows = [(key, measure, (signature, key) in skipped) for key, measure in found["outputs"].items()]
        variables = {
            name: m for name, m in found["variables"].items() if not m["passed"] or (signature, name) not in skipped
        }
        failed = [(name, measure, False) for name, measure in variables.items() if not measure["passed"]]
        rows += failed[:_MAX_LISTED]
        if rest := [measure for _, measure, _ in failed[_MAX_LISTED:]]:
            rows.append((counted(len(rest), "more variable"), max(rest, key=lambda m: m["error"] or 0), False))
        if passed := [measure for measure in variables.values() if measure["passed"]]:
            label = f"{counted(len(passed), 'variable')} after {counted(found['calls'], 'call')}"
            rows.append((label, max(passed, key=lambda measure: measure["error"]), False))
        for name, measure, partly in rows:
            verdict = Text("partly", "yellow") if partly else Text("ok", "green")
            error = "-" if measure["error"] is None else f"{measure['error']:.1e}" if measure["error"] else "0"
            allowed = f"{measure['tolerance']:.0e}" if measure["tolerance"] else "exact"
            verdict = verdict if measure["passed"] else Text("differs", "red")
            table.add_row(printable(signature), printable(name), error, allowed, verdict)
    stdout = console.stdout()
    if table.rows:
        stdout.print(table)
    for warning in result["warnings"]:
        console.warn(warning)
    by_reason: dict[tuple[str, str], list[str]] = {}
    for entry in result["not_compared"]:
        by_reason.setdefault((entry["signature"], entry["reason"]), []).append(entry["name"])
    for (signature, reason), skipped_names in by_reason.items():
        console.warn(f"not compared in {signature}: {listed(skipped_names, _MAX_LISTED)}: {reason}")
    if result["passed"]:
        stdout.print(Text.assemble(("Validation passed", "bold green"), f" on {result['ran_on']}."))
