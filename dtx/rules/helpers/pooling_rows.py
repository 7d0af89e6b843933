"""What one device runs to pool a table's rows by segment. The table is the op's first operand."""

from dtx.emit import Ref
from dtx.ir import Dim, DType, dims
from dtx.rules.expansion import Local
from dtx.sharding import IndexRun


def pool_sorted(
    device: Local, kind: str, table: Ref, ids: Ref, segments: Ref, num_segments: Ref | Dim
) -> Ref:
    """The GPU kernel refuses zero segments. So there it gets at least one, which is sliced off."""

    def pooled(count: Ref | Dim) -> Ref:
        return device.op(f"SparseSegment{kind}WithNumSegments", table, ids, segments, count)

    if device.device_type == "cpu":
        return pooled(num_segments)
    if isinstance(num_segments, Ref):
        rows = pooled(device.op("Maximum", num_segments, device.ints(1, num_segments.dtype)))
        start = device.ints([0], num_segments.dtype)
        step = device.ints([1], num_segments.dtype)
        return device.op("StridedSlice", rows, start, device.op("Pack", num_segments), step)
    if dims.at_most(1, num_segments):
        return pooled(num_segments)
    rows = pooled(dims.maximum(num_segments, 1))
    return device.select(rows, device.results[0].rank, {0: IndexRun(0, num_segments)})


def look_up(device: Local, ids: Ref) -> Ref:
    table = device.inputs[0]
    if table.dtype != DType.resource:
        return device.op("GatherV2", table, ids, 0)
    dtype = device.origin.inputs[0].content_dtype
    return Ref(device.stateful(device.typed_node("ResourceGather", table, ids, dtype=dtype)))


def distinct_rows(device: Local, ids: Ref, dtype: DType) -> tuple[Ref, Ref]:
    """A small table of this type that has only the rows for these ids, and the ids into it."""
    distinct, new_ids = device.ops("Unique", ids, out_idx=DType.int32)
    rows = device.cast(look_up(device, distinct), dtype)
    if device.graph.has_writes:
        # This hides the pattern from Grappler, which would replace the lookup by a read of the
        # full table that waits for no write.
        new_ids = device.op("Maximum", new_ids, 0)
    return rows, new_ids


def normalized_sums(
    device: Local, sums: Ref, segments: Ref, num_segments: Ref | Dim, kind: str
) -> Ref:
    """Divides each segment's sum by its size for "Mean", or by the root of that for "SqrtN"."""
    if kind == "Sum":
        return sums
    return divided_by_sizes(device, sums, segment_sizes(device, segments, num_segments), kind)


def segment_sizes(device: Local, segments: Ref, num_segments: Ref | Dim) -> Ref:
    ones = device.op("Fill", device.op("Shape", segments, out_type=DType.int32), 1)
    return device.op("UnsortedSegmentSum", ones, segments, num_segments)


def divided_by_sizes(device: Local, sums: Ref, sizes: Ref, kind: str) -> Ref:
    divisors = device.cast(device.op("Maximum", sizes, 1), sums.dtype)
    divisors = device.op("Reshape", divisors, [-1, *[1] * (device.results[0].rank - 1)])
    if kind == "SqrtN":
        divisors = device.op("Sqrt", divisors)
    return device.op("RealDiv", sums, divisors)


def with_order_checked(device: Local, segments: Ref, ids: Ref) -> Ref:
    """Checks all segment ids. The kernel would check only the entries that a device keeps."""
    message = (
        f"{device.origin.name} ({device.origin.op}): "
        "its segment ids must ascend from 0 on, one for each index"
    )
    after_zero = device.concat([device.ints([0], segments.dtype), segments], 0)
    start = device.ints([0], DType.int64)
    previous = device.op("Slice", after_zero, start, device.op("Pack", device.length(segments)))
    ascending = device.checked(segments, device.op("GreaterEqual", segments, previous), message)
    lengths_agree = device.op("Equal", device.length(segments), device.length(ids))
    return device.checked(ascending, lengths_agree, message)
