"""The order of the graph passes, and the code that runs them.

`PIPELINE` lists the passes that a graph goes through before a mesh is considered. Around them,
`analyze_model` only marks the random ops, which takes a view of all signatures at once. Planning
then turns each graph into a Program, which has a few passes of its own.
"""

import enum
import functools

from dtx.analysis.analysis import Analysis
from dtx.analysis.derivation import derive_size_formulas
from dtx.analysis.random_ops import drop_loop_ending_random_keys, match_seeded_ops
from dtx.errors import Fault
from dtx.ir import Function, Model
from dtx.ir.instrumentation import after_pass
from dtx.ir.printer import graph_lines
from dtx.ir.verifier import verify_graph
from dtx.passes.canonicalize.capture_invariants import capture_invariants
from dtx.passes.canonicalize.drop_idle_assignments import drop_idle_assignments
from dtx.passes.canonicalize.gather_from_reads import gather_from_reads
from dtx.passes.canonicalize.replace_optionals import replace_optionals
from dtx.passes.canonicalize.replace_references import replace_references
from dtx.passes.canonicalize.replace_tensor_arrays import replace_tensor_arrays
from dtx.passes.canonicalize.simplify_broadcast_gradients import simplify_broadcast_gradients
from dtx.passes.canonicalize.structure_control_flow import structure_control_flow
from dtx.passes.context import Pass, PassContext
from dtx.passes.infer_shapes import infer_shapes
from dtx.passes.optimize.decompose_ragged import decompose_ragged
from dtx.passes.optimize.fold_constants import fold_constants
from dtx.passes.optimize.fuse_bags import fuse_bags
from dtx.passes.optimize.fuse_into_convolutions import fuse_into_convolutions
from dtx.passes.optimize.inline_constant_branches import inline_constant_branches
from dtx.passes.optimize.reduce_before_transpose import reduce_before_transpose
from dtx.passes.optimize.relax_uniques import relax_uniques
from dtx.passes.optimize.restore_scans_and_splits import restore_scans_and_splits
from dtx.passes.optimize.unstack_caches import unstack_caches
from dtx.passes.pinned_tensors import pinned_tensors
from dtx.passes.remove_dead_code import remove_dead_code
from dtx.passes.semantics.add_array_checks import add_array_checks
from dtx.passes.semantics.fix_list_lengths import fix_list_lengths
from dtx.passes.semantics.guard_updates import guard_updates
from dtx.passes.semantics.mark_clamping_slices import mark_clamping_slices
from dtx.passes.semantics.move_constants_right import move_constants_right
from dtx.passes.semantics.order_effects import order_effects
from dtx.rules.inference.maps import find_maps
from dtx.spec import Spec
from dtx.spec.matching import match_sizes


class Phase(enum.Enum):
    LOAD = enum.auto()  # while the model is read, before there is a spec or any shape
    ANALYZE = enum.auto()  # with the spec's input shapes and pins


PIPELINE: list[tuple[Phase, Pass]] = [
    # Bring TF1, TF2 and JAX exports into one form.
    (Phase.LOAD, structure_control_flow),
    (Phase.LOAD, replace_references),
    (Phase.LOAD, capture_invariants),
    (Phase.LOAD, replace_tensor_arrays),
    (Phase.LOAD, drop_idle_assignments),
    (Phase.LOAD, remove_dead_code),
    (Phase.LOAD, replace_optionals),
    (Phase.LOAD, simplify_broadcast_gradients),
    (Phase.LOAD, gather_from_reads),
    # Spell out what ops mean under XLA, since that can change their shapes.
    (Phase.ANALYZE, fix_list_lengths),
    (Phase.ANALYZE, mark_clamping_slices),
    (Phase.ANALYZE, move_constants_right),
    (Phase.ANALYZE, infer_shapes),
    # Rewrites that read shapes. They do not depend on one another, so one inference serves all.
    (Phase.ANALYZE, inline_constant_branches),
    (Phase.ANALYZE, add_array_checks),
    (Phase.ANALYZE, restore_scans_and_splits),
    (Phase.ANALYZE, reduce_before_transpose),
    (Phase.ANALYZE, fuse_into_convolutions),
    (Phase.ANALYZE, unstack_caches),
    (Phase.ANALYZE, guard_updates),
    (Phase.ANALYZE, infer_shapes),
    # Features and embedding lookups. These passes read the ops' rules, which must be up to date.
    (Phase.ANALYZE, decompose_ragged),
    (Phase.ANALYZE, fuse_bags),
    (Phase.ANALYZE, infer_shapes),
    (Phase.ANALYZE, relax_uniques),
    # Clean up. Dead ops go only now, since inference must see what they require of sizes.
    (Phase.ANALYZE, fold_constants),
    (Phase.ANALYZE, remove_dead_code),
    (Phase.ANALYZE, order_effects),
]


def run_phase(phase: Phase, context: PassContext) -> None:
    """Run each of the phase's passes on every function of the model."""
    functions = context.model.all_functions
    passes = [run for own_phase, run in PIPELINE if own_phase is phase]
    for run in passes:
        for function in functions:
            run(function, context)
            lines = functools.partial(graph_lines, function.graph)
            verify = functools.partial(verify_graph, function.graph)
            after_pass(run.__name__, function.name, lines, verify)
    for function in functions:
        verify_graph(function.graph)


def analyze_model(model: Model, spec: Spec) -> Analysis:
    """Run the passes of `Phase.ANALYZE` on a loaded model, in place, and collect the results."""
    faults: list[Fault] = []
    context = PassContext(
        model,
        input_shapes=match_sizes(spec.shapes, model, spec, faults),
        pinned=pinned_tensors(model, spec),
        has_placement=bool(spec.placing_axes),
    )
    match_seeded_ops(model)
    run_phase(Phase.ANALYZE, context)
    drop_loop_ending_random_keys(model)

    analysis = Analysis(model, faults=faults)
    for function in model.all_functions:
        _collect(function, context, analysis)
    return analysis


def _collect(function: Function, context: PassContext, analysis: Analysis) -> None:
    graph = function.graph
    annotations = context.annotations[function]
    remaining = {value for node in graph.walk() for value in node.outputs}
    before = context.before_folding[function]
    analysis.factors |= annotations.factors
    analysis.fallbacks |= annotations.fallbacks
    analysis.folded[function] = [value for value in before if value not in remaining]
    analysis.size_formulas[function] = derive_size_formulas(graph, analysis.factors)
    analysis.maps |= {found.loop: found for found in find_maps(graph)}
