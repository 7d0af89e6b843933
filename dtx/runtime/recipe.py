"""A graph with the steps that start it and call it, as a SavedModel's loader would take them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dtx.errors import ModelError
from dtx.tf import protos
from dtx.tf.graphs import Dependencies, refuse_unsafe_ops

_INIT_SIGNATURE = "__saved_model_init_op"


@dataclass(frozen=True)
class Action:
    """Ops to run, and the paths to feed them."""

    targets: tuple[str, ...] = ()
    feeds: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Endpoints:
    """The tensors of a signature, by key."""

    inputs: dict[str, str]
    outputs: dict[str, str]


@dataclass(frozen=True)
class Recipe:
    origin: Path
    graph: Any
    signatures: dict[str, Endpoints]
    restore: Action = field(default_factory=Action)
    initialise: Action = field(default_factory=Action)

    @classmethod
    def of_saved_model(cls, meta_graph: Any, folder: Path, signatures: Iterable[str]) -> Recipe:
        endpoints = {}
        for name in signatures:
            if name not in meta_graph.signature_def:
                raise ModelError(
                    f"{folder} has no signature {name!r}, so it is not the model that the report describes"
                )
            defined = meta_graph.signature_def[name]
            sides = (defined.inputs, defined.outputs)
            endpoints[name] = Endpoints(*({key: info.name for key, info in side.items()} for side in sides))
        saver, restore = meta_graph.saver_def, Action()
        prefix = folder.absolute() / "variables" / "variables"
        if saver.restore_op_name and Path(f"{prefix}.index").exists():
            restore = Action((saver.restore_op_name,), {saver.filename_tensor_name: str(prefix)})
        initialise = Action(_init_ops(meta_graph), _assets(meta_graph, folder))
        return cls(folder, meta_graph.graph_def, endpoints, restore, initialise)

    def pruned(self, allow_unsafe_ops: bool, keep: Iterable[str] = ()) -> Recipe:
        """With a graph of only what can run, which is checked. Nodes in `keep` stay if they exist."""
        dependencies = Dependencies(self.graph, self.origin)
        roots = [name for name in keep if name in dependencies.nodes]
        for step in (self.restore, self.initialise):
            roots += [*step.targets, *step.feeds]
        for endpoints in self.signatures.values():
            roots += [*endpoints.inputs.values(), *endpoints.outputs.values()]
        graph = dependencies.pruned(roots)
        if not allow_unsafe_ops:
            refuse_unsafe_ops(graph, self.origin)
        return replace(self, graph=graph)


def _init_ops(meta_graph: Any) -> tuple[str, ...]:
    if _INIT_SIGNATURE in meta_graph.signature_def:
        return tuple(info.name for info in meta_graph.signature_def[_INIT_SIGNATURE].outputs.values())
    for key in ("saved_model_main_op", "legacy_init_op"):
        if key in meta_graph.collection_def:
            return tuple(meta_graph.collection_def[key].node_list.value)
    return ()


def _assets(meta_graph: Any, folder: Path) -> dict[str, str]:
    assets = list(meta_graph.asset_file_def)
    if not assets and "saved_model_assets" in meta_graph.collection_def:
        packed = meta_graph.collection_def["saved_model_assets"].any_list.value
        assets = [protos.AssetFileDef.FromString(item.value) for item in packed]
    for asset in assets:
        if Path(asset.filename).is_absolute() or ".." in Path(asset.filename).parts:
            raise ModelError(f"{folder} names the asset {asset.filename!r}, which leads outside its folder")
    return {asset.tensor_info.name: str(folder.absolute() / "assets" / asset.filename) for asset in assets}
