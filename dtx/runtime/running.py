"""Call an expanded model on inputs from files, and keep its outputs and its state."""

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from dtx.errors import InputError
from dtx.files import check_destination, check_file_destination, staged_folder
from dtx.output import weights
from dtx.output.assets import ASSET_FOLDERS
from dtx.output.folder import Folder, NamedSignature, write_report
from dtx.output.serving import write_fingerprint, write_session_config
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays, write_arrays
from dtx.runtime.cluster import HERE, Workers
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.gpus import cut_gpus
from dtx.runtime.inputs import read_inputs
from dtx.runtime.session import Rejected, Session
from dtx.tf.checkpoint import CheckpointWriter
from dtx.tf.conventions import checkpoint_prefix
from dtx.tf.graphs import all_nodes


@dataclass(frozen=True)
class Ran:
    signature: str
    calls: int
    where: str
    outputs: Arrays  # of the last call
    warnings: list[str]


def run(
    out: Path,
    inputs: Sequence[Path] = (),
    outputs: Path | None = None,
    *,
    signature: str | None = None,
    steps: int = 1,
    save_state: Path | None = None,
    force: bool = False,
    allow_unsafe_ops: bool = False,
    workers: Workers = HERE,
    progress: Callable[[str], None] = lambda _: None,
) -> Ran:
    """Call a signature on each file of `inputs` in turn, `steps` times over."""
    folder = Folder(out)
    shards = signature is not None and signature.endswith("_shards") and signature not in folder.signatures
    chosen = folder.signature(signature.removesuffix("_shards") if signature and shards else signature)
    name = chosen.name + "_shards" * shards
    defaults = {} if inputs or not chosen.inputs else folder.defaults(chosen.name)
    if not inputs and chosen.inputs.keys() - defaults.keys():
        raise InputError(f"{name} takes {', '.join(chosen.inputs)}. Give them with --inputs FILE.")
    for path in inputs:  # A bad file must not stop a long run halfway.
        read_inputs(path, folder, chosen)
    if outputs:
        check_file_destination(outputs, [folder.model, *inputs])
    sources = [folder.model, *inputs, *([outputs] if outputs else [])]
    if save_state:
        check_destination(save_state, force, sources if save_state.resolve() == out.resolve() else [*sources, out])
    recipe = linked_recipe(folder, allow_unsafe_ops)

    progress("Loading the model")
    with contextlib.ExitStack() as stack:
        connected = stack.enter_context(workers.connect(folder.mesh.devices))
        if not connected:  # Workers check their own blocks as they read them.
            weights.verify_blocks(folder)
            cut_gpus(folder)
        session = stack.enter_context(open_expanded(folder, recipe, connected, optimise=True))
        calls: list[Path | None] = [*inputs] * steps or [None] * steps
        for number, file in enumerate(calls, 1):
            progress(f"Call {number} of {len(calls)}")
            try:
                (results,) = session.call([name], read_inputs(file, folder, chosen) if file else defaults)
            except Rejected as error:
                raise InputError(f"call {number} of {name} fails on {file or 'no inputs'}: {error}") from error
        if save_state:
            progress("Saving the state")
            with staged_folder(save_state, force, sources) as stage:
                _save(session, folder, chosen, stage)
    warnings = [*session.notes, *(write_arrays(outputs, results) if outputs else ())]
    if save_state and any(has(node.op, Trait.WRITES_TABLE) for node in all_nodes(recipe.graph)):
        warnings.append("changes to lookup tables are not part of the saved state; only variables are")
    if chosen.updates and not save_state:
        warnings.append(f"{name} updated variables, which were not kept. Keep them with --save-state FOLDER.")
    return Ran(name, len(calls), session.where, results, warnings)


def _save(session: Session, folder: Folder, signature: NamedSignature, stage: Path) -> None:
    """Fill `stage` with a copy of the expanded model that holds the variables as they are now."""
    for name in ("saved_model.pb", "host.pb", "devices", *ASSET_FOLDERS):
        if (source := folder.path / name).exists():
            shutil.copytree(source, stage / name) if source.is_dir() else shutil.copyfile(source, stage / name)
    stored = weights.checkpoint_of(folder.path)
    updated = {
        variable.block_key(folder.mesh, device): variable.node(device)
        for variable in (folder.variables[name] for name in signature.updates)
        for device in reversed(variable.holders(folder.mesh))
        if session.has_variable(variable.node(device))
    }
    with CheckpointWriter(checkpoint_prefix(stage)) as writer:
        for key in stored or ():
            assert stored is not None
            entry = stored.entry(key)
            if key in updated:
                writer.add(key, entry.dtype, *session.read_in_chunks(updated[key]))
            else:
                writer.add(key, entry.dtype, entry.shape, stored.read_block(key, weights.whole(entry.shape)))
    write_session_config(stage, folder.source.device_type, folder.mesh.devices)
    write_fingerprint(stage, folder.meta_graph())
    trained = bool(signature.updates or folder.report.trained)
    write_report(stage, replace(folder.report, validation=None, trained=trained))
