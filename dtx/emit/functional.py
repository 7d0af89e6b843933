"""Builds functional control flow: a While or a Case whose functions stay on one device.

XLA can compile these, unlike loops and branches that are built from Switch and Merge.
"""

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

# Emits the nodes of one branch, and returns its results.
EmitBranch = Callable[[Emitter], Sequence[Ref]]


@dataclass
class DeviceRegion:
    """One device's view of a branch, a loop's condition or a loop's body. It becomes a Body."""

    scope: Scope
    results: Sequence[Ref]
    control_results: Sequence[DeviceNode] = ()
    # The tensors that a loop carries, as this region receives them.
    args: Sequence[Ref] = ()

    def failure_codes(self, device: int) -> Sequence[Ref]:
        """The codes of the assertions that it has deferred."""
        return self.scope.failures.codes[device] if self.scope.failures else ()


class FunctionalBuilder:
    """Builds one loop or one conditional, as a separate While or Case on each device.

    Create a scope for each region with `new_scope`, and emit into it. Then call `add_while` or
    `add_case` for each device, and `completion` for the node. A tensor that any region captures
    from outside becomes an argument of all regions on that device, as TensorFlow demands.
    """

    def __init__(self, outer: Emitter) -> None:
        self._outer = outer
        # Nested scopes share one table of messages, so that a code can be passed outward.
        self._messages = outer.scope.failures.messages if outer.scope.failures else {}
        # For each real device, an ordered set of the tensors that the regions capture.
        self._captured: dict[int, dict[Ref, None]] = defaultdict(dict)
        self._args: dict[tuple[Scope, Ref], Ref] = {}
        # For each While or Case that can fail, the result that holds its failure code.
        self._failure_codes: dict[DeviceNode, Ref] = {}

    def new_scope(self, defers_failures: bool = False) -> Scope:
        scope = Scope(self._outer.scope, is_function=True)
        scope.capture = functools.partial(self._capture, scope)
        if defers_failures:
            scope.failures = Failures(self._messages)
        return scope

    def add_case(
        self, device: int, index: Ref, branches: Sequence[DeviceRegion], keeps_names: bool = True
    ) -> tuple[list[Ref], DeviceNode]:
        """Adds a Case, and returns its results and its node.

        An index that is out of range takes the last branch.
        """
        can_fail = any(branch.failure_codes(device) for branch in branches)
        no_failure = self._outer.on(device).ints(NO_FAILURE) if can_fail else None
        # All results come first, since they may capture tensors that every branch must take.
        results = [self._results(branch, device, no_failure) for branch in branches]
        bodies = [
            _body(self._captured_args(branch, device), returned, branch, keeps_names)
            for branch, returned in zip(branches, results, strict=True)
        ]

        operands = list(self._captured[device])
        dtypes = [ref.dtype for ref in results[0]]
        attrs = {"branches": bodies, "Tin": [ref.dtype for ref in operands], "Tout": dtypes}
        node = self._add_node(device, "Case", [index, *operands], attrs, dtypes, bodies)
        refs = [Ref(node, slot) for slot in range(len(dtypes))]
        if can_fail:
            self._failure_codes[node] = refs.pop()
        return refs, node

    def add_while(
        self, device: int, initial: Sequence[Ref], condition: DeviceRegion, body: DeviceRegion
    ) -> tuple[list[Ref], DeviceNode]:
        """Adds a While, and returns the last values of the tensors that it carries, and its node.

        The While also carries a failure code, and then the captured tensors. It carries the code
        even if nothing can fail, since it must have at least one operand.
        """
        can_fail = bool(body.failure_codes(device))
        condition_code = argument(DType.int32, device, condition.scope)
        body_code = argument(DType.int32, device, body.scope)
        condition_results = self._results(condition, device)
        body_results = self._results(body, device, body_code)
        condition_captured = self._captured_args(condition, device)
        body_captured = self._captured_args(body, device)
        bodies = [
            _body(
                [*condition.args, condition_code, *condition_captured], condition_results, condition
            ),
            _body([*body.args, body_code, *body_captured], [*body_results, *body_captured], body),
        ]

        operands = [*initial, self._outer.on(device).ints(NO_FAILURE), *self._captured[device]]
        dtypes = [ref.dtype for ref in operands]
        attrs = {"cond": bodies[0], "body": bodies[1], "T": dtypes}
        node = self._add_node(device, "While", operands, attrs, dtypes, bodies)
        if can_fail:
            self._failure_codes[node] = Ref(node, len(initial))
        return [Ref(node, slot) for slot in range(len(initial))], node

    def completion(self, node: DeviceNode) -> DeviceNode:
        """A node that runs once a While or a Case has ended, and has raised any failure in it.

        If the enclosing scope defers its failures too, the code is passed on to that scope.
        """
        code = self._failure_codes.get(node)
        if code is None:
            return node
        outer = self._outer.on(node.device)
        if outer.scope.failures:
            outer.scope.failures.codes[node.device].append(code)
            return node
        encoded = [message.encode(errors="replace") for message in self._messages]
        messages = outer.constant(np.array(encoded, object), DType.string)
        index = outer.op("Minimum", code, len(encoded) - 1)
        message = outer.op("GatherV2", messages, index, 0)
        has_passed = outer.op("Equal", code, NO_FAILURE)
        return outer.node("Assert", [has_passed, message], {"T": [DType.string]}, [])

    def _capture(self, scope: Scope, ref: Ref, device: int) -> Ref:
        """The argument through which a scope receives a tensor from outside."""
        self._captured[device][ref] = None
        return self._args.setdefault((scope, ref), argument(ref.dtype, device, scope))

    def _captured_args(self, region: DeviceRegion, device: int) -> list[Ref]:
        """A region's argument for each tensor that any region captures."""
        return [self._capture(region.scope, ref, device) for ref in list(self._captured[device])]

    def _results(
        self, region: DeviceRegion, device: int, earlier_code: Ref | None = None
    ) -> list[Ref]:
        """What a region's function returns. Given an earlier failure code, it adds the least."""
        inner = self._outer.on(device, region.scope)
        results = list(region.results)
        if earlier_code is not None:
            results.append(inner.fold("Minimum", [earlier_code, *region.failure_codes(device)]))
        return [inner.capture(ref) for ref in results]

    def _add_node(
        self,
        device: int,
        op: str,
        operands: list[Ref],
        attrs: dict[str, Any],
        dtypes: list[DType],
        bodies: list[Body],
    ) -> DeviceNode:
        if not any(body.is_stateful for body in bodies):
            op = f"Stateless{op}"
        outer = self._outer.on(device)
        return outer.node(op, operands, attrs, dtypes, outer.name)


