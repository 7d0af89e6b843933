"""Helps Typer's shell completion with `--option=value` in bash."""

import os


def drop_bash_equals_sign() -> None:
    """If bash asks to complete `--format=j`, restate the request as `--format j`.

    bash passes that as three words, and Typer would take the "=" for the option's value. Outside a
    completion request, this does nothing.
    """
    if os.environ.get("_DTX_COMPLETE") != "complete_bash":
        return
    # Typer's script passes one word to a line, and the index of the word under the cursor.
    words = os.environ["COMP_WORDS"].split("\n")
    cursor = int(os.environ["COMP_CWORD"])
    if not 2 <= cursor < len(words):
        return
    if words[cursor - 2].startswith("--") and words[cursor - 1] == "=":
        del words[cursor - 1]
        os.environ["COMP_WORDS"] = "\n".join(words)
        os.environ["COMP_CWORD"] = str(cursor - 1)
