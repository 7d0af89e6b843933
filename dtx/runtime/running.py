"""Implements `dtx run`: calls an expanded model on input files, and saves its outputs and state."""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dtx import defaults
from dtx.errors import InputError
from dtx.files import real_path
from dtx.output import weights
from dtx.output.folder import NamedSignature, OutputFolder
from dtx.output.guard import FileDestination, FolderDestination
from dtx.progress import SILENT, Progress
from dtx.runtime import saving
from dtx.runtime.arrays import Arrays, write_arrays
from dtx.runtime.cluster import IN_PROCESS, Workers
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.gpus import create_logical_gpus
from dtx.runtime.inputs import read_inputs
from dtx.runtime.session import Session
from dtx.runtime.tf_errors import Rejected
from dtx.text import listed
from dtx.tf.conventions import SHARDS_SUFFIX


@dataclass(frozen=True)
class RunResult:
    signature: str
    calls: int
    where: str  # the devices that it ran on
    outputs: Arrays  # of the last call
    warnings: list[str]


def run(
    folder: OutputFolder,
    inputs: Sequence[Path] = (),
    outputs: Path | None = None,
    *,
    signature: str | None = None,
    steps: int = defaults.RUN_STEPS,
    save_state: Path | None = None,
    force: bool = False,
    allow_unsafe_ops: bool = False,
    workers: Workers = IN_PROCESS,
    progress: Progress = SILENT,
) -> RunResult:
    """Call a signature of an expanded model on each file of `inputs`, `steps` times over."""
    # Check the inputs and the destinations first, so that none can stop a long run halfway.
    chosen, name = _choose_signature(folder, signature)
    defaults = {} if inputs else _default_inputs(folder, chosen, name)
    # A lone file is read only once, however many calls take it.
    read = functools.lru_cache(maxsize=1)(lambda path: read_inputs(path, folder, chosen))
    for path in inputs:
        read(path)
    sources = [folder.model, *inputs]
    outputs_file = FileDestination(outputs, sources) if outputs else None
    if outputs_file:
        outputs_file.check_early()
    state = None
    if save_state:
        protected = [*sources, outputs] if outputs else sources
        is_trained = saving.is_trained(folder, chosen)
        state = _state_destination(save_state, folder.path, protected, force, is_trained)
    recipe = linked_recipe(folder, allow_unsafe_ops)
    if state:
        saving.check_saveable(folder, chosen, recipe.graph)

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(workers.connect(folder.mesh.devices, progress=progress))
        if not cluster:  # Workers verify their own blocks as they read them.
            weights.verify_blocks(folder, progress)
            create_logical_gpus(folder)
        snapshot = stack.enter_context(saving.snapshot(folder, state.path)) if state else folder
        progress.start("Loading the model")
        session = stack.enter_context(
            open_expanded(folder, recipe, cluster, optimise=True, progress=progress)
        )

        files: Sequence[Path | None] = [*inputs] * steps if inputs else [None] * steps
        progress.start(f"Running {name}", len(files), "calls")
        for number, file in enumerate(files, 1):
            arrays = read(file) if file else defaults
            try:
                (results,) = session.call([name], arrays)
            except Rejected as error:
                raise InputError(
                    f"call {number} of {name} fails on {file or 'no inputs'}: {error}"
                ) from error
            progress.advance()

        warnings = list(session.notes)
        if state:
            progress.start("Saving the state")
            warnings += _save_state(session, snapshot, chosen, state)
        elif chosen.changes_state:
            changed = "variables" if chosen.updates else "tables"
            warnings.append(
                f"{name} updated {changed}, which were not kept. "
                "Keep them with --save-state FOLDER."
            )
    if outputs_file:
        warnings += write_arrays(outputs_file, results)
    return RunResult(name, len(files), session.where, results, warnings)


def _choose_signature(folder: OutputFolder, requested: str | None) -> tuple[NamedSignature, str]:
    """The report's entry for a signature, and the name to call, which may end in `_shards`."""
    if (
        requested is not None
        and requested.endswith(SHARDS_SUFFIX)
        and requested not in folder.signatures
    ):
        signature = folder.signature(requested.removesuffix(SHARDS_SUFFIX))
        return signature, signature.name + SHARDS_SUFFIX
    signature = folder.signature(requested)
    return signature, signature.name


def _default_inputs(folder: OutputFolder, signature: NamedSignature, name: str) -> Arrays:
    """The inputs for a call without input files. The model must have a default for each."""
    if not signature.inputs:
        return {}
    defaults = folder.defaults(signature.name)
    if signature.inputs.keys() - defaults.keys():
        keys = ", ".join(signature.inputs)
        raise InputError(f"{name} takes {keys}. Give them with --inputs FILE.")
    return defaults


def _state_destination(
    path: Path, out: Path, protected: list[Path], force: bool, is_trained: bool
) -> FolderDestination:
    """Check where the state is to go. That may be `out` itself, but nothing inside or around it."""
    if real_path(path) == real_path(out):
        destination = FolderDestination(
            path, protected, force, is_trained, updates=saving.UPDATED_FILES
        )
    else:
        destination = FolderDestination(path, [*protected, out], force, is_trained)
    destination.check()
    return destination


def _save_state(
    session: Session,
    folder: OutputFolder,
    signature: NamedSignature,
    destination: FolderDestination,
) -> list[str]:
    """Save the state, and return warnings."""
    unsaved = saving.unsaved_variables(folder, signature)
    with destination.locked(), destination.staged() as stage:
        saving.save_state(session, folder, signature, stage, destination)
    if not unsaved:
        return []
    return [
        f"the model sets {listed(unsaved)} whenever it is loaded, so the state starts anew there"
    ]
