"""A graph with the steps that start it and call it, as a SavedModel's loader would take them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dtx.errors import ModelError
from dtx.tf import conventions
from dtx.tf.graphs import Dependencies, refuse_unsafe_ops
from dtx.tf.signatures import flattened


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
            endpoints[name] = Endpoints(
                *({key: each.tensor for key, each in flattened(side).items()} for side in sides)
            )
        saver, restore = meta_graph.saver_def, Action()
        if saver.restore_op_name and conventions.has_checkpoint(folder):
            prefix = conventions.checkpoint_prefix(folder.absolute())
            restore = Action((saver.restore_op_name,), {saver.filename_tensor_name: str(prefix)})
        files = {
            tensor: str(folder.absolute() / "assets" / name)
            for tensor, name in conventions.assets(meta_graph)
        }
        initialise = Action(tuple(conventions.init_ops(meta_graph)), files)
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
