"""Lowers one signature, from the host's placeholders through its Program to its outputs."""

from dataclasses import dataclass, field
from typing import NamedTuple

from dtx.emit import HOST, DeviceGraph, DeviceNode, Emitter, Ref
from dtx.ir import Node, PartialShape, Value, dims
from dtx.lowering.compilable import CompilePolicy
from dtx.lowering.device_graphs import host
from dtx.lowering.device_graphs.context import Context, node_name
from dtx.lowering.device_graphs.writer import lower_program
from dtx.lowering.effects.fetch_detection import FetchDetector
from dtx.lowering.effects.interruptions import WriteMarkers
from dtx.lowering.effects.ordering import Lock
from dtx.lowering.effects.sections import Section, sections_of
from dtx.lowering.transport.blocks import Blocks
from dtx.planning.plan import FunctionPlan
from dtx.spmd import Sharded
from dtx.spmd.verifier import verify_program
from dtx.tf.conventions import INIT_SIGNATURE

# A section is identified by the keys of the outputs that need it.
_SectionKey = frozenset[str]


class Endpoint(NamedTuple):
    """An input or an output of a signature, with the shape that the signature declares for it."""

    ref: Ref
    shape: PartialShape


@dataclass
class EntryPoint:
    """A signature of the linked graph."""

    # The serialised SignatureDef of the original model.
    definition: bytes
    inputs: dict[str, Endpoint]
    outputs: dict[str, Endpoint] = field(default_factory=dict)
    # Whether it returns each device's block of an output, and not the joined tensor.
    returns_blocks: bool = False


@dataclass(frozen=True)
class ModelState:
    """The resources that all signatures of a model share."""

    # The handles of the variables and tables, on each device.
    handles: dict[Value, Blocks]
    mutex: DeviceNode
    markers: WriteMarkers
    # Makes the shared names of resources unique to this model.
    token: str


