"""Writing one device's nodes for a local step."""

from collections.abc import Callable, Sequence
from functools import partial

from dtx.emit import Emitter, Ref, Scope
from dtx.emit.functional import if_positive
from dtx.ir import HANDLES, DType, Effect, Requirement, ShapeAttr, Value, dims, requirements
from dtx.ir.requirements import WAY_OUT
from dtx.lowering.compilable import Policy
from dtx.rules import Trait, declare, has
from dtx.rules.expansion import EmitHook, Local
from dtx.rules.helpers.xla_semantics import restatement_of
from dtx.sharding import Axes, block_range
from dtx.spmd import BlockSize, ByRule, Check, Compute, Constant, Primitive, RunReplicated, Sharded
from dtx.tf.conventions import ANONYMOUS

Emit = Callable[[Emitter, list[Ref]], Sequence[Ref] | Ref]
MakeLocal = Callable[[Emitter, ByRule, Sequence[Ref]], Local]


def writer_of(step: Compute, policy: Policy, scope: Scope) -> Emit:
    match step.kernel:
        case ByRule(part):
            hook = declare(step.node).hook(part)
            return partial(_by_rule, step, step.kernel, hook, _local_maker(step, policy, scope))
        case RunReplicated(copied):
            return partial(_whole, step, copied, _local_maker(step, policy, scope))
        case Check(demands):
            return partial(_check, demands)
        case BlockSize(size, axes):
            return partial(_block_size, size, axes, step.outputs[0].dtype)
        case Constant(elements) if any(dims.symbols(elements.flat)):
            return lambda device, _: device.cast(
                device.ints(elements, DType.int64), step.outputs[0].dtype
            )
        case Constant(elements):
            return lambda device, _: device.constant(elements, step.outputs[0].dtype)
    return partial(_primitive, step)


def _block_size(size: dims.Dim, axes: Axes, dtype: DType, device: Emitter, _: list[Ref]) -> Ref:
    start, stop = block_range(size, device.mesh.ways(axes), device.mesh.index(device.device, axes))
    return device.ints(stop - start, dtype)


def _check(demands: Sequence[Requirement], device: Emitter, _: list[Ref]) -> list[Ref]:
    device.effects += device.require(demands)
    return []


def _local_maker(step: Compute, policy: Policy, scope: Scope) -> MakeLocal:
    is_under_xla = policy.is_under_xla(step, scope)
    restatement = None if is_under_xla else restatement_of(step.node)

    def make(device: Emitter, kernel: ByRule, refs: Sequence[Ref]) -> Local:
        return Local(
            **vars(device),
            origin=step.node,
            kernel=kernel,
            inputs=dict(zip(kernel.positions, refs, strict=True)),
            operands=dict(zip(kernel.positions, step.inputs, strict=True)),
            results=step.outputs,
            device_type=policy.topology.device_type,
            is_under_xla=is_under_xla,
            restatement=restatement,
        )

    return make


def _by_rule(
    step: Compute,
    kernel: ByRule,
    hook: EmitHook,
    make_local: MakeLocal,
    device: Emitter,
    refs: list[Ref],
) -> Sequence[Ref] | Ref:
    wider = {value.dtype: value.carried for value in step.outputs}
    refs = [device.cast(ref, wider.get(ref.dtype, ref.dtype)) for ref in refs]
    return hook(make_local(device, kernel, refs))


def _primitive(step: Compute, device: Emitter, refs: list[Ref]) -> Sequence[Ref] | Ref:
    assert isinstance(step.kernel, Primitive)
    op = step.kernel.value
    match step.kernel:
        case Primitive.ASSIGN:
            device.stateful(device.typed(op, *refs))
            return []
        case Primitive.READ:
            return Ref(device.stateful(device.typed(op, *refs, dtype=step.outputs[0].dtype)))
        case Primitive.SUM:
            return device.op(op, *refs)
        case Primitive.STACK:
            item = step.inputs[0].local_shape(device.mesh, device.device)
            return device.op(op, *refs, item, element_dtype=step.outputs[0].dtype)
        case Primitive.UNSTACK if (limit := step.outputs[0].list_limit) is not None:
            return _limited_list(
                device, refs[0], step.outputs[0].local_shape(device.mesh, device.device), limit
            )
    return device.op(op, *refs, step.outputs[0].local_shape(device.mesh, device.device))


def _limited_list(device: Emitter, rows: Ref, item: dims.Shape, limit: dims.Dim) -> Ref:
    """A list of these rows that still refuses a push beyond its limit. TensorListFromTensor would drop that."""
    empty = device.op("EmptyTensorList", item, limit, element_dtype=rows.dtype)
    places = device.op("Range", 0, device.cast(device.length(rows), DType.int32), 1)
    return device.op("TensorListScatterIntoExistingList", empty, rows, places)


