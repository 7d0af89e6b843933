"""Write completions/ and docs/reference/commands.md from the command line's own definition.

Run `python -m scripts.describe_cli` after changing a command.
"""

from __future__ import annotations

import enum
import inspect
import typing
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import typer.main

from dtx.cli.app import app

ROOT = Path(__file__).parent.parent
NOTICE = "Written by `python -m scripts.describe_cli`. Do not edit."


@dataclass(frozen=True)
class Parameter:
    flags: tuple[str, ...]  # none for an argument
    value: str  # the placeholder; empty for a switch
    help: str
    choices: tuple[str, ...] = ()
    is_path: bool = False
    repeats: bool = False
    required: bool = False
    default: str = ""


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]  # what follows `dtx`
    help: str
    arguments: list[Parameter]
    options: list[Parameter]
    children: list[Command]

    @property
    def summary(self) -> str:
        return " ".join(self.help.partition("\n\n")[0].split())

    def walk(self) -> Iterator[Command]:
        yield self
        for child in self.children:
            yield from child.walk()


_HELP = Parameter(("-h", "--help"), "", "Show the help and exit.")


def describe(command: Any, words: tuple[str, ...] = ()) -> Command:
    hints = {name: each.annotation for name, each in _signature(command).items()}
    parameters = [_parameter(each, hints[each.name]) for each in command.params if not each.hidden]
    children = [
        describe(child, (*words, name)) for name, child in getattr(command, "commands", {}).items()
    ]
    arguments, options = [p for p in parameters if not p.flags], [p for p in parameters if p.flags]
    return Command(words, inspect.cleandoc(command.help or ""), arguments, options, children)


