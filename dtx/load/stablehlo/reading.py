"""A module as MLIR's bindings read it, with every call inlined, and without tuples and tokens."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from dtx import bounds
from dtx.ir import INDICES, DType
from dtx.load.stablehlo.messages import Unopened

_HEADER = re.compile(rb"ML\xefR.StableHLO_v(\d+\.\d+\.\d+)\0", re.DOTALL)
_SECONDS, _BYTES_A_SECOND = 10, 1 << 20  # parsing that takes longer than this has hung
_MOST_SIZES = 32  # in one tensor, such as the paddings of a window
_TYPES = {
    "i1": DType.bool,
    "bf16": DType.bfloat16,
    "complex<f32>": DType.complex64,
    "complex<f64>": DType.complex128,
    **{f"f{bits}": DType[f"float{bits}"] for bits in (16, 32, 64)},
    **{
        f"{sign}i{bits}": DType[f"{sign}int{bits}"]
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}
# TensorFlow cannot cut or join types of fewer bits, so their values are held in a type that has them all.
_WIDER = {
    **{f"{sign}i{bits}": f"{sign}i8" for sign in ("", "u") for bits in (2, 4)},
    **{
        f"f{form}": "bf16"
        for form in (
            "4E2M1FN",
            "8E3M4",
            "8E4M3",
            "8E4M3FN",
            "8E4M3FNUZ",
            "8E4M3B11FNUZ",
            "8E5M2",
            "8E5M2FNUZ",
        )
    },
}
CONTROL_FLOW = ("while", "case", "if")
CALLS_BACK = "@tf.call_tf_function"
# TensorFlow has these as single ops. Any other composite is replaced by its decomposition.
_KEPT_COMPOSITES, _KEPT_TYPES = (
    ("chlo.top_k", "chlo.erf"),
    ("f16", "bf16", "f32", "f64", "i32", "i64"),
)
_OF_TOKENS = ("create_token", "after_all")
_NESTED_JIT = re.compile(r".*\bp?jit\([^/]*/")


@dataclass(eq=False)
class Tensor:
    type: Any  # MLIR's own
    held_as: str  # MLIR's name of the type that its elements have in the IR
    shape: tuple[int | None, ...]
    maker: Op | None = None
    is_size: bool = False  # a few numbers that follow from shapes and constants

    @property
    def dtype(self) -> DType:
        return _TYPES[self.held_as]

    @property
    def is_narrow(self) -> bool:
        return self.held_as != str(self.type.element_type)

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class Block:
    args: list[Tensor]
    ops: list[Op] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    kind: str  # "add" for stablehlo.add, "@name" for a custom call, and the name of a composite
    name: str
    source: Any  # MLIR's own op
    operands: list[Tensor]
    results: list[Tensor] = field(default_factory=list)
    blocks: list[Block] = field(
        default_factory=list
    )  # its regions, or the functions that a custom call applies
    captured: dict[Any, Tensor] = field(
        default_factory=dict
    )  # the outer values that a reducer or a comparator uses

    def attr(self, name: str) -> Any:
        return attribute(self.source, name)

    def number(self, name: str) -> int:
        return int(self.attr(name).value)

    def numbers(self, name: str, default: Sequence[int] = ()) -> list[int]:
        return list(map(int, default if (attr := self.attr(name)) is None else attr))


@dataclass
class Module:
    source: Any
    version: str  # of StableHLO, for which it was written
    symbols: dict[str, Any]

    @property
    def main(self) -> Any:
        return self.symbols["main"]


@contextlib.contextmanager
def parsed(serialized: bytes) -> Iterator[Module]:
    header = _HEADER.match(serialized)
    version = header[1].decode() if header else stablehlo.get_minimum_version()
    faults: list[str] = []
    with ir.Context() as context, ir.Location.unknown():
        for register in (stablehlo.register_dialect, sdy.register_dialect, chlo.register_dialect):
            register(context)
        mhlo.register_mhlo_dialect(context)
        context.attach_diagnostic_handler(lambda said: not faults.append(said.message))  # type: ignore[func-returns-value]
        faulthandler.dump_traceback_later(_SECONDS + len(serialized) / _BYTES_A_SECOND, exit=True)
        try:
            module = stablehlo.deserialize_portable_artifact(context, serialized)
        except ValueError:
            raise _unreadable(version, faults) from None
        finally:
            faulthandler.cancel_dump_traceback_later()
        symbols = {op.attributes["sym_name"].value: op.operation for op in module.body.operations}
        yield Module(module, version, symbols)


def _unreadable(version: str, faults: Sequence[str]) -> Unopened:
    known = stablehlo.get_current_version()
    if stablehlo.get_smaller_version(version, known) != version:
        return Unopened(
            f"it holds StableHLO {version}, and jaxlib reads up to {known} (pip install -U jaxlib)"
        )
    cause = faults[0].partition("\n")[0][:200] if faults else "it gives no cause"
    return Unopened(f"MLIR cannot read it, so it may be damaged ({cause})")


def attribute(operation: Any, name: str) -> Any:
    return operation.attributes[name] if name in operation.attributes else None  # noqa: SIM401  Only new bindings have `get`.


def body_of(function: Any) -> Any:
    return function.regions[0].blocks[0]


def nested(operation: Any) -> Iterator[Any]:
    """The ops in its regions, at any depth."""
    for block in (block for region in operation.regions for block in region.blocks):
        for inner in block.operations:
            yield inner.operation
            yield from nested(inner.operation)


def is_token(value: Any) -> bool:
    return str(value.type) == "!stablehlo.token"


def tensor_of(value: Any, maker: Op | None = None) -> Tensor:
    stated = value.type
    element = (
        str(stated.element_type)
        if isinstance(stated, ir.RankedTensorType) and not stated.encoding
        else ""
    )
    if (held := _WIDER.get(element, element)) not in _TYPES:
        raise Unopened(f"it holds a value of the type {stated}, which TensorFlow's ops do not take")
    shape = tuple(None if size < 0 else size for size in stated.shape)
    tensor = Tensor(stated, held, shape, maker)
    is_few = None not in shape and stated.rank <= 2 and math.prod(stated.shape) <= _MOST_SIZES
    if maker and not maker.blocks and is_few and tensor.dtype in (*INDICES, DType.bool):
        tensor.is_size = maker.kind == "get_dimension_size" or all(
            each.is_size for each in maker.operands
        )
    return tensor


def _kind(operation: Any) -> str:
    kind: str = operation.name.removeprefix("stablehlo.")
    if kind == "custom_call":
        return f"@{operation.attributes['call_target_name'].value}"
    if kind == "composite" and (name := operation.attributes["name"].value) in _KEPT_COMPOSITES:
        return name if str(operation.operands[0].type.element_type) in _KEPT_TYPES else kind
    return kind


def _callee(operation: Any) -> str | None:
    key = {"func.call": "callee", "composite": "decomposition"}.get(_kind(operation))
    return operation.attributes[key].value if key else None


def _name(location: Any, kind: str) -> list[str]:
    """JAX names an op by the scopes since the last `jit`, which are the layers, and its primitive."""
    # Older bindings have one class for all kinds of location.
    is_named = (
        location.is_a_name() if hasattr(location, "is_a_name") else isinstance(location, ir.NameLoc)
    )
    named = location.name_str if is_named else ""
    parts = _NESTED_JIT.sub("", named.partition("[")[0]).split("/")
    plain = [
        re.sub(r"[^\w.-]+", "_", part, flags=re.ASCII).strip("_-")
        for part in parts
        if "->" not in part
    ]
    return [*filter(None, plain)] or [
        re.sub(r"\W+", "", kind.rpartition(".")[2], flags=re.ASCII) or "op"
    ]


class Inliner:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._size = functools.cache(self._size_of)

    def main(self) -> Block:
        if self._size("main", 0) > bounds.MAX_NODES:
            raise Unopened(f"it has over {bounds.MAX_NODES:,} ops once its calls are inlined")
        return self._block(body_of(self._module.main), {}, [])

    def _size_of(self, function: str, depth: int) -> int:
        if depth > bounds.MAX_CALL_DEPTH:
            raise Unopened(f"its calls are nested more than {bounds.MAX_CALL_DEPTH} deep")
        callees = map(_callee, nested(self._module.symbols[function]))
        return sum(self._size(callee, depth + 1) if callee else 1 for callee in callees)

    def _block(self, source: Any, meanings: dict[Any, Any], scope: list[str]) -> Block:
        """A value means a tensor, a list for a tuple, or None for a token."""
        meanings |= {arg: None if is_token(arg) else tensor_of(arg) for arg in source.arguments}
        block = Block([meanings[arg] for arg in source.arguments if meanings[arg]])
        block.results = [*filter(None, self._ops(source, meanings, scope, block))]
        return block

    def _ops(
        self, source: Any, meanings: dict[Any, Any], scope: list[str], block: Block
    ) -> list[Any]:
        *operations, last = (each.operation for each in source.operations)
        for operation in operations:
            kind, given = _kind(operation), [meanings[value] for value in operation.operands]
            name = [*scope, *_name(operation.location, kind)]
            if callee := _callee(operation):
                body = body_of(self._module.symbols[callee])
                results = self._ops(
                    body, dict(zip(body.arguments, given, strict=True)), name[:-1], block
                )
            elif kind == "tuple":
                results = [given]
            elif kind == "get_tuple_element":
                results = [given[0][operation.attributes["index"].value]]
            elif kind in _OF_TOKENS:
                results = [None]
            else:
                block.ops.append(op := Op(kind, "/".join(name), operation, [*filter(None, given)]))
                results = self._finish(op, meanings, scope)
            meanings.update(zip(operation.results, results, strict=True))
        return [meanings[value] for value in last.operands]

    def _finish(self, op: Op, meanings: dict[Any, Any], scope: list[str]) -> list[Tensor | None]:
        operation = op.source
        if op.kind not in (*CONTROL_FLOW, CALLS_BACK) and any(
            map(is_token, [*operation.operands, *operation.results])
        ):
            raise Unopened(f"it holds {op.kind}, whose effects must keep their order")
        if op.kind not in CONTROL_FLOW:
            used = (value for inner in nested(operation) for value in inner.operands)
            op.captured = {value: meanings[value] for value in used if value in meanings}
        called = (
            body_of(self._module.symbols[each.value])
            for each in op.attr("called_computations") or ()
        )
        op.blocks = [self._block(region.blocks[0], meanings, scope) for region in operation.regions]
        op.blocks += [self._block(body, {}, scope) for body in called]
        results = [None if is_token(value) else tensor_of(value, op) for value in operation.results]
        op.results = [*filter(None, results)]
        return results
