"""The steps that copy a variable's value out and back, for an op that needs another sharding."""

from dtx.ir import DType, Effect, Node
from dtx.spmd import Compute, Primitive, ProgramBuilder, Sharded


def read_variable(builder: ProgramBuilder, node: Node, handle: Sharded) -> Sharded:
    assert handle.content_dtype is not None
    name = f"{node.name}/read"
    value = Sharded(name, handle.content_dtype, handle.shape, node, sharding=handle.sharding)
    builder.add(Compute(node, [handle], [value], Primitive.READ, effect=Effect.READS))
    return value


def assign_variable(builder: ProgramBuilder, node: Node, handle: Sharded, value: Sharded) -> None:
    block = builder.relayout(value, handle.sharding)
    builder.add(Compute(node, [handle, block], [], Primitive.ASSIGN, effect=Effect.WRITES))


def temporary_variable(builder: ProgramBuilder, node: Node, value: Sharded) -> Sharded:
    """The handle of a new variable that holds a tensor, in the tensor's sharding."""
    handle = Sharded(
        f"{node.name}/copy",
        DType.resource,
        value.shape,
        content_dtype=value.dtype,
        sharding=value.sharding,
    )
    builder.add(Compute(node, [value], [handle], Primitive.TEMPORARY, effect=Effect.READS))
    return handle
