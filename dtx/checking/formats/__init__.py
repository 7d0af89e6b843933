"""The output formats of `dtx check`. In each, names from the model are escaped to plain text."""

from collections.abc import Callable

from dtx.checking.formats import github, junit, markdown
from dtx.checking.refusal import Refusal
from dtx.checking.verdict import Verdict
from dtx.text import json_text

WRITERS: dict[str, Callable[[Verdict | Refusal], str]] = {
    "json": json_text,
    "github": github.annotations,
    "junit": junit.xml_report,
    "markdown": markdown.comment,
}