class SignatureWriter:
    """Writes a signature's inputs and all its steps when it is constructed.

    Finish with `add_outputs`, or for the initializer with `add_completion`.
    """

    def __init__(
        self,
        graph: DeviceGraph,
        plan: FunctionPlan,
        prefix: str,
        state: ModelState,
        policy: CompilePolicy,
    ) -> None:
        program = plan.partitioned.program
        verify_program(program)
        # Cached sizes cannot be reused, since symbols mean something else in each signature.
        graph.top.cache.clear()
        self._plan = plan
        self._state = state
        self._host = Emitter(graph, HOST, graph.top, prefix)
        self.context = Context(graph, plan.partitioned, prefix, policy, state.markers)
        self._fetch_detector = FetchDetector(self._host, plan.function, state.token)
        graph.is_fetched = self._fetch_detector.answers

        # The host's tensor for each input.
        self.fed = {
            value: self._add_input(key, value) for key, value in plan.function.inputs.items()
        }
        self._input_checks = self._check_inputs()
        self._define_arguments()

        self.section_contexts: list[Context] = []
        # For each section, the nodes that have run once it is complete.
        self._section_ends: dict[_SectionKey, list[DeviceNode]] = {}
        # For each combination of sections, a NoOp on the host that waits for them.
        self._completions: dict[tuple[_SectionKey, ...], DeviceNode] = {}
        sections = sections_of(plan.function, program)
        for section in sections:
            context = self.context if len(sections) == 1 else self.context.for_section()
            self._lower_section(section, context)

    def add_outputs(self) -> tuple[EntryPoint, EntryPoint]:
        """Returns the signature as the model had it, and one that returns each device's blocks."""
        function = self._plan.function
        inputs = {
            key: Endpoint(self.fed[value], value.declared) for key, value in function.inputs.items()
        }
        inputs |= {alias: inputs[key] for alias, key in function.aliases.items()}
        joined = EntryPoint(function.definition, inputs)
        shards = EntryPoint(function.definition, inputs, returns_blocks=True)

        results = self._plan.partitioned.program.results
        for key, value, shape in zip(
            function.output_keys, results, function.output_shapes, strict=True
        ):
            blocks = self.context.blocks[value]
            tensor = host.join_output(self._host, value, blocks)
            joined.outputs[key] = Endpoint(self._add_output(key, key, tensor), shape)
            for device in self.context.real_members(value.place):
                name = f"{key}_{device}"
                block = self._add_output(key, name, blocks[device])
                shards.outputs[name] = Endpoint(block, self._block_shape(value, device))
        return joined, shards

    def add_completion(self) -> DeviceNode:
        """Adds a NoOp on the host that waits for all sections."""
        node = self._host.typed_node("NoOp")
        node.controls += [end for ends in self._section_ends.values() for end in ends]
        return node

    def _add_input(self, key: str, value: Value) -> Ref:
        if self._plan.function.name == INIT_SIGNATURE:
            # The initializer's inputs are the paths of assets.
            return host.asset_path(self._host, key)
        return host.placeholder(self._host, value)

    def _check_inputs(self) -> list[DeviceNode]:
        """Reads the inputs' dynamic sizes, and returns the assertions on them."""
        context, function = self.context, self._plan.function
        rank_checks = host.check_ranks(self._host, self.fed)
        unchecked_sizes = host.read_sizes(self._host, function, self.fed, rank_checks)
        # Only the checks themselves may use the sizes unchecked.
        context.input_sizes = unchecked_sizes
        checks = host.check_sizes(self._host, function, self.fed, rank_checks)
        context.input_sizes = {
            symbol: host.after_checks(self._host, ref, rank=0, checks=checks)
            for symbol, ref in unchecked_sizes.items()
        }
        context.graph.input_size_nodes.update(ref.node for ref in context.input_sizes.values())
        return checks

    def _define_arguments(self) -> None:
        """Gives the context the blocks of the model's resources and of the signature's inputs."""
        partitioned = self._plan.partitioned
        for value, blocks in self._state.handles.items():
            self.context.define(partitioned.held[value], blocks)
        for arg, ref in zip(partitioned.program.args, self.fed.values(), strict=True):
            self.context.define(arg, host.split_input(self._host, arg, ref, self._input_checks))

    def _lower_section(self, section: Section, context: Context) -> None:
        """Lowers a section. Its side effects wait for each section that runs whenever it does."""
        self.section_contexts.append(context)
        earlier_ends = []
        for outputs, ends in self._section_ends.items():
            if outputs > section.outputs:
                earlier_ends += ends
        context.earlier_ends = earlier_ends
        if self._plan.locked:
            context.lock = self._lock_for(section, context)

        devices = range(context.mesh.physical.devices)
        owner = Node("done", "NoOp", [])
        device_ends = lower_program(context, section.program, context.graph.top, owner, devices)
        ends = list(device_ends.values())
        if context.lock:
            ends.append(context.lock.released)
        self._section_ends[section.outputs] = ends

    def _lock_for(self, section: Section, context: Context) -> Lock | None:
        """The lock that a section takes, or None if none of its steps needs one."""
        lock = Lock(
            self._host,
            self._state.mutex,
            guarded={self._plan.partitioned.held[value] for value in self._plan.locked},
            after=[*self._input_checks, *context.earlier_ends],
            covers_failures=context.is_section,
        )
        is_needed = any(
            lock.guards(step, context.hazards.of(step)) for step in section.program.steps
        )
        return lock if is_needed else None

    def _add_output(self, key: str, name: str, ref: Ref) -> Ref:
        """Adds the host's copy of a tensor. Fetching it runs all that the output `key` needs."""
        full_name = node_name(f"{self._host.name}/outputs/{name}")
        node = self._host.node("Identity", [ref], {"T": ref.dtype}, [ref.dtype], full_name)
        node.controls.append(self._completion_for(key))
        node.controls += self._fetch_detector.signals[key]
        return Ref(node)

    def _completion_for(self, key: str) -> DeviceNode:
        """A NoOp that waits for the checks of the inputs, and for the sections of one output."""
        sections = tuple(outputs for outputs in self._section_ends if key in outputs)
        if sections not in self._completions:
            node = self._host.typed_node("NoOp")
            node.controls += [end for outputs in sections for end in self._section_ends[outputs]]
            node.controls += self._input_checks
            self._completions[sections] = node
        return self._completions[sections]

    def _block_shape(self, value: Sharded, device: int) -> PartialShape:
        if value.shape is None:
            return None
        return tuple(dims.static(value.local_shape(self.context.mesh, device)))
