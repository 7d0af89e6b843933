"""Copies a SavedModel's assets, such as vocabularies, into the output folder."""

import shutil
from collections.abc import Iterator
from pathlib import Path

from dtx.analysis.dataflow import edges_of, reachable_values
from dtx.errors import ModelError
from dtx.files import real_path
from dtx.ir import Model, Node
from dtx.output.serving import BATCHING_PARAMETERS
from dtx.report.document import Advice
from dtx.rules import Trait, has
from dtx.text import listed

# The entries of a SavedModel's folder that are copied as they are.
ASSETS = ("assets", "assets.extra", BATCHING_PARAMETERS)


def copy_assets(model: Model, target: Path) -> list[Advice]:
    """Copy the model's assets into `target`, and return a warning if any had to be skipped.

    Files that the model does not list are copied too, since an op may open the neighbours of a
    listed one. Special files, and links that lead outside the model, are skipped. ModelError is
    raised if the model needs such a file, or one that is missing.
    """
    needed = [model.path / "assets" / name for name in _used_assets(model)]
    for path in needed:
        if not path.exists():
            raise ModelError(
                f"the asset {path} is missing. Copy the model's whole folder, or export it again."
            )
    (target / "assets").mkdir()
    root = real_path(model.path)
    skipped = []
    for path in _asset_paths(model.path):
        relative = path.relative_to(model.path)
        is_inside_model = real_path(path).is_relative_to(root)
        if is_inside_model and path.is_dir():
            (target / relative).mkdir(exist_ok=True)
        elif is_inside_model and path.is_file():
            shutil.copyfile(path, target / relative)
        elif any(path.is_relative_to(asset) or asset.is_relative_to(path) for asset in needed):
            raise ModelError(
                f"the asset {path} is a link that leads outside the model. "
                "Put the file itself there."
            )
        else:
            skipped.append(str(relative))
    if not skipped:
        return []
    message = (
        f"not copied, as no file within the model: {listed(skipped)}. Put the file itself there."
    )
    return [Advice("asset-left-out", message)]


def _asset_paths(model_folder: Path) -> Iterator[Path]:
    """Yield every file and folder among the assets, with each folder before its contents."""
    root = real_path(model_folder)
    for name in ASSETS:
        if (model_folder / name).exists():
            yield from _walk(model_folder / name, root)


def _walk(path: Path, root: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield `path` and all below it. Links are followed unless they leave `root` or form a loop."""
    resolved = real_path(path)
    if resolved in ancestors:
        return
    yield path
    if path.is_dir() and resolved.is_relative_to(root):
        for child in sorted(path.iterdir()):
            yield from _walk(child, root, (*ancestors, resolved))


def _used_assets(model: Model) -> list[str]:
    """Return the names of the listed assets whose paths reach an op that may open them.

    The paths of the others are only stored, and TensorFlow loads a model that lacks those files.
    """
    path_tensors = model.initializer.inputs if model.initializer else {}
    if not path_tensors:
        return []
    nodes = [node for function in model.all_functions for node in function.graph.walk()]
    edges = list(edges_of(nodes))
    consumed = {value for node in nodes if not _only_forwards(node) for value in node.inputs}
    return [
        name
        for name, tensor in path_tensors.items()
        if not consumed.isdisjoint(reachable_values([tensor], edges))
    ]


def _only_forwards(node: Node) -> bool:
    """Return whether a node just copies its inputs, or moves them into or out of a variable."""
    return node.is_copy or has(node, Trait.READS_VARIABLE) or has(node, Trait.ASSIGNS_VARIABLE)
