"""Everything about a model that does not depend on the mesh or the layouts."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dtx.analysis.annotation import annotate
from dtx.analysis.derivation import Derivation, derive
from dtx.analysis.draws import drop_unsafe_keys, match_seeded_draws
from dtx.analysis.effects import order_effects
from dtx.analysis.guards import guard_updates
from dtx.analysis.named import stated_tensors
from dtx.analysis.ranks import forced_ranks
from dtx.analysis.shapes import taken_branch
from dtx.errors import SpecError
from dtx.ir import Function, Graph, Model, Node, PartialShape, Value, passes
from dtx.ir.verifier import a_pass, verify_graph
from dtx.rules import declare
from dtx.rules.array_checks import add_array_checks
from dtx.rules.bagging import fuse_bags
from dtx.rules.binding import bind
from dtx.rules.caches import unstack_caches
from dtx.rules.factors import Factors
from dtx.rules.maps import Map, find_maps
from dtx.rules.rewrites import fuse_into_convolutions, reduce_before_transpose
from dtx.rules.uniques import free_uniques
from dtx.rules.xla_constants import mark_clamping_slices, move_constants_right
from dtx.rules.xla_lists import fix_list_lengths
from dtx.rules.xla_rewrites import restore_scans_and_splits
from dtx.spec import Sizes, Spec, match


@dataclass
class Analysis:
    """A model with its shapes inferred and its shape arithmetic folded. Many plans can be made from one."""

    model: Model
    factors: dict[Node, Factors]
    fallbacks: dict[Node, str]  # why each op without factors runs whole
    folded: dict[Function, list[Value]]  # tensors that no device computes, such as those of shape arithmetic
    derivations: dict[Function, Derivation]
    faults: list[str]  # in the spec's `shapes`
    maps: dict[Node, Map] = field(default_factory=dict)  # by their loops


def analyze_shapes(model: Model, spec: Spec) -> Analysis:
    """Annotates `model` in place."""
    analysis = Analysis(model, {}, {}, {}, {}, [])
    fixed = match_sizes(spec.shapes, model, spec, analysis.faults)
    is_pinned = stated_tensors(model, spec).__contains__
    match_seeded_draws(model)
    for function in model.all_functions:
        graph = function.graph
        fix_list_lengths(graph)
        mark_clamping_slices(graph)
        move_constants_right(graph, model.weights)
        inputs = {value: fixed.get(value, value.declared) for value in graph.args}
        annotations = annotate(function, inputs)
        while forced := forced_ranks(graph):
            annotations = annotate(function, inputs := inputs | forced)
        if (
            _splice_taken_branches(graph)
            | add_array_checks(graph)
            | restore_scans_and_splits(graph)
            | reduce_before_transpose(graph, is_pinned)
            | fuse_into_convolutions(graph, is_pinned)
            | (bool(spec.placing_axes) and unstack_caches(graph, is_pinned))
            | guard_updates(function)
        ):
            annotations = annotate(function, inputs)  # of dead ops too, which may require something of sizes
        if absorbed := fuse_bags(graph, annotations.factors, is_pinned):
            annotations = annotate(function, inputs)
        while free_uniques(graph, annotations.factors):
            annotations = annotate(function, inputs)
        for node in absorbed:
            node.may_fail, node.requirements = False, []
        analysis.factors |= annotations.factors
        analysis.fallbacks |= annotations.fallbacks
        before = [value for node in graph.walk() for value in node.outputs]
        _replace_known(graph, analysis)
        passes.remove_dead_code(graph)
        order_effects(graph)
        verify_graph(graph)
        after = {value for node in graph.walk() for value in node.outputs}
        analysis.folded[function] = [value for value in before if value not in after]
        analysis.derivations[function] = derive(graph, analysis.factors)
        analysis.maps |= {each.loop: each for each in find_maps(graph)}
    drop_unsafe_keys(model)
    return analysis


def match_sizes(entries: Sequence[Sizes], model: Model, spec: Spec, faults: list[str]) -> dict[Value, PartialShape]:
    """The shapes of the inputs that these entries name."""
    shapes: dict[Value, PartialShape] = {}
    for value, entry in match(entries, model.input_names, "input", spec, faults).items():
        declared = (None,) * len(entry.sizes) if value.declared is None else value.declared
        pairs = list(zip(entry.sizes, declared, strict=False))
        if len(declared) != len(entry.sizes) or any(None not in (new, old) and new != old for new, old in pairs):
            stated = ", ".join("?" if size is None else str(size) for size in declared)
            fault = f"{spec.where(entry.line)}: the sizes given for {value.name} do not fit its shape [{stated}]"
            faults += [] if fault in faults else [fault]
        else:
            shapes[value] = tuple(old if new is None else new for new, old in pairs)
    return shapes


def raise_faults(faults: Sequence[str]) -> None:
    if faults:
        raise SpecError(list(dict.fromkeys(faults)))


@a_pass
def _splice_taken_branches(graph: Graph) -> bool:
    replacements: dict[Value, Value] = {}

    def spliced(nodes: list[Node]) -> list[Node]:
        result = []
        for node in nodes:
            if branch := taken_branch(node):
                result += spliced(branch.nodes)
                replacements.update(zip(node.outputs, branch.results, strict=True))
                continue
            for region in node.regions:
                region.nodes = spliced(region.nodes)
            result.append(node)
        return result

    count = sum(1 for _ in graph.walk())
    graph.nodes = spliced(graph.nodes)
    graph.replace(replacements)
    return sum(1 for _ in graph.walk()) < count


@a_pass
def _replace_known(graph: Graph, analysis: Analysis) -> None:
    """Turn each tensor whose elements are all known into a Const, which may hold symbolic sizes."""
    for each in graph.graphs():
        nodes = []
        for node in each.nodes:
            if node.is_constant or not node.outputs or not all(value.is_known for value in node.outputs):
                nodes.append(node)
                continue
            for value in node.outputs:
                attrs = {"value": value.constant, "dtype": value.dtype}
                value.producer = constant = Node(value.name.replace(":", "_"), "Const", [], attrs, [value])
                analysis.factors[constant] = bind(declare(constant), constant)
                constant.requirements, constant.compiled = node.requirements, node.compiled
                nodes.append(constant)
        each.nodes = nodes
