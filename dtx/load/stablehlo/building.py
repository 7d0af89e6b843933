"""Writing a module's ops as nodes of the IR."""

import contextlib
from collections import ChainMap
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from dtx.ir import DType, Effect, Graph, Node, RawAttr, Value, constant_node
from dtx.load.stablehlo import isolating
from dtx.load.stablehlo.reading import Block, Module, Op, Tensor
from dtx.load.stablehlo.scalars import as_function
from dtx.tf import protos
from dtx.tf.ops.catalog import core_op
from dtx.tf.ops.xla import ELEMENTWISE

_SMALL = 64  # elements; equal constants up to this size are one
Operand: TypeAlias = Value | int | Sequence[int] | Sequence[Sequence[int]]


class NotCovered(Exception):
    """Raised where this form of an op has no equal among TensorFlow's."""


@dataclass(frozen=True)
class LazyBroadcast:
    """A broadcast that has not been made. StableHLO spells each one out, and most ops that read one need none."""

    base: Value
    dims: tuple[int, ...]  # where the base's dimensions lie
    rank: int
    sizes: Operand


Held: TypeAlias = Value | LazyBroadcast


class Builder:
    def __init__(self, module: Module, translate: Callable[[Op, Block], Graph]) -> None:
        self.module, self.graph, self.scope = module, Graph(), ""
        self._translate = translate
        self.held: dict[Tensor, Held] = {}
        self.functions: dict[str, bytes] = {}
        self._made = ChainMap[Hashable, Node]()  # JAX repeats much, and leaves it to XLA to notice

    @contextlib.contextmanager
    def region(self) -> Iterator[Graph]:
        outer = self.graph, self._made, self.scope
        self.graph, self._made = Graph(), self._made.new_child()
        yield self.graph
        self.graph, self._made, self.scope = outer

    def add(
        self, op: str, inputs: Sequence[Value], attrs: dict[str, Any], results: Sequence[DType]
    ) -> Node:
        node = Node(self.scope + op, op, list(inputs), attrs, compiled=True)
        for dtype in results:
            node.add_output(dtype)
        self.graph.nodes.append(node)
        return node

    def pure(
        self, op: str, inputs: Sequence[Value], attrs: dict[str, Any], results: Sequence[DType]
    ) -> Node:
        """An equal node is used again, unless it is a broadcast: that would tie its users' layouts together."""
        if (key := (op, *inputs, repr(attrs))) not in self._made or op in ("BroadcastTo", "Fill"):
            self._made[key] = self.add(op, inputs, attrs, results)
        return self._made[key]

    def ops(self, op: str, *operands: Operand | tuple[Value, ...], **attrs: Any) -> list[Value]:
        """TensorFlow's op. A list of tensors is given as a tuple, and numbers take the type that the op calls for."""
        info, inputs = core_op(op), list[Value]()
        for arg, operand in zip(info.definition.input_arg, operands, strict=True):
            if arg.number_attr or arg.type_list_attr:
                assert isinstance(operand, tuple)
                values = [each for each in operand if isinstance(each, Value)]
            else:
                values = [self.tensor(operand, attrs.get(arg.type_attr, DType.int32))]  # type: ignore[arg-type]
            dtypes = [value.dtype for value in values]
            found = {
                arg.type_attr: dtypes[0],
                arg.number_attr: len(dtypes),
                arg.type_list_attr: dtypes,
            }
            attrs |= {key: each for key, each in found.items() if key}
            inputs += values
        attrs = info.defaults | attrs
        return self.pure(op, inputs, attrs, [dtype for _, dtype in info.results(attrs)]).outputs

    def op(self, op: str, *operands: Operand | tuple[Value, ...], **attrs: Any) -> Value:
        return self.ops(op, *operands, **attrs)[0]

    def tensor(self, operand: Operand, dtype: DType) -> Value:
        return operand if isinstance(operand, Value) else self.constant(operand, dtype)

    def constant(self, elements: Any, dtype: DType) -> Value:
        array = np.asarray(elements, dtype.numpy)
        key = (dtype, array.shape, array.tobytes()) if array.size <= _SMALL else object()
        if key not in self._made:
            self._made[key] = constant_node(f"{self.scope}Const", array, dtype)
            self._made[key].compiled = True
            self.graph.nodes.append(self._made[key])
        return self._made[key].outputs[0]

    def cast(self, value: Value, dtype: DType) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, DstT=dtype)

    def aligned(self, tensor: Tensor) -> Value:
        """In a shape from which TensorFlow's own broadcasting gives it."""
        if isinstance(held := self.held[tensor], Value):
            return held
        value, dims = held.base, sorted(held.dims)
        if dims != list(held.dims):
            value = self.op("Transpose", value, [held.dims.index(dim) for dim in dims])
        for dim in range(dims[0], held.rank) if dims else ():
            value = value if dim in dims else self.op("ExpandDims", value, dim - dims[0])
        return value

    def full(self, tensor: Tensor) -> Value:
        value, held = self.aligned(tensor), self.held[tensor]
        if isinstance(held, Value) or not held.rank:
            return value
        if not held.dims:
            return self.op("Fill", held.sizes, value)
        for _ in range(min(held.dims)):
            value = self.op("ExpandDims", value, 0)
        return self.op("BroadcastTo", value, held.sizes)

    def operands(self, op: Op) -> list[Value]:
        return [self.full(tensor) for tensor in op.operands]

    def indices(self, *tensors: Tensor) -> list[Value]:
        """In one type that TensorFlow's ops take indices in."""
        dtypes = {tensor.dtype for tensor in tensors}
        if DType.uint64 in dtypes:
            raise NotCovered
        dtype = DType.int64 if dtypes & {DType.int64, DType.uint32} else DType.int32
        return [self.cast(self.full(tensor), dtype) for tensor in tensors]

    def function(self, op: Op) -> RawAttr:
        """The op's reducer or comparator, as an attribute of one of TensorFlow's XLA ops."""
        if (function := as_function(self._translate(op, op.blocks[0]))) is None:
            raise NotCovered
        self.functions[name := function.signature.name] = function.SerializeToString(
            deterministic=True
        )
        return RawAttr(protos.AttrValue(func={"name": name}).SerializeToString(), (name,))

    def call(
        self,
        op: Op,
        serialized: bytes,
        inputs: Sequence[Value],
        notes: dict[str, Any],
        effect: Effect = Effect.NONE,
    ) -> list[Value]:
        """A small module in the op's place. The rule of XlaCallModule reads the notes."""
        attrs = isolating.call_attrs(
            serialized, [each.dtype for each in inputs], op.results, ELEMENTWISE in notes
        )
        attrs = core_op("XlaCallModule").defaults | attrs | notes
        node = (self.add if effect else self.pure)("XlaCallModule", inputs, attrs, attrs["Tout"])
        node.effect = effect
        return node.outputs
