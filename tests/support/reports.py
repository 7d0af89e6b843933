"""The transformer under fixtures/guarded, and variations of its spec."""

import functools
import tempfile
from pathlib import Path

from fixtures.guarded.build_model import export

FIXTURE = Path(__file__).parents[2] / "fixtures" / "guarded"
SPEC = (FIXTURE / "spec.yaml").read_text()
NO_LIMITS = SPEC.partition("limits:")[0]
COLUMNS = SPEC.replace("variables:\n", "variables:\n  block_1/down/kernel: [null, model]\n")
_FOLDER = tempfile.TemporaryDirectory()


@functools.cache
def transformer(first_block=0):
    return export(Path(_FOLDER.name) / f"transformer_{first_block}", first_block)


def spec_file(folder, text=SPEC):
    (folder / "spec.yaml").write_text(text)
    return folder / "spec.yaml"


def line_of(text, part):
    return next(at for at, line in enumerate(text.splitlines(), 1) if part in line)
