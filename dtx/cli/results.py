"""What several commands say about a validation or a search."""

from pathlib import Path
from typing import TYPE_CHECKING

from dtx.cli import console
from dtx.text import listed

if TYPE_CHECKING:
    from dtx.output.folder import OutputFolder
    from dtx.report.document import Validation
    from dtx.search.summary import Summary


def open_to_run(out: Path) -> "OutputFolder":
    """Open an expanded model, with a warning unless it has passed validation."""
    from dtx.output.folder import OutputFolder

    folder = OutputFolder(out)
    if doubt := folder.validation_warning():
        console.warn(doubt)
    return folder


def show_validation(result: "Validation") -> None:
    """Print a validation's result. The verdict of a failed one comes later, as an error."""
    from dtx.report.render.validation import caveats, result_lines, verdict_line

    console.show(result_lines(result))
    console.warn(*caveats(result))
    if result.passed:
        console.show([verdict_line(result)])


def warn_about_search(found: "Summary") -> None:
    """Warn if the search ran out of time, or relied on figures that the user did not give."""
    if found.timed_out:
        console.warn(
            "the time limit stopped the search. "
            "Raise --time-limit for a result that every run repeats."
        )
    if found.assumed_samples:
        console.warn(
            f"the layouts suit the assumed sizes {' '.join(found.assumed_samples)}. "
            "Give those that you will run with --sample."
        )
    if found.guesses:
        console.warn(
            f"the layouts suit the guesses {listed(found.guesses, separator='; ')}. "
            "Give the real figures under `assume` in a --spec; "
            "dtx init --inputs FILE measures them."
        )
