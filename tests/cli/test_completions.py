"""The files that are generated from the command line: shell completions and docs/reference/commands.md."""

import shutil
import subprocess

import pytest

from scripts.describe_cli import ROOT, files

CASES = [
    ("dtx ex", {"example", "expand", "explain"}),
    ("dtx --debug inspect co", {"collectives", "costs"}),
    ("dtx inspect layouts model --me", {"--mesh"}),
    ("dtx expand plan --no", {"--no-validate"}),
    ("dtx check model --format j", {"json", "junit"}),
    ("dtx schema ", {"baseline", "report", "spec"}),
    ("dtx expand model --mesh ", set()),
]


@pytest.mark.parametrize("name", files())
def test_generated_files_are_current(name):
    assert (ROOT / name).read_text("utf-8") == files()[name], "run: python -m scripts.describe_cli"


def offered(shell, *arguments):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    done = subprocess.run([shell, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=60)
    assert done.stderr == ""
    return {line.partition("\t")[0] for line in done.stdout.splitlines() if line}


@pytest.mark.parametrize(
    ("line", "expected"), [*CASES, ("dtx check model --format = g", {"github"})]
)
def test_bash(line, expected):
    script = """
        . completions/dtx.bash
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _dtx
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    assert offered("bash", "-c", script, "bash", *line.split(" ")) == expected


@pytest.mark.parametrize(
    ("line", "expected"), [*CASES, ("dtx expand model --spec pypro", {"pyproject.toml"})]
)
def test_fish(line, expected):
    assert (
        offered(
            "fish", "--no-config", "-c", "source completions/dtx.fish; complete -C $argv[1]", line
        )
        == expected
    )


def test_zsh_defines_a_function_for_each_command():
    script = "_arguments() { :; }; . completions/_dtx; print -l ${(k)functions}"
    assert {"_dtx", "_dtx_expand", "_dtx_inspect_layouts"} <= offered("zsh", "-fc", script)