def _signature(command: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(command.callback, eval_str=True).parameters if command.callback else {}


def _parameter(given: Any, hint: Any) -> Parameter:
    while typing.get_args(hint):  # `list[Path] | None` holds paths
        hint = typing.get_args(hint)[0]
    choices = tuple(member.value for member in hint) if issubclass(hint, enum.Enum) else ()
    flags = (
        sorted(given.opts, key=len) + given.secondary_opts
        if given.param_type_name == "option"
        else []
    )
    value = "|".join(choices) or given.metavar or given.name.upper()
    default = "" if given.default is None or given.default is False else str(given.default)
    if hint is bool:
        value, default = "", default and given.opts[0]
    elif not flags:
        value = value.strip("[]")
    is_path = hint is Path or value == "FILE"
    return Parameter(
        tuple(flags),
        value,
        given.help or "",
        choices,
        is_path,
        given.multiple,
        given.required,
        default,
    )


def _all_options(command: Command, root: Command) -> list[Parameter]:
    anywhere = [
        option for option in root.options if "--debug" in option.flags and command is not root
    ]
    return [*command.options, *anywhere, _HELP]


_BASH = """\
# bash completion for dtx. {notice}

_dtx() {{
    local current=${{COMP_WORDS[COMP_CWORD]}} previous=${{COMP_WORDS[COMP_CWORD - 1]}}
    local command=dtx word options words paths
    # bash splits --format=json into three words.
    if [[ $current == = ]]; then
        current=
    elif [[ $previous == = ]]; then
        previous=${{COMP_WORDS[COMP_CWORD - 2]}}
        [[ $previous == -* ]] || return 0
    fi
    for word in "${{COMP_WORDS[@]:1:COMP_CWORD-1}}"; do
        case "$command $word" in
{descents}
        esac
    done
    case $command in
{commands}
    esac
    case "$command $previous" in
{values}
        *) [[ $current == -* ]] && words=$options paths= ;;
    esac
    COMPREPLY=()
    while IFS= read -r word; do COMPREPLY+=("$word"); done < <(compgen -W "$words" -- "$current")
    [[ $paths ]] && compopt -o default 2>/dev/null
    return 0
}}

complete -F _dtx dtx
"""


def bash(root: Command) -> str:
    def offer(parameters: list[Parameter], names: list[str]) -> str:
        words = " ".join(names + [choice for each in parameters for choice in each.choices])
        return (
            f"words='{words}' paths='{'yes' if any(each.is_path for each in parameters) else ''}'"
        )

    descents, commands, values = [], [], []
    for command in root.walk():
        name, options = " ".join(("dtx", *command.words)), _all_options(command, root)
        flags = " ".join(flag for option in options for flag in option.flags)
        if command.words:
            descents.append(f"            '{name}') command+=\" $word\" ;;")
        children = [child.words[-1] for child in command.children]
        commands.append(
            f"        '{name}') {offer(command.arguments, children)} options='{flags}' ;;"
        )
        patterns: dict[str, list[str]] = {}
        for option in (option for option in options if option.value):
            patterns.setdefault(offer([option], []), []).extend(
                f"'{name} {flag}'" for flag in option.flags
            )
        values += [f"        {' | '.join(each)}) {action} ;;" for action, each in patterns.items()]
    parts = {"descents": descents, "commands": commands, "values": values}
    return _BASH.format(notice=NOTICE, **{key: "\n".join(lines) for key, lines in parts.items()})


def zsh(root: Command) -> str:
    def quoted(text: str) -> str:
        return "'" + text.replace("'", "'\\''") + "'"

    def escaped(text: str) -> str:
        return "".join(f"\\{char}" if char in "[]:\\" else char for char in text)

    def value(each: Parameter) -> str:
        action = (
            f"({' '.join(each.choices)})" if each.choices else "_files" if each.is_path else " "
        )
        return f":{escaped(each.value)}:{action}"

    def option(each: Parameter, flag: str) -> str:
        joiner = "" if not each.value else "=" if flag.startswith("--") else "+"
        return f"{'*' * each.repeats}{flag}{joiner}[{escaped(each.help)}]{value(each) if each.value else ''}"

    lines = ["#compdef dtx", f"# {NOTICE}"]
    for command in root.walk():
        function = "_".join(("_dtx", *command.words))
        specs = [option(each, flag) for each in _all_options(command, root) for flag in each.flags]
        specs += [("" if each.required else ":") + value(each) for each in command.arguments]
        lines += ["", f"{function}() {{"]
        if command.children:
            specs += [": :->command", "*:: :->rest"]
            names = [
                f"        {quoted(f'{child.words[-1]}:{child.summary}')}"
                for child in command.children
            ]
            lines += [
                "    local context state state_descr line; local -A opt_args",
                "    local -a names=(",
                *names,
            ]
            lines.append("    )")
        lines.append(" \\\n        ".join(["    _arguments", *map(quoted, specs)]))
        if command.children:
            lines += [
                "    case $state in",
                "        command) _describe command names ;;",
                f"        rest) (( $+functions[{function}_$words[1]] )) && {function}_$words[1] ;;",
                "    esac",
            ]
        lines.append("}")
    return "\n".join([*lines, "", '_dtx "$@"', ""])


_FISH = """\
# fish completion for dtx. {notice}

# Whether the command on the line so far is the one given.
function __dtx_is
    set -l found dtx
    for word in (commandline -opc)[2..]
        contains -- "$found $word" {names}; and set found "$found $word"
    end
    test "$found" = "$argv"
end

complete -c dtx -f
"""


def fish(root: Command) -> str:
    def quoted(text: str) -> str:
        return "'" + text.replace("\\", "\\\\").replace("'", "\\'") + "'"

    def value(each: Parameter) -> str:
        return (
            f" -f -a {quoted(' '.join(each.choices))}"
            if each.choices
            else " -F"
            if each.is_path
            else " -f"
        )

    names = [" ".join(("dtx", *command.words)) for command in root.walk()]
    lines = [_FISH.format(notice=NOTICE, names=" ".join(map(quoted, names[1:])))]
    for name, command in zip(names, root.walk(), strict=True):
        start = f"complete -c dtx -n '__dtx_is {name}'"
        lines += [
            f"{start} -a {child.words[-1]} -d {quoted(child.summary)}" for child in command.children
        ]
        lines += dict.fromkeys(
            start + value(each) for each in command.arguments if each.choices or each.is_path
        )
        for each in _all_options(command, root):
            flags = " ".join(
                f"-l {flag[2:]}" if flag.startswith("--") else f"-s {flag[1:]}"
                for flag in each.flags
            )
            lines.append(
                f"{start} {flags}{f' -r{value(each)}' if each.value else ''} -d {quoted(each.help)}"
            )
    return "\n".join([*lines, ""])


_MANUAL = """\
<!-- {notice} -->

# Commands

`dtx` and `python -m dtx` are the same. Results go to stdout; progress, warnings and errors go to stderr. Output to a
pipe is plain text, and `NO_COLOR` turns colour off on a terminal.

{index}

Every command takes `-h` or `--help`, and `--debug`, which shows the traceback of an error. `dtx --version` prints the
version.

## Exit status

| Status | Meaning |
| --- | --- |
| 0 | Success |
| 1 | A check or a validation failed |
| 2 | Bad input or usage |
| 3 | A failure at run time: a disk, a worker, or a bug in dtx |
| 130 | Stopped by Ctrl-C |
| 141 | The reader closed the pipe |
"""


def manual(root: Command) -> str:
    def table(header: str, rows: list[tuple[str, str]]) -> str:
        lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in rows]
        return "\n".join(f"| {line} |" for line in (header, "--- | ---", *lines))

    def spelled(each: Parameter) -> str:
        return " ".join(filter(None, (", ".join(each.flags), each.value)))

    def meaning(each: Parameter) -> str:
        notes = (
            each.help,
            each.flags and each.required and "Required.",
            each.default and f"Default: `{each.default}`.",
        )
        return " ".join(note for note in notes if note).replace("*", "\\*")

    leaves = [command for command in root.walk() if not command.children]
    links = [
        (f"[`dtx {' '.join(each.words)}`](#dtx-{'-'.join(each.words)})", each.summary)
        for each in leaves
    ]
    parts = [_MANUAL.format(notice=NOTICE, index=table("Command | What it does", links)).rstrip()]
    for command in leaves:
        usage = [each.value if each.required else f"[{each.value}]" for each in command.arguments]
        usage += [f"{each.flags[0]} {each.value}" for each in command.options if each.required]
        usage += ["[OPTIONS]"] * any(not each.required for each in command.options)
        name = " ".join(("dtx", *command.words))
        parts += [f"## {name}", f"```\n{' '.join([name, *usage])}\n```", command.help]
        rows = [
            (f"`{spelled(each)}`", meaning(each))
            for each in command.arguments + command.options
            if meaning(each)
        ]
        if rows:
            parts.append(table("Argument or option | Meaning", rows))
    return "\n\n".join(parts) + "\n"


def files() -> dict[str, str]:
    root = describe(typer.main.get_command(app))
    writers = {"completions/dtx.bash": bash, "completions/_dtx": zsh, "completions/dtx.fish": fish}
    return {
        name: write(root)
        for name, write in (writers | {"docs/reference/commands.md": manual}).items()
    }


if __name__ == "__main__":
    for name, text in files().items():
        (ROOT / name).write_text(text, "utf-8")
        print(f"Wrote {name}")
