"""Writing the ops of one device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dtx.emit.nodes import HOST, NO_FAILURE, DeviceNode, Ref, Scope, device_prefix
from dtx.emit.opdefs import type_op
from dtx.ir import DType, Names, Node, Requirement, dims
from dtx.ir.dims import Atom, Call, Dim, Expr, Symbol
from dtx.ir.requirements import SHOWN
from dtx.sharding import Mesh, Run

Operand: TypeAlias = (
    Ref | Dim | Sequence[Dim] | Sequence[Sequence[Dim]]
)  # numbers become integer tensors
_SLICED_RANKS = 8  # Slice and StridedSlice take no more dimensions


def _index_type(values: Sequence[Dim]) -> DType:
    return (
        DType.int64
        if any(isinstance(value, int) and abs(value) >= 2**31 for value in values)
        else DType.int32
    )


class DeviceGraph:
    def __init__(self, mesh: Mesh, has_writes: bool = False) -> None:
        self.mesh = mesh
        self.has_writes = (
            has_writes  # whether calls change variables, so that reads must keep their order
        )
        self.nodes: list[DeviceNode] = []
        self.spare: list[DeviceNode] = []  # kept for validation, though no signature needs them
        self.sizes: set[DeviceNode] = (
            set()
        )  # their results follow from the sizes of the inputs alone
        self.size_arithmetic: set[DeviceNode] = (
            set()
        )  # those, and the ones for sizes that depend on data
        self.shifts: dict[Ref, Dim] = {}  # these are their first operands, plus so much
        self.top = Scope()
        self.read_symbol: Callable[[Symbol, Emitter], Ref]  # set for each signature
        self.is_fetched: Mapping[
            Node, Ref
        ] = {}  # the host's answer to each IsFetched op, also set for each
        self.names = Names()


@dataclass
class Emitter:
    """Adds nodes to one device, in one scope, named after the op of the model that they serve."""

    graph: DeviceGraph
    device: int  # on the mesh with micro-batches. Nodes and scopes know only `real` devices.
    scope: Scope
    name: str
    after: Sequence[DeviceNode] = ()  # control inputs of the ops with effects
    effects: list[DeviceNode] = field(default_factory=list)

    @property
    def mesh(self) -> Mesh:
        return self.graph.mesh

    @property
    def real(self) -> int:
        return self.device if self.device == HOST else self.device % self.graph.mesh.real.devices

    def on(self, device: int, scope: Scope | None = None) -> Emitter:
        return Emitter(self.graph, device, scope or self.scope, self.name)

    def beside(self, ref: Ref, scope: Scope | None = None) -> Emitter:
        """On a tensor's device, for its micro-batch."""
        return self.on(ref.device + ref.node.micro_batch * self.mesh.real.devices, scope)

    def node(
        self,
        op: str,
        inputs: Sequence[Ref],
        attrs: Mapping[str, Any],
        dtypes: Sequence[DType],
        name: str = "",
    ) -> DeviceNode:
        """Add a node exactly as given."""
        admitted, device = [self.admit(ref) for ref in inputs], self.real
        unique = self.graph.names.unique(f"{device_prefix(device)}/{name or f'{self.name}/{op}'}")
        node = DeviceNode(unique, op, device, admitted, dict(attrs), list(dtypes), self.scope)
        node.micro_batch = (self.device - device) // self.graph.mesh.real.devices
        if not any(ref.node.scope is self.scope for ref in inputs):
            node.controls += self.scope.pivot(device)
        self.graph.nodes.append(node)
        return node

    def admit(self, ref: Ref) -> Ref:
        """The tensor as this scope sees it."""
        scope = self.scope
        if ref.node.scope is scope:
            return ref
        if scope.is_function and ref.node.is_constant:
            return self.constant(ref.node.attrs["value"], ref.dtype)
        if (ref, self.real) not in scope.admitted:
            assert scope.parent and scope.admit, f"{ref.name} is used outside its loop or branch"
            around = self.on(self.device, scope.parent)
            # TensorFlow would move a Switch to its operand's device, and send the predicate there.
            outer = around.admit(around.received(ref))
            scope.admitted[ref, self.real] = scope.admit(outer, self.real)
        return scope.admitted[ref, self.real]

    def received(self, ref: Ref) -> Ref:
        """The tensor on this device."""
        return ref if ref.device == self.real else self.op("Identity", ref)

    def stateful(self, node: DeviceNode) -> DeviceNode:
        """Order a node after the effects that precede this step, and record it as one."""
        node.controls += [*self.after, *self.effects[-1:], *self.scope.pivot(self.real)]
        self.effects.append(node)
        return node

    def ops(self, op: str, *operands: Operand, **attrs: Any) -> list[Ref]:
        """Add one of the ops of `opdefs`; its type attributes follow from the operands."""
        node = self.typed(op, *operands, **attrs)
        return [Ref(node, slot) for slot in range(len(node.dtypes))]

    def op(self, op: str, *operands: Operand, **attrs: Any) -> Ref:
        return Ref(self.typed(op, *operands, **attrs))

    def typed(self, op: str, *operands: Operand, **attrs: Any) -> DeviceNode:
        inputs = [
            operand if isinstance(operand, Ref) else self.ints(operand) for operand in operands
        ]
        return self.node(op, inputs, *type_op(op, [ref.dtype for ref in inputs], attrs))

    def constant(self, value: Any, dtype: DType) -> Ref:
        array = np.asarray(value, dtype.numpy)

        def make(at: Emitter) -> Ref:
            return Ref(at.node("Const", [], {"value": array, "dtype": dtype}, [dtype]))

        if array.size > 64:
            return make(self)
        return self.shared(
            (dtype, array.shape, tuple(array.flat) if array.dtype == object else array.tobytes()),
            make,
        )

    def ints(self, values: Any, dtype: DType | None = None) -> Ref:
        """An integer tensor, computed at run time where its elements are dynamic."""
        array = np.array(values, object)
        items = list(array.flat)
        dtype = dtype or _index_type(items)
        if not any(isinstance(item, Expr) for item in items):
            return self.constant(array, dtype)
        key = (array.shape, *items, dtype)
        if dtype != DType.int64:  # A step on the way to a size may not fit a narrower type.
            return self.of_sizes(key, items, lambda at: at.cast(at.ints(array, DType.int64), dtype))
        if array.ndim == 0:
            return self.of_sizes(key, items, lambda at: at._polynomial(items[0]))
        return self.of_sizes(
            key, items, lambda at: at.op("Pack", *(at.ints(row, dtype) for row in array))
        )

    def of_sizes(self, key: Hashable, sizes: Sequence[Dim], make: Callable[[Emitter], Ref]) -> Ref:
        """A tensor that follows from these sizes, made once. That is outside all loops and functions where it can be,
        since devices work out their sizes in different ways, and are otherwise alike.
        """
        is_from_inputs, start = dims.from_inputs(sizes), len(self.graph.nodes)
        ref = (self.on(self.device, self.graph.top) if is_from_inputs else self).shared(key, make)
        self.graph.size_arithmetic.update(self.graph.nodes[start:])
        if is_from_inputs:
            self.graph.sizes.update(self.graph.nodes[start:])
        return ref

    def cast(self, ref: Ref, dtype: DType) -> Ref:
        return ref if ref.dtype == dtype else self.op("Cast", ref, DstT=dtype)

    def shifted(self, ref: Ref, amount: Dim) -> Ref:
        """Indices plus an amount. A block's start costs an exchange of counts, unless it is only taken off again."""
        if amount == 0:
            return ref
        if (undone := self._unshifted(ref, -amount)) is not None:
            return undone
        result = self.op("AddV2", ref, self.ints(amount, ref.dtype))
        self.graph.shifts[result] = amount
        return result

    def _unshifted(self, ref: Ref, amount: Dim) -> Ref | None:
        node = ref.node
        if node.device != self.real or node.scope is not self.scope or node.controls:
            return None
        if self.graph.shifts.get(ref) == amount:
            return node.inputs[0]
        if node.op in ("Identity", "Reshape", "Squeeze") and (
            inner := self._unshifted(node.inputs[0], amount)
        ):
            return Ref(
                self.node(node.op, [inner, *node.inputs[1:]], node.bare_copy().attrs, node.dtypes)
            )
        return None

    def length(self, ref: Ref) -> Ref:
        """Of the first dimension, as an int64."""
        return self.op("GatherV2", self.op("Shape", ref, out_type=DType.int64), 0, 0)

    def number(self, dim: Dim, dtype: DType) -> Ref:
        """A size as a scalar of any type."""
        return (
            self.constant(dim, dtype)
            if isinstance(dim, int)
            else self.cast(self.ints(dim, DType.int64), dtype)
        )

    def fill(self, shape: Sequence[Dim], value: Any, dtype: DType) -> Ref:
        if 0 in shape and all(isinstance(size, int) for size in shape):
            return self.constant(np.empty(shape, dtype.numpy), dtype)
        return self.op("Fill", shape, self.constant(b"" if dtype == DType.string else value, dtype))

    def concat(self, refs: Sequence[Ref], dim: int) -> Ref:
        return refs[0] if len(refs) == 1 else self.op("ConcatV2", *refs, dim)

    def split(self, ref: Ref, sizes: Sequence[Dim], dim: int = 0) -> list[Ref]:
        return self.ops("SplitV", ref, self.ints(sizes, DType.int64), dim, num_split=len(sizes))

    def select(self, ref: Ref, rank: int, runs: Mapping[int, Run]) -> Ref:
        """The elements at these local indices; the other dimensions stay whole."""
        if not runs:
            return ref
        if rank > _SLICED_RANKS:
            return functools.reduce(
                lambda part, dim: self._select_along(part, dim, runs[dim]), runs, ref
            )
        starts: list[Dim] = [0] * rank
        sizes: list[Dim] = [-1] * rank
        for dim, run in runs.items():
            lowest = run.start if run.step > 0 else run.start + (run.count - 1) * run.step
            # Slice refuses an empty run that starts out of range.
            starts[dim] = lowest * dims.minimum(run.count, 1)
            sizes[dim] = (
                run.count
                if abs(run.step) == 1
                else dims.maximum((run.count - 1) * abs(run.step) + 1, 0)
            )
        index = _index_type([*starts, *sizes])
        ref = self.op("Slice", ref, self.ints(starts, index), self.ints(sizes, index))
        steps = [runs[dim].step if dim in runs else 1 for dim in range(rank)]
        if set(steps) == {1}:
            return ref
        everything = (1 << rank) - 1
        return self.op(
            "StridedSlice",
            ref,
            [0] * rank,
            [0] * rank,
            steps,
            begin_mask=everything,
            end_mask=everything,
        )

    def _select_along(self, ref: Ref, dim: int, run: Run) -> Ref:
        if run.step != 1:
            return self.op("GatherV2", ref, self.op("Range", run.start, run.stop, run.step), dim)
        return self.split(ref, [run.start * dims.minimum(run.count, 1), run.count, -1], dim)[1]

    def checked(self, ref: Ref, holds: Ref, message: str) -> Ref:
        """`ref`, once every element of `holds` is known to be true."""
        everywhere = self.op("All", self.op("Reshape", holds, [-1]), 0)
        result = self.op("Identity", ref)
        result.node.controls.append(self.assertion(everywhere, message, ()))
        return result

    def require(self, requirements: Sequence[Requirement]) -> list[DeviceNode]:
        """Check them one after another, so that a failure names the first cause. Returns what to wait for."""
        after: list[DeviceNode] = []
        for each in requirements:
            slack, *shown = (self.ints(number, DType.int64) for number in (each.slack, *each.shown))
            holds = self.op("GreaterEqual", slack, self.ints(0, DType.int64))
            self.graph.size_arithmetic.add(holds.node)
            check = self.assertion(holds, each.message(), shown)
            check.controls += after
            after = [check]
        return after

    def assertion(self, holds: Ref, message: str, shown: Sequence[Ref]) -> DeviceNode:
        if failures := self.scope.failures:
            code = failures.messages.setdefault(message.removesuffix(SHOWN), len(failures.messages))
            failures.codes[self.real].append(failed := self.op("SelectV2", holds, NO_FAILURE, code))
            return failed.node
        data = [self.constant(message.encode(errors="replace"), DType.string), *shown]
        return self.node(
            "Assert", [holds, *data], {"T": [ref.dtype for ref in data], "summarize": 8}, []
        )

    def shared(self, key: Hashable, make: Callable[[Emitter], Ref]) -> Ref:
        """Made once on this device, in this scope."""
        known = self.scope.shared
        if (self.real, key) not in known:
            known[self.real, key] = make(self)
        return known[self.real, key]  # type: ignore[no-any-return]

    def _polynomial(self, dim: Expr) -> Ref:
        def term(atoms: Sequence[Atom], scale: int) -> Ref:
            factors = [
                self.shared(atom, functools.partial(Emitter._atom, atom=atom)) for atom in atoms
            ]
            wrapped = (scale + 2**63) % 2**64 - 2**63
            factors += [self.constant(wrapped, DType.int64)] if scale != 1 or not atoms else []
            return functools.reduce(functools.partial(self.op, "Mul"), factors)

        return functools.reduce(
            functools.partial(self.op, "AddV2"), [term(*each) for each in dim.terms]
        )

    def _atom(self, atom: Atom) -> Ref:
        if isinstance(atom, Symbol):
            return self.cast(self.graph.read_symbol(atom, self), DType.int64)
        assert isinstance(atom, Call)
        number = functools.partial(self.ints, dtype=DType.int64)
        left, right = number(atom.left), number(atom.right)
        if atom.function == "broadcast":
            return self.op("SelectV2", self.op("Equal", left, number(1)), right, left)
        if atom.function != "div":
            return self.op("Minimum" if atom.function == "min" else "Maximum", left, right)
        if dims.at_most(1, atom.right):
            return self.op("FloorDiv", left, right)
        is_zero = self.op("Equal", right, number(0))
        quotient = self.op("FloorDiv", left, self.op("SelectV2", is_zero, number(1), right))
        return self.op("SelectV2", is_zero, number(0), quotient)
