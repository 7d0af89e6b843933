"""Groups what must be placed together, and finds the steps that are cheaper to repeat than to send.

A colocation group is a set of steps, weights and loop variables that get one index along the axis,
such as a variable and the steps that read or update it. Most groups are a single step.

Some steps belong to no group, and run on demand: at every index that needs their results. These
are mainly cheap steps that are rematerialized, like those that build an attention mask.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence

from dtx.ir import HANDLES, DType, Effect, Value
from dtx.ir.traversal import reachable
from dtx.planning.placing.dataflow import Dataflow, Placeable, RegionResult
from dtx.planning.placing.min_cut import Hyperedge
from dtx.planning.users import users_by_tensor
from dtx.rules import Trait, has
from dtx.spmd import Broadcast, Check, Compute, Fetch, Relayout, RunReplicated, Send, Sharded, Step

# The most tensors that another may be recomputed from.
_MOST_ROOTS = 8
# What a byte of an input counts as. It is low, so that a mask is recomputed from its input.
_INPUT_BYTE_COST = 1 / 8
# Added to each transfer, so that of two placements that move as much, fewer transfers win.
_TRANSFER_OVERHEAD_BYTES = 64


class ColocationGroups:
    """The colocation groups of a Dataflow. Each group is represented by its first member.

    The `fixed` steps have a placement of their own, and so are never recomputed. `copied_weights`
    are weights that no call changes, and of which each index that needs them keeps a copy.
    """

    def __init__(
        self, flow: Dataflow, fixed: Container[Placeable], copied_weights: Collection[Value]
    ) -> None:
        self.flow = flow
        self.copied_weights = copied_weights
        # For each tensor that is recomputed on demand, the tensors that it is recomputed from.
        self._roots: dict[Sharded, frozenset[Sharded]] = {
            held: frozenset() for held, weight in flow.weights.items() if weight in copied_weights
        }
        partners = self._find_partners()
        members = self._find_members(partners, fixed)
        self.group_of: dict[Placeable, Placeable] = {}
        for member in members:
            if member not in self.group_of:
                group = reachable([member], lambda other: partners.get(other, ()))
                self.group_of |= dict.fromkeys(group, member)
        spanning = {self.group_of[member] for member in members if self._spans_axis(member)}
        # The groups that are to be placed at one index. All others run at every index.
        self.placeable = [
            member
            for member in members
            if self.group_of[member] is member and member not in spanning
        ]

    def by_group(self, indices: Mapping[Placeable, int]) -> dict[Placeable, int]:
        """Turns numbers for members into numbers for placeable groups. The first member wins."""
        placeable = set(self.placeable)
        return {
            self.group_of[member]: index
            for member, index in reversed(list(indices.items()))
            if self.group_of.get(member) in placeable
        }

    def roots(self, value: Sharded) -> frozenset[Sharded]:
        """What an index must receive to have a tensor: itself, or what it is recomputed from."""
        return self._roots.get(value, frozenset([value]))

    def producer(self, value: Sharded) -> Placeable | None:
        """The group that produces a tensor; None for an input, or if it is computed on demand."""
        if value not in self.flow.producers:
            return None
        return self.group_of.get(self.flow.producers[value])

    def fetches_directly(self, step: Step) -> bool:
        """Whether each device fetches just its own block of the operand, so that none is sent."""
        return (
            isinstance(step, Fetch)
            and step.outputs[0] in self.flow.varying
            and self.producer(step.inputs[0]) is not None
        )

    def hyperedges(self, outputs: Iterable[Sharded] | None = None) -> list[Hyperedge[Placeable]]:
        """One for each tensor that passes from a placeable group to other placeable groups.

        Given the functions' `outputs`, the caller and the groups that run at every index count as
        users too.
        """
        placeable = set(self.placeable)
        users: dict[Sharded, set[Placeable]] = defaultdict(set)
        for value, groups in self._using_groups(outputs or ()):
            counted = groups if outputs is not None else groups & placeable
            if counted:
                for root in self.roots(value):
                    users[root] |= counted
        hyperedges = []
        for value in self.flow.producers:
            producer = self.producer(value)
            if value not in users or producer is None or producer not in placeable:
                continue
            if other_users := frozenset(users[value] - {producer}):
                cost = self.flow.bytes_to_send(value) + _TRANSFER_OVERHEAD_BYTES
                hyperedges.append(Hyperedge(producer, other_users, cost))
        return hyperedges

    def _using_groups(self, outputs: Iterable[Sharded]) -> Iterator[tuple[Sharded, set[Placeable]]]:
        """Tensors, each with groups that need it at their own index. A tensor may come twice."""
        members: list[Step | RegionResult] = []
        for step in self.flow.steps:
            if step.regions:
                members += self.flow.region_results[step]
            elif step in self.group_of and not self.fetches_directly(step):
                members.append(step)
        for value, users in users_by_tensor(members).items():
            yield value, {self.group_of[user] for user in users}
        caller = Value("the caller", DType.bool)  # a stand-in, which is in no group
        for value in outputs:
            yield value, {caller}

    def _find_partners(self) -> dict[Placeable, list[Placeable]]:
        """For each member, those that it must directly be placed with."""
        partners: dict[Placeable, list[Placeable]] = defaultdict(list)
        for step in self.flow.steps:
            for one, other in self._colocated_pairs(step):
                partners[one].append(other)
                partners[other].append(one)
        return partners

    def _colocated_pairs(self, step: Step) -> Iterator[tuple[Placeable, Placeable]]:
        flow = self.flow
        # A variable or a list cannot be sent, so its users stay with its producer.
        users: Sequence[Step | RegionResult] = flow.region_results.get(step, [step])
        for user in users:
            for value in user.used_tensors():
                if self._cannot_be_sent(value):
                    yield user, flow.producers[value]
        # Nothing can move inside a map whose iterations are split among devices.
        if step.map_axes:
            for inner in step.walk():
                yield step, inner
                for result in flow.region_results.get(inner, ()):
                    yield step, result

    def _cannot_be_sent(self, value: Sharded) -> bool:
        """Whether it is a handle. Shared tables and copied weights are on every device."""
        return value.dtype in HANDLES and value in self.flow.producers and value not in self._roots

    def _find_members(
        self, partners: Container[Placeable], fixed: Container[Placeable]
    ) -> list[Placeable]:
        """All that belongs to a group. On the way, this records the `_roots` of all else."""
        flow = self.flow
        weights = dict.fromkeys(flow.weights.values())
        members: list[Placeable] = [w for w in weights if w not in self.copied_weights]
        for step in flow.steps:
            members += flow.region_results.get(step, ())
            if step in partners:
                members.append(step)
                continue
            # A loop or a branch runs wherever something inside it does.
            if step.regions or self._always_runs_on_demand(step):
                continue
            roots = self._recomputation_roots(step, is_fixed=step in fixed)
            if roots is None:
                members.append(step)
            else:
                self._roots |= dict.fromkeys(step.outputs, roots)
        return members

    def _always_runs_on_demand(self, step: Step) -> bool:
        """Whether it is a check, or a fetch that gives all indices the same, like AllGather."""
        if isinstance(step, Compute):
            return isinstance(step.kernel, Check)
        return (
            isinstance(step, Fetch)
            and self.flow.any_varies(step.inputs)
            and not self.flow.any_varies(step.outputs)
        )

    def _recomputation_roots(self, step: Step, is_fixed: bool) -> frozenset[Sharded] | None:
        """The tensors to recompute a step from, if sending those beats sending its results."""
        flow = self.flow
        if flow.any_varies(step.outputs) or flow.any_varies(step.inputs):
            return None
        if isinstance(step, Broadcast):
            return frozenset(step.inputs)
        if is_fixed or flow.is_heavy(step) or not _can_be_recomputed(step):
            return None
        roots = frozenset(root for value in step.inputs for root in self.roots(value))
        if not roots:
            return roots
        if len(roots) > _MOST_ROOTS:
            return None
        cost_of_roots = sum(
            flow.bytes_to_send(root) * (1 if root in flow.producers else _INPUT_BYTE_COST)
            for root in roots
        )
        cost_of_results = sum(flow.bytes_to_send(value) for value in step.outputs)
        if cost_of_roots == cost_of_results:
            does_arithmetic = isinstance(step, Compute) and not step.is_view
            return None if does_arithmetic else roots
        return roots if cost_of_roots < cost_of_results else None

    def _spans_axis(self, member: Placeable) -> bool:
        """Whether a member has to be at every index, mostly because it is split over the axis."""
        flow = self.flow
        if isinstance(member, Value):
            return member in self._split_weights
        if isinstance(member, RegionResult):
            return flow.any_varies(member.defined)
        return (
            self._sets_up_table(member)
            or flow.axis in member.map_axes
            or flow.any_varies((*member.inputs, *member.outputs))
        )

    def _sets_up_table(self, step: Step) -> bool:
        """Whether a step creates or changes a table of which every device has a copy."""
        if not isinstance(step, Compute) or step.runs_once:
            return False
        tables = [
            value
            for value in (*step.inputs, *step.outputs)
            if value.dtype == DType.resource and value not in self.flow.weights
        ]
        return any(step.effect == Effect.WRITES or table in step.outputs for table in tables)

    @functools.cached_property
    def _split_weights(self) -> set[Value]:
        return {weight for held, weight in self.flow.weights.items() if held in self.flow.varying}


def _can_be_recomputed(step: Step) -> bool:
    """Whether it is safe, and cheap enough, to run a step at several indices."""
    if not isinstance(step, Compute):
        return isinstance(step, (Relayout, Send))
    if has(step.node, Trait.READS_VARIABLE) and step.is_view:
        return True  # It reads a copied weight: any other read is grouped with its variable.
    if step.effect or step.may_fail or isinstance(step.kernel, RunReplicated):
        return False
    tensors = (*step.inputs, *step.outputs)
    return not any(value.dtype in HANDLES or value.dtype == DType.string for value in tensors)
