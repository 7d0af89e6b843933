"""Builds loops from TensorFlow's control-flow primitives, in which each tensor takes this path:

    Enter -> Merge -> Switch -> Exit
               ^        |
               |        v
      NextIteration <- body

Unlike in a functional While, the body's nodes stay in the graph, where pieces can be compiled.
Quantised tensors are carried as plain integers, since NextIteration has no kernel for them.
"""

import functools
from collections.abc import Callable, Sequence

from dtx.emit.emitter import Emitter
from dtx.emit.nodes import DeviceNode, Ref, Scope
from dtx.ir import DType


class Frame:
    """The frame of one loop, with the scopes of its condition and its body."""

    def __init__(self, outer: Emitter, parallel_iterations: int) -> None:
        self._outer = outer
        self._parallel_iterations = parallel_iterations
        self._name = outer.graph.names.unique(f"{outer.name}/frame")
        self.condition = self._new_scope()
        self.body = self._new_scope()
        # Stands for the end of an iteration. It is not added to the graph.
        self._iteration_end = DeviceNode(
            self._name, "NoOp", device=0, inputs=[], attrs={}, dtypes=[], scope=self.body
        )
        self._dtypes: dict[Ref, DType] = {}  # of the tensor that each Merge stands for

    def merge(self, device: int, initial: Ref) -> Ref:
        """Starts to carry a tensor, and returns its Merge."""
        plain = self._outer.on(device).as_integers(initial)
        entered = self._enter(self.condition, plain, device, is_constant=False)
        # `feed_back` replaces the second operand.
        merged = self._outer.on(device, self.condition).op("Merge", entered, entered)
        self._dtypes[merged] = initial.dtype
        return merged

    def condition_argument(self, device: int, merged: Ref) -> Ref:
        """A carried tensor's value in the condition."""
        return self._outer.on(device, self.condition).bitcast(merged, self._dtypes[merged])

    def switch(self, device: int, merged: Ref, continues: Ref) -> Ref:
        switch = self._outer.on(device, self.condition).op("Switch", merged, continues)
        switch.node.scope = self.body
        return switch

    def argument(self, device: int, switch: Ref) -> Ref:
        """A carried tensor's value in the body."""
        body = self._outer.on(device, self.body)
        return body.bitcast(body.op("Identity", Ref(switch.node, 1)), self._dtype_of(switch))

    def feed_back(self, device: int, merged: Ref, result: Ref) -> DeviceNode:
        """Carries a result of the body to the next iteration. Returns the NextIteration."""
        body = self._outer.on(device, self.body)
        back_edge = body.op("NextIteration", body.as_integers(result))
        merged.node.inputs[1] = back_edge
        self._iteration_end.controls.append(back_edge.node)
        return back_edge.node

    def exit(self, device: int, switch: Ref) -> Ref:
        """A carried tensor's value after the loop."""
        result = self._outer.on(device, self.body).op("Exit", switch)
        result.node.scope = self._outer.scope
        result.node.follows = [self._iteration_end]
        return self._outer.on(device).bitcast(result, self._dtype_of(switch))

    def _dtype_of(self, switch: Ref) -> DType:
        return self._dtypes[switch.node.inputs[0]]

    def _new_scope(self) -> Scope:
        """A scope in the frame, which tensors from outside enter as loop invariants."""
        scope = Scope(self._outer.scope)
        scope.capture = functools.partial(self._enter, scope, is_constant=True)
        return scope

    def _enter(self, scope: Scope, ref: Ref, device: int, is_constant: bool) -> Ref:
        entered = self._outer.on(device).op(
            "Enter",
            ref,
            frame_name=self._name,
            is_constant=is_constant,
            parallel_iterations=self._parallel_iterations,
        )
        entered.node.scope = scope
        return entered


# Emits one iteration, given its int32 number and the carried tensors. Returns their new values.
EmitIteration = Callable[[Emitter, Ref, Sequence[Ref]], Sequence[Ref]]


def counted_loop(
    outer: Emitter, count: Ref, initial: Sequence[Ref], emit_iteration: EmitIteration
) -> list[Ref]:
    """Runs `count` iterations on one device, each only once the one before has ended entirely.

    Returns the last values of the carried tensors. The loop starts once `count` is computed.
    """
    device = outer.device
    frame = Frame(outer, parallel_iterations=1)
    zero = outer.op("Sub", count, count)
    merges = [frame.merge(device, ref) for ref in (zero, *initial)]
    frame.condition.pivots = {outer.real_device: merges[0].node}
    condition = outer.on(device, frame.condition)
    continues = condition.op("LoopCond", condition.op("Less", merges[0], count))
    switches = [frame.switch(device, merged, continues) for merged in merges]

    number, *carried = (frame.argument(device, switch) for switch in switches)
    frame.body.pivots = {outer.real_device: number.node}
    body = outer.on(device, frame.body)
    results = [body.op("AddV2", number, 1), *emit_iteration(body, number, carried)]
    for merged, result in zip(merges, results, strict=True):
        frame.feed_back(device, merged, result)
    return [frame.exit(device, switch) for switch in switches[1:]]
