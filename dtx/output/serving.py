"""What TF Serving needs of an expanded model: a session config, a fingerprint, and a version that appears validated."""

import contextlib
import hashlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dtx.errors import DtxError
from dtx.files import move_folder
from dtx.tf import protos
from dtx.tf.conventions import checkpoint_prefix

SESSION_CONFIG = Path("serving", "session_config.pbtxt")
_CONFIG = """\
# For tensorflow_model_server --tensorflow_session_config_file. Its default session has one CPU device.
device_count {{ key: "{kind}" value: {count} }}
"""


def write_session_config(folder: Path, device_type: str, devices: int) -> None:
    (folder / SESSION_CONFIG).parent.mkdir()
    (folder / SESSION_CONFIG).write_text(_CONFIG.format(kind=device_type.upper(), count=devices))


def write_fingerprint(folder: Path, meta_graph: Any) -> None:
    """Each field is a hash of the part that TensorFlow's is. Loaders only compare and log them."""

    def hashed(*parts: bytes) -> int:
        return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")

    signatures = [
        name.encode() + meta_graph.signature_def[name].SerializeToString(deterministic=True)
        for name in sorted(meta_graph.signature_def)
    ]
    fingerprint = protos.FingerprintDef(
        saved_model_checksum=hashed((folder / "saved_model.pb").read_bytes()),
        graph_def_program_hash=hashed(meta_graph.graph_def.SerializeToString(deterministic=True)),
        signature_def_hash=hashed(*signatures),
        saved_object_graph_hash=hashed(),
        checkpoint_hash=hashed(checkpoint_prefix(folder).with_suffix(".index").read_bytes()),
        version={"producer": 1},
    )
    (folder / "fingerprint.pb").write_bytes(fingerprint.SerializeToString())


def _is_version(out: Path) -> bool:
    return re.fullmatch("[0-9]+", os.path.basename(os.path.abspath(out))) is not None


def serving_command(out: Path) -> str:
    """The server takes a folder of numbered versions. Any other OUT is linked into one."""
    whole = Path(os.path.abspath(out))
    base = whole.parent if _is_version(out) else whole.with_name(f"{whole.name}-versions")
    name = (base if _is_version(out) else whole).name or "model"
    flags = [f"--model_name={name}", f"--model_base_path={base}", "--rest_api_port=8501"]
    commands = [["tensorflow_model_server", *flags, f"--tensorflow_session_config_file={whole / SESSION_CONFIG}"]]
    links = [] if _is_version(out) else [["mkdir", "-p", str(base)], ["ln", "-sfn", str(whole), str(base / "1")]]
    return " && ".join(map(shlex.join, [*links, *commands]))


def until_validated(out: Path) -> Path:
    """Where to write first. A server loads a numbered folder as soon as it sees one, and ignores any other name."""
    if not _is_version(out):
        return out
    target = out.resolve() if out.is_symlink() or not out.name.isdigit() else out
    return target.with_name(f"{target.name}.unvalidated")


@contextlib.contextmanager
def validating(written: Path, out: Path, force: bool) -> Iterator[None]:
    """Once the block has validated `written`, it becomes `out`."""
    if written == out:
        yield
        return
    try:
        yield
    except DtxError as error:
        error.add_detail(
            f"{out} is left as it was. The result is in {written}, which TF Serving ignores until you rename it."
        )
        raise
    move_folder(written, out, force)
