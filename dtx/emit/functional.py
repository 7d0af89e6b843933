"""Loops and branches of one device, whose parts are functions. Unlike Switch and Merge, XLA can compile them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtx.emit.emitter import Emitter
from dtx.emit.nodes import (
    NEEDLESS_IN_XLA,
    NO_FAILURE,
    Body,
    DeviceNode,
    Failures,
    Ref,
    Scope,
    argument,
)
from dtx.ir import Dim, DType, dims

Part = Callable[[Emitter], Sequence[Ref]]


@dataclass
class Ending:
    """What one device's function of a scope returns."""

    scope: Scope
    results: Sequence[Ref]
    awaited: Sequence[DeviceNode] = ()


class Functions:
    """The parts of one loop or one choice. On each device they all take the same operands."""

    def __init__(self, around: Emitter) -> None:
        self._around = around
        self._messages = around.scope.failures.messages if around.scope.failures else {}
        self._captured: dict[int, dict[Ref, None]] = defaultdict(dict)
        self._codes: dict[DeviceNode, Ref] = {}  # of the nodes that may report a failure
        self._args: dict[tuple[Scope, Ref], Ref] = {}

    def scope(self, defers_failures: bool = False) -> Scope:
        scope = Scope(self._around.scope, is_function=True)
        scope.admit = functools.partial(self._capture, scope)
        scope.failures = Failures(self._messages) if defers_failures else None
        return scope

    def _capture(self, scope: Scope, ref: Ref, device: int) -> Ref:
        self._captured[device][ref] = None
        return self._args.setdefault((scope, ref), argument(ref.dtype, device, scope))

    def _captures(self, scope: Scope, device: int) -> list[Ref]:
        return [self._capture(scope, ref, device) for ref in [*self._captured[device]]]

    def _results(self, ending: Ending, device: int, *earlier: Ref) -> list[Ref]:
        """Given the earlier code of failure, they end with the first code so far."""
        inner, failures = self._around.on(device, ending.scope), ending.scope.failures
        codes = [*earlier, *(failures.codes[device] if failures and earlier else ())]
        first = [functools.reduce(functools.partial(inner.op, "Minimum"), codes)] if codes else []
        return [inner.admit(ref) for ref in (*ending.results, *first)]

    def choose(
        self, device: int, index: Ref, branches: Sequence[Ending], is_named: bool = True
    ) -> tuple[list[Ref], DeviceNode]:
        """Returns the results and their node. An index out of range takes the last branch."""
        can_fail = any(
            each.scope.failures and each.scope.failures.codes[device] for each in branches
        )
        passed = [self._around.on(device).ints(NO_FAILURE)] if can_fail else []
        results = [self._results(each, device, *passed) for each in branches]
        bodies = [
            Body(
                [ref.node for ref in self._captures(each.scope, device)],
                own,
                [*each.awaited],
                is_named,
            )
            for each, own in zip(branches, results, strict=True)
        ]
        operands, dtypes = [*self._captured[device]], [ref.dtype for ref in results[0]]
        attrs = {"branches": bodies, "Tin": [ref.dtype for ref in operands], "Tout": dtypes}
        node = self._call(device, "Case", [index, *operands], attrs, dtypes, bodies)
        self._codes |= {node: Ref(node, len(dtypes) - 1)} if can_fail else {}
        return [Ref(node, slot) for slot in range(len(dtypes) - can_fail)], node

    def repeat(
        self,
        device: int,
        starts: Sequence[Ref],
        args: Sequence[Sequence[Ref]],
        test: Ending,
        turn: Ending,
    ) -> tuple[list[Ref], DeviceNode]:
        """The same for a loop. `args` are the carried tensors as the test and the turn see them."""
        can_fail = bool(turn.scope.failures and turn.scope.failures.codes[device])
        # A While must have an operand, and so carries the code even if nothing can fail.
        codes = [argument(DType.int32, device, each.scope) for each in (test, turn)]
        verdict, results = self._results(test, device), self._results(turn, device, codes[1])
        taken = [
            [*own, code, *self._captures(each.scope, device)]
            for own, code, each in zip(args, codes, (test, turn), strict=True)
        ]
        bodies = [
            Body([ref.node for ref in taken[0]], verdict, [*test.awaited]),
            Body(
                [ref.node for ref in taken[1]],
                [*results, *taken[1][len(results) :]],
                [*turn.awaited],
            ),
        ]
        operands = [*starts, self._around.on(device).ints(NO_FAILURE), *self._captured[device]]
        dtypes = [ref.dtype for ref in operands]
        node = self._call(
            device,
            "While",
            operands,
            {"cond": bodies[0], "body": bodies[1], "T": dtypes},
            dtypes,
            bodies,
        )
        self._codes |= {node: Ref(node, len(starts))} if can_fail else {}
        return [Ref(node, slot) for slot in range(len(starts))], node

    def _call(
        self,
        device: int,
        op: str,
        operands: list[Ref],
        attrs: dict[str, Any],
        dtypes: list[DType],
        bodies: list[Body],
    ) -> DeviceNode:
        around = self._around.on(device)
        op = op if any(body.is_stateful for body in bodies) else f"Stateless{op}"
        return around.node(op, operands, attrs, dtypes, around.name)

    def finish(self, node: DeviceNode) -> list[DeviceNode]:
        """What to wait for, until the node has run and any failure in it is raised or passed on."""
        around = self._around.on(node.device)
        if (code := self._codes.get(node)) is None:
            return [node]
        if around.scope.failures:
            around.scope.failures.codes[node.device].append(code)
            return [node]
        texts = around.constant(
            np.array([text.encode(errors="replace") for text in self._messages], object),
            DType.string,
        )
        text = around.op("GatherV2", texts, around.op("Minimum", code, len(self._messages) - 1), 0)
        return [
            around.node(
                "Assert", [around.op("Equal", code, NO_FAILURE), text], {"T": [DType.string]}, []
            )
        ]


def if_positive(
    emitter: Emitter, size: Dim, then: Part, otherwise: Part, suits_xla: bool = False
) -> list[Ref]:
    """Branch, on this device alone, on whether a size is above zero. If `then` suits XLA either way, it takes that."""
    if isinstance(size, int):
        return list((then if size > 0 else otherwise)(emitter))
    functions, branches = Functions(emitter), []
    for part in (otherwise, then):
        scope = functions.scope()
        branches.append(Ending(scope, part(emitter.on(emitter.device, scope))))
    # XLA knows a shape while it compiles, and then leaves out the other branch, which it might refuse.
    count = dims.clamp(size, 0, 1)
    marker = emitter.of_sizes(
        ("marker", count), [count], lambda at: at.fill([count], 0, DType.float32)
    )
    index = emitter.op("Size", marker, out_type=DType.int32)
    results, node = functions.choose(emitter.real, index, branches, is_named=False)
    node.micro_batch = emitter.device // emitter.mesh.real.devices
    node.attrs |= {NEEDLESS_IN_XLA: True} if suits_xla else {}
    return results
