"""The `group_lookups` pass: lookups in like tables exchange their ids together, and their rows.

A Route or a Reply has an edge for each pair of devices. With hundreds of tables, those make a graph
that is slow to load and to run. The same bytes move.

    for each table t:                       %0 = Route(ids of all tables)
      %0 = Route(ids[t])                    for each table t:
      %1 = Gather(t, %0)            ->        %1[t] = Gather(t, those of %0 for t)
      y[t] = Reply(%1)                      y = Reply(%1 of all tables)
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from dtx.ir import Count, Dim, DType, Effect, Function, Node, dims
from dtx.planning.users import outputs_needing_steps
from dtx.rules.expansion import EmitHook
from dtx.rules.factors import Factors
from dtx.rules.helpers import grouped_routing
from dtx.rules.ops.slicing import constant_index_taken
from dtx.sharding import MICRO, Sharding, axes_of
from dtx.spmd import Assignment, ByRule, Compute, Label, Program, Reply, Route, Sharded, Step

MIN_LOOKUPS = 4  # Fewer save no nodes.


class _Column(NamedTuple):
    source: Sharded
    dim: int
    position: int


class _Lookup(NamedTuple):
    """The steps of one lookup whose ids are routed."""

    owners: Compute
    route: Route
    gather: Compute
    reply: Reply
    rows: int  # of its table
    column: _Column | None  # where its ids come from, if they are a column of another tensor

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.owners, self.route, self.gather, self.reply

    @property
    def kind(self) -> Hashable:
        """What the lookups of a group have in common."""
        tensors = (self.route.inputs[0], self.reply.outputs[0])
        forms = tuple((value.dtype, value.shape, value.sharding) for value in tensors)
        return forms, self.route.over, self.route.remote_fraction, self.route.place


def can_be_grouped(factors: Factors | None) -> bool:
    return factors is not None and grouped_routing.tagged_ids in factors.rule.emit_hooks


def group_lookups(function: Function, program: Program, factors: Mapping[Node, Factors]) -> bool:
    """Rewrites a Program in place, and its regions too. Returns whether it changed any."""
    regions = [region for step in program.walk() for region in step.regions]
    changed = False
    outputs_of = outputs_needing_steps(function, program)
    for region in (program, *regions):
        replies = _count_replies(region)
        if replies >= MIN_LOOKUPS:
            _group_in_region(region, factors, outputs_of)
            changed |= _count_replies(region) < replies
    return changed


def _count_replies(program: Program) -> int:
    return sum(isinstance(step, Reply) for step in program.steps)


def _group_in_region(
    program: Program, factors: Mapping[Node, Factors], outputs_of: Mapping[Step, frozenset[str]]
) -> None:
    by_kind: dict[Hashable, list[_Lookup]] = {}
    for lookup in _find_lookups(program, factors):
        # A call that fetches only some outputs must not run the lookups of the others.
        by_kind.setdefault((lookup.kind, outputs_of.get(lookup.reply)), []).append(lookup)
    for waiting in by_kind.values():
        while len(waiting) >= MIN_LOOKUPS:
            waiting = _group_first(program, waiting)


def _find_lookups(program: Program, factors: Mapping[Node, Factors]) -> list[_Lookup]:
    producers = {value: step for step in program.steps for value in step.outputs}
    found = []
    for reply in program.steps:
        if not isinstance(reply, Reply) or not can_be_grouped(factors.get(reply.node)):
            continue
        gather, owners, route = (producers.get(value) for value in reply.inputs)
        if not (isinstance(gather, Compute) and isinstance(owners, Compute)):
            continue
        if not isinstance(route, Route) or not isinstance(gather.kernel, ByRule):
            continue
        rows = reply.node.inputs[0].dims[0]
        # Each id must have its owner in the group, whose members must be in the order of blocks.
        is_plain = axes_of(gather.kernel.assignment[0]) == route.over and MICRO not in route.over
        is_together = len({step.place for step in (owners, route, gather, reply)}) == 1
        if isinstance(rows, int) and is_plain and is_together:
            column = _column_taken(producers.get(route.inputs[0]), route)
            found.append(_Lookup(owners, route, gather, reply, rows, column))
    return found


def _column_taken(step: Step | None, route: Route) -> _Column | None:
    """What a step takes, if it is the plain slice of one index that each device has."""
    if not isinstance(step, Compute) or not isinstance(step.kernel, ByRule) or step.kernel.hook:
        return None
    taken = constant_index_taken(step.node)
    if taken is None or step.place != route.place or step.kernel.ranges:
        return None
    source, dim = step.inputs[0], taken[0]
    is_whole = not source.sharding.dims[dim] and not source.explicit_indices
    return _Column(source, *taken) if is_whole and not source.sharding.pending else None


def _group_first(program: Program, lookups: Sequence[_Lookup]) -> list[_Lookup]:
    """Groups the first lookup with those that can run beside it, and returns the others.

    The steps that need a member's result move behind the group.
    """
    start = program.steps.index(lookups[0].owners)
    by_reply: dict[Step, _Lookup] = {lookup.reply: lookup for lookup in lookups}
    own_steps = {step for lookup in lookups for step in lookup.steps}
    members: list[_Lookup] = []
    delayed: set[Step] = set()
    late_values: set[Sharded] = set()
    late_nodes: set[Node] = set()
    stop = start
    for position, step in enumerate(program.steps[start:], start):
        if step.effect == Effect.WRITES or step.regions:
            break
        is_late = not late_values.isdisjoint(step.inputs)
        is_late = is_late or not late_nodes.isdisjoint(step.node.controls)
        if is_late and step not in own_steps and any(value.anchored for value in step.outputs):
            break  # Any later step may read a size from it.
        if step in by_reply and not is_late:
            members.append(by_reply[step])
            stop = position + 1
        elif is_late:
            delayed.add(step)
        if is_late or step in by_reply:
            late_values.update(step.outputs)
            late_nodes.add(step.node)

    if len(members) < MIN_LOOKUPS:
        return list(lookups[1:])
    replaced = {step for member in members for step in member.steps}
    between = [step for step in program.steps[start:stop] if step not in replaced]
    program.steps[start:stop] = [
        *(step for step in between if step not in delayed),
        *_grouped_steps(members),
        *(step for step in between if step in delayed),
    ]
    return [lookup for lookup in lookups[1:] if lookup.reply not in replaced]


def _grouped_steps(members: Sequence[_Lookup]) -> list[Step]:
    first = members[0]
    node = first.route.node
    count = len(members)
    assert isinstance(first.gather.kernel, ByRule)
    assignment: Assignment = {0: first.gather.kernel.assignment[0]}
    sizes: dict[Label, Dim] = {table: member.rows for table, member in enumerate(members)}

    def local(
        hook: EmitHook,
        inputs: Sequence[Sharded],
        outputs: Sequence[Sharded],
        sizes: Mapping[Label, Dim] = sizes,
    ) -> Compute:
        kernel = ByRule(hook.__name__, assignment, sizes, tuple(range(len(inputs))))
        return Compute(node, inputs, outputs, kernel, place=first.route.place)

    def stacked(value: Sharded) -> Sharded:
        sharding = replace(value.sharding, dims=((), *value.sharding.dims))
        return _like(value, (count, *value.dims), sharding)

    ids, destinations = map(stacked, first.route.inputs)
    if max(member.rows for member in members) * count >= 2**31:
        ids.dtype = DType.int64
    one_arrival, from_each = first.route.outputs
    arrived = _like(one_arrival, (), one_arrival.sharding)
    arrived.dtype = ids.dtype
    arrived.shape = (arrived.counted(Count(dims.product(ids.dims))),)
    one_answer = first.gather.outputs[0]
    answers = _like(one_answer, (*arrived.dims, *one_answer.dims[1:]), one_answer.sharding)
    rows = stacked(first.reply.outputs[0])

    untagged = stacked(first.route.inputs[0])
    columns = [each.column for each in members if each.column]
    if len(columns) == count and len({(each.source, each.dim) for each in columns}) == 1:
        numbers: dict[Label, Dim] = dict(
            enumerate([columns[0].dim, *(each.position for each in columns)])
        )
        stacking = local(grouped_routing.stacked_columns, [columns[0].source], [untagged], numbers)
    else:
        each_ids = [each.route.inputs[0] for each in members]
        stacking = local(grouped_routing.stacked_ids, each_ids, [untagged])
    tagging = local(grouped_routing.tagged_ids, [untagged], [ids, destinations])
    tagging.may_fail = True
    found = [member.gather.outputs[0] for member in members]
    return [
        stacking,
        tagging,
        replace(first.route, inputs=[ids, destinations], outputs=[arrived, from_each]),
        local(grouped_routing.ids_by_table, [arrived], [each.route.outputs[0] for each in members]),
        *(member.gather for member in members),
        local(grouped_routing.rows_as_asked, [arrived, *found], [answers]),
        replace(first.reply, inputs=[answers, destinations, from_each], outputs=[rows]),
        local(grouped_routing.rows_by_table, [rows], [each.reply.outputs[0] for each in members]),
    ]


def _like(value: Sharded, shape: dims.Shape, sharding: Sharding) -> Sharded:
    """A new tensor for all tables, which is named after the first's."""
    return Sharded(
        f"{value.name}/group",
        value.dtype,
        shape,
        value.producer,
        sharding=sharding,
        place=value.place,
    )
