"""docs/reference/commands.md, which is generated from the command line."""

from scripts.describe_cli import MANUAL_PATH, manual


def test_the_manual_is_current():
    assert MANUAL_PATH.read_text("utf-8") == manual(), "run: python -m scripts.describe_cli"
