"""The builder that adds nodes to one device, and the graph that collects all devices' nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from dtx.emit.nodes import HOST, NO_FAILURE, DeviceNode, Ref, Scope, constant_key, device_prefix
from dtx.emit.opdefs import LACKS_QUANTIZED_KERNELS, type_op
from dtx.ir import QUANTIZED, DType, Names, Node, Requirement, dims
from dtx.ir.dims import Atom, Call, Dim, Expr, Symbol
from dtx.ir.requirements import SHOWN
from dtx.sharding import IndexRun, Mesh

# A tensor, or static or symbolic integers that become one.
Operand: TypeAlias = Ref | Dim | Sequence[Dim] | Sequence[Sequence[Dim]]

# Slice and StridedSlice take no more dimensions than this.
_MAX_SLICE_RANK = 8
# Constants of up to this many elements are reused within a scope.
_MAX_CACHED_ELEMENTS = 64


class DeviceGraph:
    """The nodes of all devices and of the host, in the order in which they were added."""

    def __init__(self, mesh: Mesh, has_writes: bool = False, on_gpus: bool = False) -> None:
        self.mesh = mesh
        self.on_gpus = on_gpus
        # Whether calls change variables, in which case reads must keep their order.
        self.has_writes = has_writes
        self.nodes: list[DeviceNode] = []
        self.names = Names()
        self.top = Scope()
        # Nodes that are kept for validation, although no signature needs them.
        self.kept_for_validation: list[DeviceNode] = []
        # The nodes that compute symbolic sizes.
        self.size_nodes: set[DeviceNode] = set()
        # The nodes whose results depend only on the sizes of the signature's inputs.
        self.input_size_nodes: set[DeviceNode] = set()
        # The body of the loop over tiles that is being lowered, if there is one.
        self.tile_scope: Scope | None = None
        # The results of `Emitter.shifted`, each with the amount that was added to its operand.
        self.shifts: dict[Ref, Dim] = {}

        # Lowering sets these two anew for each signature. The first emits the nodes that read a
        # symbol's value at run time. The second has the host's answer to each IsFetched op.
        self.read_symbol: Callable[[Symbol, Emitter], Ref]
        self.is_fetched: Mapping[Node, Ref] = {}


@dataclass
class Emitter:
    """Adds nodes to one device, in one scope. They are named after the model's op that they serve.

    Micro-batches are an extra mesh axis, so `device` numbers a pair of a micro-batch and a real
    device. Nodes and scopes know only the `real_device` device.
    """

    graph: DeviceGraph
    device: int
    scope: Scope
    name: str
    # The control inputs that `stateful` gives to ops with side effects.
    after: Sequence[DeviceNode] = ()
    # The nodes with side effects that this emitter has added, in order.
    effects: list[DeviceNode] = field(default_factory=list)

    @property
    def mesh(self) -> Mesh:
        return self.graph.mesh

    @property
    def real_device(self) -> int:
        """The number of the physical device, or `HOST`."""
        return HOST if self.device == HOST else self.mesh.physical_device(self.device)

    def on(self, device: int, scope: Scope | None = None) -> Emitter:
        """An emitter of the same name for another device, and optionally another scope."""
        return Emitter(self.graph, device, scope or self.scope, self.name)

    def at_producer_of(self, ref: Ref, scope: Scope | None = None) -> Emitter:
        """An emitter for the device and the micro-batch that produce a tensor."""
        return self.on(ref.device + ref.node.micro_batch * self.mesh.physical.devices, scope)

    # Adding nodes

    def node(
        self,
        op: str,
        inputs: Sequence[Ref],
        attrs: Mapping[str, Any],
        dtypes: Sequence[DType],
        name: str = "",
    ) -> DeviceNode:
        """Adds a node of any op, with exactly these attributes and result types."""
        device = self.real_device
        captured = [self.capture(ref) for ref in inputs]
        local_name = name or f"{self.name}/{op}"
        node = DeviceNode(
            name=self.graph.names.unique(f"{device_prefix(device)}/{local_name}"),
            op=op,
            device=device,
            inputs=captured,
            attrs=dict(attrs),
            dtypes=list(dtypes),
            scope=self.scope,
            micro_batch=(self.device - device) // self.graph.mesh.physical.devices,
        )
        if not any(ref.node.scope is self.scope for ref in inputs):
            node.controls += self.scope.pivot(device)
        self.graph.nodes.append(node)
        return node

    def typed_node(self, op: str, *operands: Operand, **attrs: Any) -> DeviceNode:
        """Adds an op that `opdefs` lists. Its type attributes are derived from the operands."""
        inputs = [
            operand if isinstance(operand, Ref) else self.ints(operand) for operand in operands
        ]
        all_attrs, dtypes = type_op(op, [ref.dtype for ref in inputs], attrs)
        return self.node(op, inputs, all_attrs, dtypes)

    def op(self, op: str, *operands: Operand, **attrs: Any) -> Ref:
        """Adds an op as `ops` does, and returns its first result."""
        return self.ops(op, *operands, **attrs)[0]

    def ops(self, op: str, *operands: Operand, **attrs: Any) -> list[Ref]:
        """Adds an op as `typed_node` does, and returns all its results.

        An op that lacks a kernel for a quantised operand moves its bits as plain integers.
        """
        if op in LACKS_QUANTIZED_KERNELS and (dtype := _quantized_type(operands)):
            plain = [self.as_integers(each) if isinstance(each, Ref) else each for each in operands]
            return [self.bitcast(ref, dtype) for ref in self.ops(op, *plain, **attrs)]
        node = self.typed_node(op, *operands, **attrs)
        return [Ref(node, slot) for slot in range(len(node.dtypes))]

    def stateful(self, node: DeviceNode) -> DeviceNode:
        """Records a node as a side effect, and orders it after the earlier ones."""
        node.controls += [*self.after, *self.effects[-1:], *self.scope.pivot(self.real_device)]
        self.effects.append(node)
        return node

    def cached(self, key: Hashable, build: Callable[[Emitter], Ref]) -> Ref:
        """Builds a pure tensor once for each real device and scope, and reuses it afterwards."""
        cache = self.scope.cache
        if (self.real_device, key) not in cache:
            cache[self.real_device, key] = build(self)
        return cache[self.real_device, key]

    def capture(self, ref: Ref) -> Ref:
        """Brings a tensor of an enclosing scope into this one. Others are returned unchanged."""
        scope = self.scope
        if ref.node.scope is scope:
            return ref
        if scope.is_function and ref.node.is_constant:
            return self.constant(ref.node.attrs["value"], ref.dtype)
        if (ref, self.real_device) not in scope.captured:
            assert scope.parent and scope.capture, f"{ref.name} is used outside its loop or branch"
            outer = self.on(self.device, scope.parent)
            # The tensor is received first, since TensorFlow would move a Switch to its operand's
            # device, and send the predicate there.
            in_parent = outer.capture(outer.received(ref))
            scope.captured[ref, self.real_device] = scope.capture(in_parent, self.real_device)
        return scope.captured[ref, self.real_device]

    def received(self, ref: Ref) -> Ref:
        """The tensor on this device. If it lies on another, an Identity makes it travel here."""
        return ref if ref.device == self.real_device else self.op("Identity", ref)

    # Constants and symbolic sizes

    def constant(self, value: Any, dtype: DType) -> Ref:
        array = np.asarray(value, dtype.numpy)

        def build(emitter: Emitter) -> Ref:
            return Ref(emitter.node("Const", [], {"value": array, "dtype": dtype}, [dtype]))

        if array.size > _MAX_CACHED_ELEMENTS:
            return build(self)
        return self.cached(constant_key(array, dtype), build)

    def ints(self, values: Any, dtype: DType | None = None) -> Ref:
        """An integer tensor of nested sizes. Those that are symbolic are computed at run time."""
        array = np.array(values, object)
        items = list(array.flat)
        int_type = dtype or _index_type(items)
        if not any(isinstance(item, Expr) for item in items):
            return self.constant(array, int_type)

        def build(emitter: Emitter) -> Ref:
            if int_type != DType.int64:
                # An intermediate result may not fit a narrower type.
                return emitter.cast(emitter.ints(array, DType.int64), int_type)
            if array.ndim == 0:
                return emitter._polynomial(items[0])
            return emitter.op("Pack", *(emitter.ints(row, int_type) for row in array))

        return self.from_sizes((array.shape, *items, int_type), items, build)

    def number(self, dim: Dim, dtype: DType) -> Ref:
        """A size as a scalar of any type."""
        if isinstance(dim, int):
            return self.constant(dim, dtype)
        return self.cast(self.ints(dim, DType.int64), dtype)

    def from_sizes(
        self, key: Hashable, sizes: Sequence[Dim], build: Callable[[Emitter], Ref]
    ) -> Ref:
        """Builds, once, a tensor that depends only on these sizes."""
        start = len(self.graph.nodes)
        ref = self.on(self.device, self._scope_of(sizes)).cached(key, build)
        added = self.graph.nodes[start:]
        self.graph.size_nodes.update(added)
        if dims.from_inputs(sizes):
            self.graph.input_size_nodes.update(added)
        return ref

    def has_computed(self, symbol: Symbol) -> bool:
        """Whether `ints` would find a symbol's value among what it has built."""
        scope = self._scope_of([symbol.dim])
        return (self.real_device, ((), symbol.dim, DType.int64)) in scope.cache

    def _scope_of(self, sizes: Sequence[Dim]) -> Scope:
        """Where sizes are computed: outside all loops and functions, if they follow from inputs.

        Devices differ mostly in how they compute their sizes, so this lets them share functions.
        """
        if dims.from_inputs(sizes):
            return self.graph.top
        # In a guard's function, a GPU would compute a tile's sizes itself, and wait for each. On a
        # CPU they stay there, since oneDNN then fuses a Pad with the convolution after it.
        is_from_tile = all(symbol.kind in ("input", "tile") for symbol in dims.symbols(sizes))
        if is_from_tile and self.graph.tile_scope and self.graph.on_gpus:
            return self.graph.tile_scope
        return self.scope

    def _polynomial(self, size: Expr) -> Ref:
        terms = [self._term(atoms, scale) for atoms, scale in size.terms]
        return self.fold("AddV2", terms)

    def _term(self, atoms: Sequence[Atom], scale: int) -> Ref:
        factors = [self.cached(atom, functools.partial(Emitter._atom, atom=atom)) for atom in atoms]
        if scale != 1 or not atoms:
            wrapped_to_int64 = (scale + 2**63) % 2**64 - 2**63
            factors.append(self.constant(wrapped_to_int64, DType.int64))
        return self.fold("Mul", factors)

    def _atom(self, atom: Atom) -> Ref:
        if isinstance(atom, Symbol):
            return self.cast(self.graph.read_symbol(atom, self), DType.int64)
        assert isinstance(atom, Call)
        int64 = functools.partial(self.ints, dtype=DType.int64)
        left = int64(atom.left)
        right = int64(atom.right)
        if atom.function == "broadcast":
            return self.op("SelectV2", self.op("Equal", left, int64(1)), right, left)
        if atom.function == "min":
            return self.op("Minimum", left, right)
        if atom.function == "max":
            return self.op("Maximum", left, right)
        if dims.at_most(1, atom.right):
            return self.op("FloorDiv", left, right)
        # A size divided by zero is zero, but FloorDiv would fail.
        is_zero = self.op("Equal", right, int64(0))
        divisor = self.op("SelectV2", is_zero, int64(1), right)
        quotient = self.op("FloorDiv", left, divisor)
        return self.op("SelectV2", is_zero, int64(0), quotient)

    # Common operations

    def cast(self, ref: Ref, dtype: DType) -> Ref:
        return ref if ref.dtype == dtype else self.op("Cast", ref, DstT=dtype)

    def bitcast(self, ref: Ref, dtype: DType) -> Ref:
        return ref if ref.dtype == dtype else self.op("Bitcast", ref, type=dtype)

    def as_integers(self, ref: Ref) -> Ref:
        """A quantised tensor's bits as plain integers. Any other tensor is returned as it is."""
        return self.bitcast(ref, DType[ref.dtype.numpy.name]) if ref.dtype in QUANTIZED else ref

    def fold(self, op: str, refs: Sequence[Ref]) -> Ref:
        """Combines one or more tensors with a binary op, from left to right."""
        return functools.reduce(functools.partial(self.op, op), refs)

    def length(self, ref: Ref) -> Ref:
        """The size of a tensor's first dimension, as an int64 scalar."""
        return self.op("GatherV2", self.op("Shape", ref, out_type=DType.int64), 0, 0)

    def fill(self, shape: Sequence[Dim], value: Any, dtype: DType) -> Ref:
        """A tensor filled with `value`, or with empty strings if that is its type."""
        if 0 in shape and all(isinstance(size, int) for size in shape):
            return self.constant(np.empty(shape, dtype.numpy), dtype)
        element = self.constant(b"" if dtype == DType.string else value, dtype)
        return self.op("Fill", shape, element)

    def concat(self, refs: Sequence[Ref], dim: int) -> Ref:
        return refs[0] if len(refs) == 1 else self.op("ConcatV2", *refs, dim)

    def split(self, ref: Ref, sizes: Sequence[Dim], dim: int = 0) -> list[Ref]:
        return self.ops("SplitV", ref, self.ints(sizes, DType.int64), dim, num_split=len(sizes))

    def shifted(self, ref: Ref, amount: Dim) -> Ref:
        """Adds an amount to a tensor of indices, or cancels an earlier shift by its negative.

        The amount is often the start of a block, and finding that can cost an exchange of counts.
        Where two shifts cancel, the exchange becomes dead code.
        """
        if amount == 0:
            return ref
        unshifted = self._without_shift(ref, -amount)
        if unshifted is not None:
            return unshifted
        result = self.op("AddV2", ref, self.ints(amount, ref.dtype))
        self.graph.shifts[result] = amount
        return result

    def _without_shift(self, ref: Ref, amount: Dim) -> Ref | None:
        """Rebuilds `ref` without an earlier shift by `amount`. Returns None if there is none."""
        node = ref.node
        if node.device != self.real_device or node.scope is not self.scope or node.controls:
            return None
        if self.graph.shifts.get(ref) == amount:
            return node.inputs[0]
        if node.op not in ("Identity", "Reshape", "Squeeze"):
            return None
        operand = self._without_shift(node.inputs[0], amount)
        if operand is None:
            return None
        attrs = node.without_annotations().attrs
        return Ref(self.node(node.op, [operand, *node.inputs[1:]], attrs, node.dtypes))

    def select(self, ref: Ref, rank: int, runs: Mapping[int, IndexRun]) -> Ref:
        """Slices a run of local indices from each dimension in `runs`. The others are kept."""
        if not runs:
            return ref
        if rank > _MAX_SLICE_RANK:
            for dim, run in runs.items():
                ref = self._select_along(ref, dim, run)
            return ref

        starts: list[Dim] = [0] * rank
        sizes: list[Dim] = [-1] * rank
        for dim, run in runs.items():
            starts[dim], sizes[dim] = _enclosing_range(run)
        dtype = _index_type([*starts, *sizes])
        ref = self.op("Slice", ref, self.ints(starts, dtype), self.ints(sizes, dtype))

        steps = [runs[dim].step if dim in runs else 1 for dim in range(rank)]
        if set(steps) == {1}:
            return ref
        zeros = [0] * rank
        all_dims = (1 << rank) - 1
        return self.op(
            "StridedSlice", ref, zeros, zeros, steps, begin_mask=all_dims, end_mask=all_dims
        )

    def _select_along(self, ref: Ref, dim: int, run: IndexRun) -> Ref:
        """Slices one dimension with ops that take any rank."""
        if run.step != 1:
            return self.op("GatherV2", ref, self.op("Range", run.start, run.stop, run.step), dim)
        start, size = _enclosing_range(run)
        _, selected, _ = self.split(ref, [start, size, -1], dim)
        return selected

    # Run-time checks

    def checked(self, ref: Ref, holds: Ref, message: str) -> Ref:
        """A copy of `ref` that waits for an assertion that every element of `holds` is true."""
        all_hold = self.op("All", self.op("Reshape", holds, [-1]), 0)
        result = self.op("Identity", ref)
        result.node.controls.append(self.assertion(all_hold, message))
        return result

    def require(self, requirements: Sequence[Requirement]) -> list[DeviceNode]:
        """Asserts requirements on sizes, and returns the last assertion, if there is one.

        Each assertion waits for the one before, so that a failure names the first cause.
        """
        previous: list[DeviceNode] = []
        for requirement in requirements:
            slack = self.ints(requirement.slack, DType.int64)
            shown = [self.ints(size, DType.int64) for size in requirement.shown]
            holds = self.op("GreaterEqual", slack, self.ints(0, DType.int64))
            self.graph.size_nodes.add(holds.node)
            check = self.assertion(holds, requirement.message(), shown)
            check.controls += previous
            previous = [check]
        return previous

    def assertion(self, holds: Ref, message: str, shown: Sequence[Ref] = ()) -> DeviceNode:
        """Fails the call, with the message and the tensors `shown`, unless a scalar is true.

        In a scope that defers its failures, this only records a code for the message.
        """
        if failures := self.scope.failures:
            code = failures.messages.setdefault(message.removesuffix(SHOWN), len(failures.messages))
            outcome = self.op("SelectV2", holds, NO_FAILURE, code)
            failures.codes[self.real_device].append(outcome)
            return outcome.node
        data = [self.constant(message.encode(errors="replace"), DType.string), *shown]
        attrs = {"T": [ref.dtype for ref in data], "summarize": 8}
        return self.node("Assert", [holds, *data], attrs, [])


def _index_type(values: Sequence[Dim]) -> DType:
    """int32, unless a static value needs int64."""
    is_wide = any(isinstance(value, int) and abs(value) >= 2**31 for value in values)
    return DType.int64 if is_wide else DType.int32


def _quantized_type(operands: Sequence[Operand]) -> DType | None:
    dtypes = (operand.dtype for operand in operands if isinstance(operand, Ref))
    return next((dtype for dtype in dtypes if dtype in QUANTIZED), None)


def _enclosing_range(run: IndexRun) -> tuple[Dim, Dim]:
    """The start and the size of the smallest contiguous range that contains a run."""
    lowest = run.start if run.step > 0 else run.start + (run.count - 1) * run.step
    # An empty run starts at 0, since Slice refuses one that starts out of range.
    start = lowest * dims.minimum(run.count, 1)
    if abs(run.step) == 1:
        return start, run.count
    return start, dims.maximum((run.count - 1) * abs(run.step) + 1, 0)
