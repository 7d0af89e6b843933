"""Which NodeDefs a session runs for a fetch, those in the functions of loops and branches too.

Before it prunes the graph, TensorFlow lowers each If, Case and While to Switch and Merge. So it runs only the part of
one that the fetch needs, even if the rest has side effects. A call stays one node, and runs with all that is in it.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dtx.ir.traversal import reachable
from dtx.load.ordering import is_given
from dtx.tf.conventions import NO_INLINE, split_edge

Site = tuple[str, ...]  # of a node: each node and function that leads to it, and then its own name
_LOWERED = "_lower_using_switch_merge"
_FUNCTIONS = {
    "If": ("then_branch", "else_branch"),
    "Case": ("branches",),
    "While": ("cond", "body"),
}


def lowered_functions(definition: Any, library: Mapping[str, Any]) -> list[Any]:
    """The functions of a loop or a branch that TensorFlow lowers, and none for any other node."""
    keys = _FUNCTIONS.get(definition.op.removeprefix("Stateless"), ())
    if not keys or _LOWERED not in definition.attr or not definition.attr[_LOWERED].b:
        return []
    named = (
        each
        for key in keys
        for each in definition.attr[key].list.func or [definition.attr[key].func]
    )
    functions = [library[each.name] for each in named]
    return (
        []
        if any(NO_INLINE in each.attr and each.attr[NO_INLINE].b for each in functions)
        else functions
    )


@dataclass(frozen=True)
class _Scope:
    """The graph, or the function of a lowered node."""

    definitions: Mapping[str, Any]
    args: Sequence[str] = ()
    owner: Any = None


def sites_behind(
    definitions: Mapping[str, Any],
    library: Mapping[str, Any],
    roots: Sequence[str],
    given: Container[str],
) -> set[Site]:
    """The nodes that run for the edges `roots`, if the tensors `given` are fed."""
    scopes = {Site(): _Scope(definitions)}
    found: set[Site] = set()

    def awaited(item: tuple[Site, str]) -> Iterator[tuple[Site, str]]:
        site, edge = item
        scope, (name, result) = scopes[site], split_edge(edge)
        if name in scope.args:
            at, owner = scope.args.index(name), scope.owner
            # In an iteration, a carried tensor needs all that the loop's result for it does.
            yield site[:-2], f"{owner.name}:{at}" if _is_loop(owner) else owner.input[at + 1]
            return
        if not site and is_given(edge, given):
            return
        definition, is_new = scope.definitions[name], (*site, name) not in found
        found.add((*site, name))
        if not (functions := lowered_functions(definition, library)):
            yield from ((site, each) for each in (definition.input if is_new else ()))
            return
        position = None if edge.startswith("^") else int(result.rpartition(":")[2] or 0)
        for function, inner in _awaited_of_lowered(definition, functions, position):
            within = site if function is None else (*site, name, function.signature.name)
            if within not in scopes:
                args = [arg.name for arg in function.signature.input_arg]
                scopes[within] = _Scope(
                    {node.name: node for node in function.node_def}, args, definition
                )
            yield within, inner

    edges = (edge for root in roots for edge in _fetched_with(root, definitions, library, given))
    reachable(((Site(), edge) for edge in edges), awaited)
    return found


def _fetched_with(
    root: str, definitions: Mapping[str, Any], library: Mapping[str, Any], given: Container[str]
) -> list[str]:
    """To a fetch, the name of a lowered node means an IdentityN of all its results, which also waits for its end."""
    name = split_edge(root)[0]
    if is_given(root, given) or not (functions := lowered_functions(definitions[name], library)):
        return [root]
    return [f"^{name}", *(f"{name}:{at}" for at in range(len(functions[-1].signature.output_arg)))]


def _is_loop(definition: Any) -> bool:
    return bool(definition.op.endswith("While"))


def _awaited_of_lowered(
    definition: Any, functions: Sequence[Any], position: int | None
) -> Iterator[tuple[Any, str]]:
    """The edges behind one result, or with no position behind a control edge. Each comes with its function, if any."""

    def result(function: Any, at: int) -> tuple[Any, str]:
        return function, function.ret[function.signature.output_arg[at].name]

    def targets(function: Any) -> list[tuple[Any, str]]:
        return [(function, f"^{name}") for name in function.control_ret.values()]

    yield from ((None, edge) for edge in definition.input if edge.startswith("^"))
    if not _is_loop(definition):
        yield None, definition.input[0]
        for branch in functions:
            yield from targets(branch) if position is None else [result(branch, position)]
        return
    condition, body = functions
    yield from (result(condition, 0), *targets(body))
    # The first carried tensor marks the iterations.
    for at in range(len(body.signature.output_arg)) if position is None else (0, position):
        yield from ((None, definition.input[at]), result(body, at))
