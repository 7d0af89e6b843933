"""Shell completion: installed as a user would, in a temporary home, and driven by real shells."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import dtx

CASES = [
    ("dtx ex", {"example", "expand", "explain"}),
    ("dtx --debug inspect co", {"collectives", "costs"}),
    ("dtx inspect --debug layouts model --me", {"--mesh"}),
    ("dtx inspect layouts model --me", {"--mesh"}),
    ("dtx expand plan --no", {"--no-validate"}),
    ("dtx expand model --deb", {"--debug"}),
    ("dtx check model --debug --format j", {"json", "junit"}),
    ("dtx schema ", {"baseline", "report", "spec"}),
    ("dtx --version exa", {"example"}),
]
FILE_CASES = [("dtx expand model --spec lay", {"layouts.yaml"}), ("dtx run lay", {"layouts.yaml"})]
STARTUP_FILES = {"bash": ".bashrc", "zsh": ".zshrc", "fish": ".config/fish/config.fish"}
USERS_LINES = "# my own settings\nalias ll='ls -l'\n"

# zsh completes only in its line editor, so this types into a second zsh on a pseudo-terminal. A
# wrapper around `compadd` records the candidates that match. The first Tab in a session only loads
# Typer's script.
ZSH_DRIVER = r"""
zmodload zsh/zpty
zpty shell zsh -i
zpty -w shell 'source ~/record.zsh; print RE""ADY'
zpty -r shell screen '*READY*'
zpty -w -n shell $'dtx --none\t'
zpty -r shell screen '*FINISHED*'
: > ~/candidates
zpty -w -n shell $'\C-u'"$1"$'\t'
zpty -r shell screen '*FINISHED*'
zpty -d shell
cat ~/candidates
"""
ZSH_RECORDER = r"""
: > ~/candidates
compadd() {
    local -a matching
    if (( ! ${@[(I)-[OAD]]} )); then
        builtin compadd -O matching "$@"
        print -rl -- $matching >> ~/candidates
    fi
    builtin compadd "$@"
}
complete-and-report() { _main_complete 2>> ~/candidates; print FINISHED }
zle -C complete-and-report complete-word complete-and-report
bindkey '^I' complete-and-report
"""


class Home:
    """A user's home folder, with `dtx` on the PATH and a working folder with one file."""

    def __init__(self, path):
        self.path = path
        for folder in ("bin", "work", ".config/fish"):
            (path / folder).mkdir(parents=True)
        (path / "work/layouts.yaml").touch()
        launcher = path / "bin/dtx"
        launcher.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m dtx "$@"\n')
        launcher.chmod(0o755)
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("XDG_", "ZDOTDIR", "BASH_ENV"))
        }
        self.environment = inherited | {
            "HOME": str(path),
            "PATH": f"{path / 'bin'}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": str(Path(dtx.__file__).parent.parent),
            "TERM": "xterm",
        }

    def run(self, shell, script, *arguments):
        if not shutil.which(shell):
            pytest.skip(f"{shell} is not installed")
        done = subprocess.run(
            [shell, "-c", script, *arguments],
            cwd=self.path / "work",
            env=self.environment,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert done.stderr == ""
        return done.stdout

    def install(self, shell):
        # Typer detects the shell from the parent processes. `true` keeps the shell among them.
        assert f"{shell} completion installed" in self.run(shell, "dtx --install-completion; true")

    def offered(self, shell, script, *arguments):
        lines = self.run(shell, script, *arguments).splitlines()
        return {line.partition("\t")[0] for line in lines if line}


@pytest.fixture(scope="module")
def home_with(tmp_path_factory):
    homes = {}

    def installed_for(shell):
        if shell not in homes:
            home = Home(tmp_path_factory.mktemp(shell))
            home.install(shell)
            homes[shell] = home
        return homes[shell]

    return installed_for


def bash_offers(home, line):
    script = """
        . ~/.bashrc
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        _dtx_completion dtx
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    return home.offered("bash", script, "bash", *line.split(" "))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        *CASES,
        ("dtx expand model --mesh ", set()),
        # bash splits --format=g into three words.
        ("dtx check model --format = g", {"github"}),
        ("dtx expand model --device-type =", {"cpu", "gpu"}),
        ("dtx check model --mesh = data = 2 --format = g", {"github"}),
    ],
)
def test_bash(line, expected, home_with):
    assert bash_offers(home_with("bash"), line) == expected


def test_bash_is_left_to_complete_file_names(home_with):
    home = home_with("bash")
    assert "-o default" in home.run("bash", ". ~/.bashrc; complete -p dtx")
    assert all(bash_offers(home, line) == set() for line, _ in FILE_CASES)


@pytest.mark.slow
@pytest.mark.parametrize(("line", "expected"), [*CASES, *FILE_CASES])
def test_fish(line, expected, home_with):
    assert home_with("fish").offered("fish", "complete -C $argv[1]", line) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("line", "expected"), [*CASES, *FILE_CASES])
def test_zsh(line, expected, home_with):
    home = home_with("zsh")
    (home.path / "record.zsh").write_text(ZSH_RECORDER)
    assert home.offered("zsh", ZSH_DRIVER, "zsh", line) == expected


@pytest.mark.parametrize("line", ["dtx expand model -", "dtx run out -", "dtx inspect "])
def test_no_help_text_is_taken_for_a_candidate(line, home_with):
    expected = bash_offers(home_with("bash"), line)
    zsh = home_with("zsh")
    (zsh.path / "record.zsh").write_text(ZSH_RECORDER)
    assert zsh.offered("zsh", ZSH_DRIVER, "zsh", line) == expected
    assert home_with("fish").offered("fish", "complete -C $argv[1]", line) == expected


@pytest.mark.parametrize("shell", STARTUP_FILES)
def test_installing_only_appends_to_the_startup_file(shell, tmp_path):
    home = Home(tmp_path)
    startup = tmp_path / STARTUP_FILES[shell]
    startup.write_text(USERS_LINES)
    home.install(shell)
    after_first = startup.read_text()
    assert after_first.startswith(USERS_LINES)
    home.install(shell)
    assert startup.read_text().rstrip() == after_first.rstrip()


def test_completing_imports_nothing_heavy(tmp_path):
    request = {"_DTX_COMPLETE": "complete_zsh", "_TYPER_COMPLETE_ARGS": "dtx expand model --"}
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "dtx"],
        env=Home(tmp_path).environment | request,
        capture_output=True,
        text=True,
        timeout=60,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--mesh" in done.stdout
    assert not imported & {"tensorflow", "numpy", "google.protobuf", "yaml", "scipy"}
