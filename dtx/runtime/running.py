"""Call an expanded model on inputs from files, and keep its outputs and its state."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dtx.errors import InputError
from dtx.files import real_path
from dtx.output import weights
from dtx.output.folder import Folder
from dtx.output.guard import FileDestination, FolderDestination
from dtx.runtime import saving
from dtx.runtime.arrays import Arrays, write_arrays
from dtx.runtime.cluster import HERE, Workers
from dtx.runtime.expanded import linked_recipe, open_expanded
from dtx.runtime.gpus import logical_gpus
from dtx.runtime.inputs import read_inputs
from dtx.runtime.session import Rejected
from dtx.text import listed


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
    shards = (
        signature is not None
        and signature.endswith("_shards")
        and signature not in folder.signatures
    )
    chosen = folder.signature(
        signature.removesuffix("_shards") if signature and shards else signature
    )
    name = chosen.name + "_shards" * shards
    defaults = {} if inputs or not chosen.inputs else folder.defaults(chosen.name)
    if not inputs and chosen.inputs.keys() - defaults.keys():
        raise InputError(f"{name} takes {', '.join(chosen.inputs)}. Give them with --inputs FILE.")
    for path in inputs:  # A bad file must not stop a long run halfway.
        read_inputs(path, folder, chosen)
    sources = [folder.model, *inputs]
    results_file = FileDestination(outputs, sources) if outputs else None
    if results_file:
        results_file.check_early()
    state = None
    if save_state:
        kept = [*sources, outputs] if outputs else sources
        state = _state_destination(save_state, out, kept, force, saving.is_trained(folder, chosen))
    recipe = linked_recipe(folder, allow_unsafe_ops)
    if state:
        saving.check_saveable(folder, chosen, recipe.graph)

    progress("Loading the model")
    with contextlib.ExitStack() as stack:
        connected = stack.enter_context(workers.connect(folder.mesh.devices))
        if not connected:  # Workers check their own blocks as they read them.
            weights.verify_blocks(folder)
            logical_gpus(folder)
        loaded = stack.enter_context(saving.pinned(folder, state.path)) if state else folder
        session = stack.enter_context(open_expanded(folder, recipe, connected, optimise=True))
        calls: list[Path | None] = [*inputs] * steps or [None] * steps
        for number, file in enumerate(calls, 1):
            progress(f"Call {number} of {len(calls)}")
            try:
                (results,) = session.call(
                    [name], read_inputs(file, folder, chosen) if file else defaults
                )
            except Rejected as error:
                raise InputError(
                    f"call {number} of {name} fails on {file or 'no inputs'}: {error}"
                ) from error
        warnings = list(session.notes)
        if state:
            progress("Saving the state")
            if unsaved := saving.unsaved_variables(loaded, chosen):
                warnings.append(
                    f"the model sets {listed(unsaved)} whenever it is loaded, so the state starts anew there"
                )
            with state.claimed(), state.staged() as stage:
                saving.save_state(session, loaded, chosen, stage, state)
        elif chosen.updates or chosen.updated_tables:
            changed = "variables" if chosen.updates else "tables"
            warnings.append(
                f"{name} updated {changed}, which were not kept. Keep them with --save-state FOLDER."
            )
    if results_file:
        warnings += write_arrays(results_file, results)
    return Ran(name, len(calls), session.where, results, warnings)


def _state_destination(
    path: Path, out: Path, sources: list[Path], force: bool, is_trained: bool
) -> FolderDestination:
    """It may be `out` itself, but nothing else inside or around that."""
    if real_path(path) == real_path(out):
        destination = FolderDestination(
            path, sources, force, is_trained, updates=saving.UPDATED_FILES
        )
    else:
        destination = FolderDestination(path, [*sources, out], force, is_trained)
    destination.check()
    return destination
