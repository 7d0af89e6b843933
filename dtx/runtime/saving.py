"""A saved state: a copy of an expanded model, with its variables and tables as the calls left them."""

import contextlib
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import UNSET
from msgspec.structs import replace

from dtx.errors import InputError
from dtx.files import link_or_copy, real_path, staging_area
from dtx.output import manifest, weights
from dtx.output.assets import ASSETS
from dtx.output.folder import Folder, NamedSignature, write_report
from dtx.output.guard import FolderDestination
from dtx.output.serving import SESSION_CONFIG, write_fingerprint, write_session_config
from dtx.output.writing import FOUND_SPEC
from dtx.report.document import Variable
from dtx.rules import Trait, has
from dtx.runtime.arrays import Arrays
from dtx.runtime.session import Session
from dtx.text import listed
from dtx.tf.checkpoint import CheckpointWriter
from dtx.tf.conventions import checkpoint_prefix
from dtx.tf.graphs import all_nodes

UPDATED_FILES = (manifest.INDEX, manifest.DATA, "fingerprint.pb")
_COPIED = ("saved_model.pb", "host.pb", "devices", SESSION_CONFIG, FOUND_SPEC, *ASSETS)


def check_saveable(folder: Folder, signature: NamedSignature, graph: Any) -> None:
    """Raise InputError, before the first call, if a saved state would lose a change to a table."""
    if signature.updated_tables is UNSET:
        if any(has(node.op, Trait.WRITES_TABLE) for node in all_nodes(graph)):
            raise InputError(
                f"{folder.path} changes lookup tables, and the dtx that wrote it did not note where they are stored. "
                "Expand the model again to save its state."
            )
    elif lost := [name for name in signature.updated_tables if name not in folder.report.tables]:
        raise InputError(
            f"{signature.name} changes the lookup table {listed(lost)}, which the model fills anew whenever it is "
            "loaded, so a saved state cannot keep it. Export it with the table's entries in its checkpoint alone."
        )


def unsaved_variables(folder: Folder, signature: NamedSignature) -> list[str]:
    """Those that the model sets whenever it is loaded, as it does the counters of a TF1 metric."""
    stored = weights.checkpoint_of(folder.path) or ()

    def is_kept(variable: Variable) -> bool:
        key = variable.block_key(folder.mesh, variable.holders(folder.mesh)[0])
        return key in stored and variable.name not in folder.report.set_at_load

    return [name for name in signature.updates if not is_kept(folder.variables[name])]


def is_trained(folder: Folder, signature: NamedSignature) -> bool:
    """Whether a state that is saved after these calls has other weights than the original."""
    return bool(signature.updates or signature.updated_tables) or manifest.has_trained_weights(
        folder.path
    )


@contextlib.contextmanager
def pinned(folder: Folder, beside: Path) -> Iterator[Folder]:
    """The folder as it is now, to save a state from. It may be moved or replaced before a long run ends."""
    with staging_area(real_path(beside)) as stage:
        for name in (*_COPIED, *UPDATED_FILES, "report.json"):
            _copy(folder.path / name, stage / name, _share)
        yield Folder(stage)


def save_state(
    session: Session,
    folder: Folder,
    signature: NamedSignature,
    stage: Path,
    destination: FolderDestination,
) -> None:
    """Fill `stage`. If it is to take the place of `folder`, what the user has added or edited there stays theirs."""
    write_session_config(
        stage, folder.source.device_type, folder.mesh.devices
    )  # The oldest folders have none.
    for name in _COPIED:
        _copy(folder.path / name, stage / name, shutil.copyfile)
    _write_checkpoint(session, folder, signature, checkpoint_prefix(stage))
    write_fingerprint(stage, folder.meta_graph())
    files = manifest.checksums(stage)
    is_in_place = bool(destination.updates)
    if is_in_place and (before := manifest.read_contents(folder.path)):
        copied = (name for name in files if name not in UPDATED_FILES)
        files |= {name: before.edited[name] for name in copied if name in before.edited}
        files = {name: checksum for name, checksum in files.items() if name not in before.added}
    write_report(
        stage, replace(folder.report, validation=None, trained=destination.is_trained, files=files)
    )


def _copy(source: Path, target: Path, copy_file: Callable[[Any, Any], object]) -> None:
    """Of a file or a folder, if there is one."""
    if source.is_dir():
        shutil.copytree(source, target, copy_function=copy_file)
    elif source.exists():
        target.parent.mkdir(exist_ok=True)
        copy_file(source, target)


def _share(source: str | Path, target: str | Path) -> None:
    link_or_copy(real_path(Path(source)), Path(target))


def _write_checkpoint(
    session: Session, folder: Folder, signature: NamedSignature, prefix: Path
) -> None:
    stored, tables = weights.checkpoint_of(folder.path), _table_contents(session, folder, signature)
    updated = {
        variable.block_key(folder.mesh, device): variable.node(device)
        for variable in (folder.variables[name] for name in signature.updates)
        for device in reversed(variable.holders(folder.mesh))
        if session.has_variable(variable.node(device))
    }
    with CheckpointWriter(prefix) as writer:
        for key in stored or ():
            assert stored is not None
            entry = stored.entry(key)
            if key in tables:
                writer.add(key, entry.dtype, tables[key].shape, [tables[key]])
            elif key in updated:
                writer.add(key, entry.dtype, *session.read_in_chunks(updated[key]))
            else:
                writer.add(
                    key,
                    entry.dtype,
                    entry.shape,
                    stored.read_block(key, weights.whole(entry.shape)),
                )


def _table_contents(session: Session, folder: Folder, signature: NamedSignature) -> Arrays:
    """The keys and the values of each table that the calls changed, by the checkpoint keys that it is loaded from."""
    contents: Arrays = {}
    for name in signature.updated_tables or ():
        table = folder.report.tables[name]
        holders = [folder.variables[table.keys], folder.variables[table.values]]
        exported = session.export_table(table.node, *(each.dtype for each in holders))
        contents |= {
            each.block_key(folder.mesh, 0): array
            for each, array in zip(holders, exported, strict=True)
        }
    return contents
