"""Small modules that hold one op, and so mean exactly what it meant in the original."""

import functools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from dtx.ir import DType, ShapeAttr
from dtx.load.stablehlo.reading import Module, Op, Tensor, attribute, nested

_CONVENTION = 9  # the version of the XlaCallModule op; every TensorFlow that dtx supports has it
_SHARDINGS = ("sdy.sharding", "mhlo.sharding")


def is_constant(tensor: Tensor) -> bool:
    return tensor.maker is not None and tensor.maker.kind == "constant"


def call_attrs(
    serialized: bytes,
    operands: Sequence[DType],
    results: Sequence[Tensor],
    is_resizable: bool = False,
) -> dict[str, Any]:
    """Of the op that runs a small module. It is tied to no platform: a custom call that is unknown fails by itself."""
    return {
        "module": serialized.decode("utf-8", "surrogateescape"),
        "version": _CONVENTION,
        "platforms": ["CPU"],
        "disabled_checks": ["platform"],
        "Tin": list(operands),
        "Tout": [each.dtype for each in results],
        "Sout": [
            ShapeAttr((None,) * each.rank if is_resizable else each.shape) for each in results
        ],
    }


def of_elementwise(module: Module, op: Op) -> bytes:
    """For operands of any sizes."""

    def write(args: Sequence[Any]) -> list[Any]:
        given = zip(op.source.operands, map(_narrowed, args, op.operands), strict=True)
        (result,) = _copy(op.source, dict(given)).results
        result.set_type(
            ir.RankedTensorType.get(_any_sizes(result.type.rank), result.type.element_type)
        )
        return [_widened(result, op.results[0])]

    return _module(module, [_held_type(each, _any_sizes(each.rank)) for each in op.operands], write)


def of_op(module: Module, op: Op, passed: Sequence[Tensor], sizes: Container[Tensor]) -> bytes:
    """It takes `passed`, and holds the op's other operands, which are constants.

    XLA needs an operand that is a shape while it compiles. So each of `sizes` comes in an empty tensor's shape.
    """

    def write(args: Sequence[Any]) -> list[Any]:
        pairs = zip(passed, args, strict=True)
        given = {
            each: (_measured if each in sizes else _narrowed)(arg, each) for each, arg in pairs
        }
        used = {**dict(zip(op.source.operands, op.operands, strict=True)), **op.captured}
        copy = _copy(
            op.source, {old: given.get(each) or _constant(each) for old, each in used.items()}
        )
        return list(map(_widened, copy.results, op.results))

    def carrier(tensor: Tensor) -> Any:
        return ir.RankedTensorType.get(
            [*_any_sizes(2 * math.prod(tensor.type.shape)), 0], ir.F32Type.get()
        )

    return _module(
        module, [carrier(t) if t in sizes else _held_type(t, t.type.shape) for t in passed], write
    )


def _any_sizes(rank: int) -> list[int]:
    return [ir.ShapedType.get_dynamic_size()] * rank


def _held_type(tensor: Tensor, shape: Sequence[int]) -> Any:
    return ir.RankedTensorType.get(shape, ir.Type.parse(tensor.held_as))


def _narrowed(value: Any, like: Tensor) -> Any:
    stated = ir.RankedTensorType.get(value.type.shape, like.type.element_type)
    return stablehlo.convert(stated, value) if like.is_narrow else value


def _widened(value: Any, like: Tensor) -> Any:
    return stablehlo.convert(_held_type(like, value.type.shape), value) if like.is_narrow else value


def _constant(tensor: Tensor) -> Any:
    assert tensor.maker is not None
    return tensor.maker.source.clone().results[0]


def _measured(carrier: Any, like: Tensor) -> Any:
    one = ir.RankedTensorType.get([1], ir.IntegerType.get_signless(32))
    sizes = [
        stablehlo.reshape(one, stablehlo.get_dimension_size(carrier, at))
        for at in range(carrier.type.rank - 1)
    ]
    above, below = (
        stablehlo.concatenate(half, 0)
        for half in (sizes[: len(sizes) // 2], sizes[len(sizes) // 2 :])
    )
    vector = stablehlo.subtract(above, below)
    shaped = stablehlo.reshape(ir.RankedTensorType.get(like.type.shape, one.element_type), vector)
    return stablehlo.convert(like.type, shaped)


def _copy(operation: Any, given: Mapping[Any, Any]) -> Any:
    copy = operation.clone().operation
    for each in (copy, *nested(copy)):
        for at, value in enumerate(each.operands):
            each.operands[at] = given.get(value, value)
        for key in filter(each.attributes.__contains__, _SHARDINGS):
            del each.attributes[key]
    return copy


def _module(
    original: Module, types: Sequence[Any], write: Callable[[Sequence[Any]], list[Any]]
) -> bytes:
    module = ir.Module.create()
    module.operation.attributes["jax.uses_shape_polymorphism"] = ir.BoolAttr.get(True)
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", (list(types), []))
        with ir.InsertionPoint(main.add_entry_block()):
            func.ReturnOp(results := write(list(main.arguments)))
        main.attributes["function_type"] = ir.TypeAttr.get(
            ir.FunctionType.get(types, [each.type for each in results])
        )
        pending, copied = [main.operation], set[str]()
        while pending:
            for name in sorted(
                {name for each in nested(pending.pop()) for name in _named_by(each)} - copied
            ):
                copied.add(name)
                pending.append(original.symbols[name].clone().operation)
    return _serialized(module.operation.get_asm(), original.version)


def _named_by(operation: Any) -> list[str]:
    attrs = filter(
        None,
        (attribute(operation, key) for key in ("callee", "decomposition", "called_computations")),
    )
    return [
        each.value
        for attr in attrs
        for each in (attr if isinstance(attr, ir.ArrayAttr) else [attr])
    ]


@functools.lru_cache(maxsize=1024)
def _serialized(text: str, version: str) -> bytes:
    """By way of its text, which has no locations: layers that are alike then share their compiled code.

    It is written for the original's version, so whatever ran that runs this.
    """
    return bytes(stablehlo.serialize_portable_artifact(ir.Module.parse(text), version))
