"""Generates docs/reference/commands.md from the definition of the command line.

Run `python -m scripts.describe_cli` after changing a command.
"""

from __future__ import annotations

import enum
import inspect
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer.main

from dtx.cli.app import app

ROOT = Path(__file__).parent.parent
MANUAL_PATH = ROOT / "docs" / "reference" / "commands.md"

_INTRODUCTION = """\
<!-- Written by `python -m scripts.describe_cli`. Do not edit. -->

# Commands

`dtx` and `python -m dtx` are the same. Results go to stdout; progress, warnings and errors go to
stderr. Output to a pipe is plain text, and `NO_COLOR` turns colour off on a terminal. Progress is a
bar with the time left on a terminal, and one line for each phase in a pipe.

On a terminal, or if `COLUMNS` is set, text and tables are broken to fit that width. Otherwise no
line is broken, so that logs can be searched. Nor are the YAML, JSON and other documents that a
command prints.

{index}

Every command takes `-h` or `--help`, and `--debug`, which shows the traceback of an error.
`dtx --version` prints the version. `dtx --install-completion` sets up
[shell completion](../getting-started/install.md#shell-completion), and `dtx --show-completion`
prints the script for it.

## Exit status

| Status | Meaning |
| --- | --- |
| 0 | Success |
| 1 | A check or a validation failed |
| 2 | Bad input or usage |
| 3 | A failure at run time: a disk, a worker, or a bug in dtx |
| 130 | Stopped by Ctrl-C |
| 141 | The reader closed the pipe |"""


@dataclass(frozen=True)
class Parameter:
    """An argument or an option of a command."""

    flags: tuple[str, ...]  # empty for an argument
    value: str  # the placeholder, or the choices; empty for a switch
    help: str
    repeats: bool
    required: bool
    default: str


@dataclass(frozen=True)
class Command:
    """A command, or a group of the commands in `children`."""

    words: tuple[str, ...]  # what follows `dtx`
    help: str
    arguments: list[Parameter]
    options: list[Parameter]
    children: list[Command]

    @property
    def name(self) -> str:
        return " ".join(("dtx", *self.words))

    @property
    def summary(self) -> str:
        """The first paragraph of the help, on one line."""
        return " ".join(self.help.partition("\n\n")[0].split())

    def walk(self) -> Iterator[Command]:
        yield self
        for child in self.children:
            yield from child.walk()


def describe(command: Any, words: tuple[str, ...] = ()) -> Command:
    """Describe a command that Typer has built, with all its subcommands."""
    declared = inspect.signature(command.callback, eval_str=True).parameters
    parameters = []
    for parameter in command.params:
        # The introduction covers Typer's own options for completion, and the repeated --debug.
        is_typers_own = parameter.name not in declared
        is_repeated_debug = bool(words) and parameter.name == "debug"
        if not (parameter.hidden or is_typers_own or is_repeated_debug):
            parameters.append(_describe_parameter(parameter, declared[parameter.name].annotation))
    subcommands = getattr(command, "commands", {})
    return Command(
        words,
        help=inspect.cleandoc(command.help or ""),
        arguments=[parameter for parameter in parameters if not parameter.flags],
        options=[parameter for parameter in parameters if parameter.flags],
        children=[describe(child, (*words, name)) for name, child in subcommands.items()],
    )


def _describe_parameter(parameter: Any, annotation: Any) -> Parameter:
    # Unwrap an annotation such as `Annotated[list[Path] | None, ...]` down to `Path`.
    value_type = annotation
    while typing.get_args(value_type):
        value_type = typing.get_args(value_type)[0]

    flags = []
    if parameter.param_type_name == "option":
        flags = sorted(parameter.opts, key=len) + parameter.secondary_opts

    if value_type is bool:
        value = ""
        default = parameter.opts[0] if parameter.default else ""
    else:
        value = _placeholder(parameter, value_type)
        default = "" if parameter.default is None else str(parameter.default)
    return Parameter(
        flags=tuple(flags),
        # The usage line adds the brackets around an optional argument.
        value=value if flags else value.strip("[]"),
        help=parameter.help or "",
        repeats=parameter.multiple,
        required=parameter.required,
        default=default,
    )


def _placeholder(parameter: Any, value_type: type) -> str:
    if issubclass(value_type, enum.Enum):
        return "|".join(member.value for member in value_type)
    return parameter.metavar or parameter.name.upper()


def manual() -> str:
    """Return the text of docs/reference/commands.md."""
    root = describe(typer.main.get_command(app))
    commands = [command for command in root.walk() if not command.children]
    links = [
        (f"[`{command.name}`](#{command.name.replace(' ', '-')})", command.summary)
        for command in commands
    ]
    paragraphs = [_INTRODUCTION.format(index=_table("Command | What it does", links))]
    for command in commands:
        paragraphs += [f"## {command.name}", f"```\n{_usage(command)}\n```", command.help]
        parameters = command.arguments + command.options
        rows = [
            (f"`{_spelling(parameter)}`", _meaning(parameter))
            for parameter in parameters
            if _meaning(parameter)
        ]
        if rows:
            paragraphs.append(_table("Argument or option | Meaning", rows))
    return "\n\n".join(paragraphs) + "\n"


def _usage(command: Command) -> str:
    words = [command.name]
    for argument in command.arguments:
        words.append(argument.value if argument.required else f"[{argument.value}]")
    for option in command.options:
        if option.required:
            words.append(f"{option.flags[0]} {option.value}")
    if not all(option.required for option in command.options):
        words.append("[OPTIONS]")
    return " ".join(words)


def _spelling(parameter: Parameter) -> str:
    """Return a parameter as it is typed, as in "-o, --out FILE"."""
    return f"{', '.join(parameter.flags)} {parameter.value}".strip()


def _meaning(parameter: Parameter) -> str:
    sentences = [parameter.help]
    if parameter.flags and parameter.required:
        sentences.append("Required.")
    if parameter.default:
        sentences.append(f"Default: `{parameter.default}`.")
    return " ".join(sentences).strip().replace("*", "\\*")


def _table(header: str, rows: list[tuple[str, str]]) -> str:
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows]
    return "\n".join(f"| {line} |" for line in (header, "--- | ---", *lines))


if __name__ == "__main__":
    MANUAL_PATH.write_text(manual(), "utf-8")
    print(f"Wrote {MANUAL_PATH.relative_to(ROOT)}")