def _whole(
    step: Compute, copied: Sequence[int], make_local: MakeLocal, device: Emitter, refs: list[Ref]
) -> list[Ref]:
    """After the op's own results come the new values of the variables that it changed."""
    node, operands = step.node, list(refs)
    results = step.outputs[: len(node.outputs)]
    for at in copied:
        operands[at] = device.op(
            "VarHandleOp", dtype=refs[at].dtype, shape=ShapeAttr(None), shared_name=ANONYMOUS
        )
        # `tf.saved_model.load` adds a suffix to that name, after which only containers keep the copies apart.
        operands[at].node.attrs["container"] = operands[at].node.name
        device.stateful(device.typed("AssignVariableOp", operands[at], refs[at]))
    positions = tuple(range(len(refs)))
    if has(node, Trait.INTERNAL):
        declared = declare(node)
        # In a loop or a branch its sizes may be known not to fit, and it has no kernel that would say so.
        stated = [*declared.requires, *(requirements.equal(*each) for each in declared.equates)]
        device.effects += device.require(
            [each for each in stated if isinstance(each.slack, int) and each.slack < 0]
        )
        kernel = ByRule("", {}, declared.sizes, positions)
        made = _by_rule(step, kernel, declared.hook(""), make_local, device, operands)
        return [made] if isinstance(made, Ref) else list(made)
    operands = [_as_exported(device, *pair) for pair in zip(operands, node.inputs, strict=True)]
    own = make_local(device, ByRule("", {}, {}, positions), operands).unchanged()
    changed = copied if node.effect == Effect.WRITES else ()
    reads = [
        device.stateful(device.typed("ReadVariableOp", operands[at], dtype=refs[at].dtype))
        for at in changed
    ]
    return [
        *(_with_shape(device, *pair) for pair in zip(own, results, strict=True)),
        *map(Ref, reads),
    ]


def _as_exported(device: Emitter, ref: Ref, value: Value) -> Ref:
    """Hides what dtx has learned of an operand. If that shows it unfit, even in a branch that is never taken,
    TensorFlow refuses to load the graph.
    """
    if ref.dtype in HANDLES or value.shape is None or (value.is_known and value.declared is None):
        return ref
    if (
        device.scope.parent is None
        and dims.from_inputs(value.dims)
        and value.static_shape == value.declared
    ):
        return ref
    return device.op(
        "PlaceholderWithDefault", ref, shape=ShapeAttr(value.declared or (None,) * value.rank)
    )


def _with_shape(device: Emitter, ref: Ref, value: Sharded) -> Ref:
    """A dynamic size of such an op is inferred from trials, so the call fails if it turns out otherwise."""
    sizes = {
        dim: size
        for dim, size in enumerate(value.dims)
        if any(s.kind == "input" for s in dims.symbols([size]))
    }
    if not sizes or value.dtype in HANDLES:
        return ref
    actual = device.op("GatherV2", device.op("Shape", ref, out_type=DType.int32), list(sizes), 0)
    message = f"{value.name} must have the shape {list(value.dims)}. {WAY_OUT}"
    return device.checked(ref, device.op("Equal", actual, list(sizes.values())), message)


def write_block(
    step: Compute, emit: Emit, emitter: Emitter, refs: list[Ref], has_known_sizes: bool
) -> list[Ref]:
    """Emit one device's part of a step, or spare it the op where its block is empty. For that, the sizes of its results
    must be known before it runs.
    """
    mesh, device = emitter.mesh, emitter.device

    def run(inner: Emitter) -> list[Ref]:
        results = emit(inner, refs)
        return [results] if isinstance(results, Ref) else list(results)

    def skip(inner: Emitter) -> list[Ref]:
        return [inner.fill(v.local_shape(mesh, device), v.nothing, v.carried) for v in step.outputs]

    def split_sizes(*values: Sharded) -> list[dims.Dim]:
        return [
            size
            for value in values
            for dim, (size, splits) in enumerate(
                zip(value.local_shape(mesh, device), value.sharding.dims, strict=True)
            )
            if splits or dim in value.ragged
        ]

    def is_harmless_in_xla(size: dims.Dim) -> bool:
        """Whether a block with none of it leaves nothing to compute, or nothing to add up."""
        if (
            has(step.node, Trait.SUMS_BATCH)
            and size in step.inputs[0].local_shape(mesh, device)[:1]
        ):
            return True
        passes_through = size in split_sizes(*step.inputs) and size in split_sizes(
            *step.outputs[:1]
        )
        return passes_through and not has(step.node, Trait.REFUSES_EMPTY)

    if (
        step.effect != Effect.NONE
        or not has_known_sizes
        or any(v.dtype in HANDLES for v in step.outputs)
    ):
        return run(emitter)
    is_plain = (
        isinstance(step.kernel, ByRule)
        and not step.kernel.hook
        and not any(v.ragged for v in step.inputs)
    )
    # The first device's blocks are empty only if the tensors are, counts aside. It then does as the original does.
    leads = (
        device == step.at.members(mesh)[0]
        and step.fails
        and is_plain
        and not has(step.node, Trait.MISHANDLES_EMPTY)
    )
    shares = [
        each for each in dims.symbols(split_sizes(*step.inputs)) if isinstance(each, dims.Share)
    ]
    if leads and not shares:
        return run(emitter)
    if step.outputs and all(0 in split_sizes(value) for value in step.outputs):
        return skip(emitter)
    if not step.fails_on_empty:
        return run(emitter)
    sizes = dict.fromkeys(split_sizes(*step.inputs, *step.outputs))
    sizes |= dict.fromkeys(
        size for value in step.inputs if value.ragged for size in value.local_shape(mesh, device)
    )
    doubtful = [size for size in sizes if not dims.at_most(1, size)]
    least = dims.product(dims.minimum(size, 1) for size in doubtful)
    least += (
        1 - dims.product(dims.minimum(each.total.dim, 1) for each in dict.fromkeys(shares))
        if leads
        else 0
    )
    return if_positive(emitter, least, run, skip, suits_xla=all(map(is_harmless_in_xla, doubtful)))
