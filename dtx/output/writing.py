"""Writing an expanded model's folder: its graphs, weights, assets and report."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from dtx import bounds
from dtx.emit import HOST
from dtx.errors import InputError, ModelError, NothingFits
from dtx.ir import Weight, dims
from dtx.lowering.compilable import Compilation
from dtx.lowering.device_graphs.variables import block_key, first_holders, stored_weights
from dtx.lowering.export.graph_files import DeviceFiles, saved_model
from dtx.lowering.export.objects import add_object_graph, checkpoint_entries
from dtx.lowering.linking import link
from dtx.output.assets import copy_assets
from dtx.output.folder import write_report
from dtx.output.manifest import checksums
from dtx.output.serving import write_fingerprint, write_session_config
from dtx.output.weights import block_ranges, whole
from dtx.planning.plan import Plan
from dtx.planning.request import Request
from dtx.planning.scheduling import Topology
from dtx.report.building import build_report
from dtx.report.compilation import note_compilation
from dtx.report.document import Report
from dtx.report.over_limit import misfit
from dtx.tf.checkpoint import Checkpoint, CheckpointWriter
from dtx.tf.conventions import NO_RESAVING, checkpoint_prefix
from dtx.tf.exports import read_export
from dtx.tf.ops.catalog import OpCatalog

FOUND_SPEC = "layouts.yaml"
_FEWER = "Use fewer devices or micro-batches, or expand fewer signatures with --signature."
_NO_RESAVING_NOTE = (
    "This folder makes tf.saved_model.save fail on the loaded model, whose weights it would lose.\n"
)


def fitting_plan(
    request: Request, topology: Topology, progress: Callable[[str], None] = lambda doing: None
) -> Plan:
    progress("Planning")
    if lines := misfit(plan := request.plan(topology)):
        raise NothingFits(*lines)
    return plan


def fill_folder(
    plan: Plan,
    folder: Path,
    progress: Callable[[str], None] = lambda doing: None,
    found_spec: tuple[Path, str] | None = None,
) -> Report:
    """Write all files into an empty folder. `found_spec` is that folder's final name, and what a search found."""
    notes = copy_assets(plan.model, folder)
    compilations = write_model(plan, folder, progress)
    report = build_report(plan)
    note_compilation(report, plan, compilations)
    report.warnings += notes
    if found_spec:
        out, text = found_spec
        (folder / FOUND_SPEC).write_text(text, "utf-8")
        report.source.spec = str(out / FOUND_SPEC)
    report.files = checksums(folder)
    write_report(folder, report)
    return report


def write_model(
    plan: Plan, folder: Path, progress: Callable[[str], None]
) -> dict[str, Compilation]:
    _refuse_too_many_steps(plan)
    model = plan.model
    needs_checkpoint = any(weight.checkpoint_key for weight in model.weights)
    checkpoint = Checkpoint(checkpoint_prefix(model.path)) if needs_checkpoint else None
    progress("Writing the device graphs")
    linked = link(plan, _token(plan, checkpoint))
    saved = saved_model(linked, model, linked.placement)
    graph = saved.meta_graphs[0].graph_def
    if model.changed_by_calls:
        exported_ops = read_export(model.path, model.tags).meta_graph.meta_info_def.stripped_op_list
        add_object_graph(saved.meta_graphs[0], linked, plan, OpCatalog(exported_ops))
    _refuse_oversized(
        sum(each.ByteSize() + 4 for each in (*graph.node, *graph.library.function)), plan
    )
    (folder / "saved_model.pb").write_bytes(saved.SerializeToString(deterministic=True))
    (folder / "devices").mkdir()
    files = DeviceFiles(linked, graph, linked.placement, plan.mesh.devices)
    for device, graph in files.graphs.items():
        path = folder / "host.pb" if device == HOST else folder / "devices" / f"{device}.pb"
        path.write_bytes(graph.SerializeToString(deterministic=True))
    with CheckpointWriter(checkpoint_prefix(folder)) as writer:
        weights = list(stored_weights(plan))
        for count, weight in enumerate(weights, 1):
            progress(f"Writing weights, {count} of {len(weights)}")
            for device in first_holders(plan, weight):
                writer.add(
                    block_key(plan, weight, device),
                    weight.dtype,
                    *_block(plan, weight, device, checkpoint),
                )
        if model.changed_by_calls:
            for key, (dtype, value) in checkpoint_entries().items():
                writer.add(key, dtype, (), [value])
    if NO_RESAVING in dict(linked.assets):
        (folder / "assets" / NO_RESAVING).mkdir(exist_ok=True)
        (folder / "assets" / NO_RESAVING / "README").write_text(_NO_RESAVING_NOTE)
    write_session_config(folder, plan.topology.device_type, plan.mesh.devices)
    write_fingerprint(folder, saved.meta_graphs[0])
    return linked.compilations


def _token(plan: Plan, checkpoint: Checkpoint | None) -> str:
    """The same for the same weights and plan, so that expanding again gives the same files."""
    digest = hashlib.sha256(checkpoint.fingerprint if checkpoint else b"")
    digest.update(f"{plan.mesh} {plan.model.path.resolve()}".encode(errors="replace"))
    for weight in plan.model.weights:
        digest.update(f"{weight.name} {plan.layout(weight.handle)}{plan.place(weight)}".encode())
        digest.update(b"" if weight.array is None else weight.array.tobytes())
    return digest.hexdigest()[:16]


def _refuse_too_many_steps(plan: Plan) -> None:
    """Each device's nodes are written before any are shared, which for thousands of devices takes long."""
    places = [step.at for each in plan.signatures for step in each.partitioned.program.walk()]
    steps = sum(
        len(place.members(plan.micro_mesh))
        for place in (*places, *map(plan.place, plan.model.weights * 2))
    )
    if steps > bounds.MAX_DEVICE_STEPS:
        raise InputError(
            f"{plan.mesh.devices:,} devices would have {steps:,} steps together, and the limit is "
            f"{bounds.MAX_DEVICE_STEPS:,}. {_FEWER}"
        )


def _refuse_oversized(size: int, plan: Plan) -> None:
    if size > bounds.MAX_GRAPH_BYTES:
        raise InputError(
            f"the graph for {plan.mesh.devices:,} devices would take about {size / 2**30:.1f} GiB, and protobuf "
            f"cannot hold more than 2 GiB. {_FEWER}"
        )


def _block(
    plan: Plan, weight: Weight, device: int, checkpoint: Checkpoint | None
) -> tuple[tuple[int, ...], Iterable[NDArray[Any]]]:
    layout = plan.layout(weight.handle)
    if weight.array is not None:
        block = (
            weight.array
            if weight.handle.shape is None
            else layout.block(weight.array, plan.mesh, device)
        )
        return block.shape, [block]
    assert checkpoint is not None and weight.checkpoint_key is not None
    entry = checkpoint.entry(weight.checkpoint_key)
    if weight.handle.shape is None:
        return entry.shape, checkpoint.read_block(weight.checkpoint_key, whole(entry.shape))
    shape = tuple(size or 0 for size in dims.static(weight.handle.dims))
    if entry.dtype != weight.dtype or (entry.shape != shape and not weight.checkpoint_offset):
        raise ModelError(
            f"the checkpoint holds {entry.dtype}{list(entry.shape)} for {weight.name}, but the graph needs "
            f"{weight.dtype}{list(shape)}. The two are not from one export; export the model again."
        )
    ranges = block_ranges(layout, shape, weight.checkpoint_offset, plan.mesh, device)
    return layout.local_shape(shape, plan.mesh, device), checkpoint.read_block(
        weight.checkpoint_key, ranges
    )
