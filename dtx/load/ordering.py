"""Which NodeDefs a result needs, and in what order they can run."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from dtx.errors import ModelError
from dtx.ir.traversal import reachable
from dtx.tf.conventions import split_edge

SIGNATURE = "the signature"
_BACK_EDGES = ("NextIteration", "RefNextIteration")


class CannotRun(ModelError):
    """A signature names a tensor that does not exist, or needs one that it is not given. The others may be sound."""


def missing_edge(user: str, edge: str) -> ModelError:
    if user == SIGNATURE:
        return CannotRun(f"it names {edge}, which is no tensor of the graph")
    return ModelError(
        f"the graph is damaged: {user} reads {edge}, which does not exist. Export it again."
    )


def is_given(edge: str, given: Container[str]) -> bool:
    """Whether its node need not run, since it is one of these tensors."""
    name = split_edge(edge)[0]
    is_first = edge == name or edge[0] == "^"
    return edge in given or name in given or (is_first and f"{name}:0" in given)


def needed_in_order(
    definitions: Mapping[str, Any], roots: Sequence[str], given: Container[str]
) -> list[Any]:
    """The nodes behind `roots`, up to the tensors `given`. They keep the file's order where the edges allow."""

    def producers(edges: Sequence[str], user: str) -> Iterator[str]:
        for edge in edges:
            if not is_given(edge, given):
                if (name := split_edge(edge)[0]) not in definitions:
                    raise missing_edge(user, edge)
                yield name

    before = functools.cache(lambda name: list(producers(definitions[name].input, name)))
    needed = reachable(producers(roots, SIGNATURE), before)
    ordered: list[Any] = []
    finished: dict[str, bool] = {}
    for start in definitions:
        if start not in needed or start in finished:
            continue
        finished[start] = False
        path = [(start, iter(before(start)))]
        while path:
            name, rest = path[-1]
            for earlier in rest:
                if definitions[earlier].op in _BACK_EDGES or finished.get(earlier):
                    continue
                if earlier in finished:
                    raise ModelError(
                        f"the graph has a cycle through {earlier} that is not a loop. Export it again."
                    )
                finished[earlier] = False
                path.append((earlier, iter(before(earlier))))
                break
            else:
                finished[name] = True
                ordered.append(definitions[name])
                path.pop()
    return ordered