def _body(
    args: Sequence[Ref], results: list[Ref], region: DeviceRegion, keeps_names: bool = True
) -> Body:
    return Body([ref.node for ref in args], results, list(region.control_results), keeps_names)


def if_positive(
    emitter: Emitter,
    size: Dim,
    then: EmitBranch,
    otherwise: EmitBranch,
    is_needless_in_xla: bool = False,
) -> list[Ref]:
    """Runs `then` if a size is above zero, and `otherwise` if not, on this device alone.

    With `is_needless_in_xla`, compiled code omits the test and always runs `then`.
    """
    if isinstance(size, int):
        taken = then if size > 0 else otherwise
        return list(taken(emitter))

    builder = FunctionalBuilder(emitter)
    branches = []
    for emit_branch in (otherwise, then):
        scope = builder.new_scope()
        branches.append(DeviceRegion(scope, emit_branch(emitter.on(emitter.device, scope))))

    # The branch index is the size of a vector with 0 or 1 elements. XLA knows shapes while it
    # compiles, and so leaves out the other branch, which it might refuse.
    length = dims.clamp(size, 0, 1)
    marker = emitter.from_sizes(
        ("marker", length), [length], lambda outer: outer.fill([length], 0, DType.float32)
    )
    index = emitter.op("Size", marker, out_type=DType.int32)
    results, node = builder.add_case(emitter.real_device, index, branches, keeps_names=False)
    node.micro_batch = emitter.device // emitter.mesh.physical.devices
    if is_needless_in_xla:
        node.attrs[NEEDLESS_IN_XLA] = True
    return results
