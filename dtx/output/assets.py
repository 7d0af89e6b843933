"""Copying the files that come with a model."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from dtx.analysis.dataflow import edges_of, reach
from dtx.errors import ModelError
from dtx.files import real_path
from dtx.ir import Model
from dtx.output.serving import BATCHING_PARAMETERS
from dtx.report.document import Advice
from dtx.rules import Trait, has
from dtx.text import listed

ASSETS = ("assets", "assets.extra", BATCHING_PARAMETERS)


def copy_assets(model: Model, target: Path) -> list[Advice]:
    """All of them, since an op may open the neighbours of a file that is listed. Returns a note on any left out."""
    needed = [model.path / "assets" / name for name in _opened(model)]
    for path in needed:
        if not path.exists():
            raise ModelError(
                f"the asset {path} is missing. Copy the model's whole folder, or export it again."
            )
    (target / "assets").mkdir()
    skipped, root = [], real_path(model.path)
    present = [model.path / name for name in ASSETS if (model.path / name).exists()]
    for path in (each for top in present for each in _entries(top, root)):
        copy = target / path.relative_to(model.path)
        if real_path(path).is_relative_to(root) and (path.is_dir() or path.is_file()):
            copy.mkdir(exist_ok=True) if path.is_dir() else shutil.copyfile(path, copy)
        elif any(path.is_relative_to(each) or each.is_relative_to(path) for each in needed):
            raise ModelError(
                f"the asset {path} is a link that leads outside the model. Put the file itself there."
            )
        else:
            skipped.append(str(path.relative_to(model.path)))
    message = (
        f"not copied, as no file within the model: {listed(skipped)}. Put the file itself there."
    )
    return [Advice("asset-left-out", message)] if skipped else []


def _entries(path: Path, root: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Links to folders are followed while they stay under `root` and lead to none of their own parents."""
    if (real := real_path(path)) not in above:
        yield path
        for inner in sorted(path.iterdir()) if path.is_dir() and real.is_relative_to(root) else ():
            yield from _entries(inner, root, (*above, real))


def _opened(model: Model) -> Iterator[str]:
    """The listed assets whose paths are not just stored. TensorFlow loads a model that lacks the others."""
    paths = model.initializer.inputs if model.initializer else {}
    nodes = (
        [node for function in model.all_functions for node in function.graph.walk()]
        if paths
        else []
    )
    edges = list(edges_of(nodes))
    used = {
        value
        for node in nodes
        if not (node.is_copy or has(node, Trait.READS_VARIABLE) or has(node, Trait.ASSIGNS))
        for value in node.inputs
    }
    return (name for name, path in paths.items() if not used.isdisjoint(reach([path], edges)))
