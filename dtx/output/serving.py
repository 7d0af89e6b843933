"""What TF Serving needs of an expanded model: a session config, a fingerprint, and the flags to start it with."""

import hashlib
import os
import re
import shlex
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx.tf import protos
from dtx.tf.conventions import checkpoint_prefix

SESSION_CONFIG = Path("serving", "session_config.pbtxt")
BATCHING_PARAMETERS = (
    "batching_params.pbtxt"  # The server reads it from the root of a version's folder.
)
_CONFIG = """\
# For tensorflow_model_server --tensorflow_session_config_file. Its default session has one CPU device.
device_count {{ key: "{kind}" value: {count} }}
"""


def session_config(device_type: str, devices: int) -> str:
    return _CONFIG.format(kind=device_type.upper(), count=devices)


def write_session_config(folder: Path, device_type: str, devices: int) -> None:
    (folder / SESSION_CONFIG).parent.mkdir(exist_ok=True)
    (folder / SESSION_CONFIG).write_text(session_config(device_type, devices))


def write_fingerprint(folder: Path, meta_graph: Any) -> None:
    """Each field is a hash of the part that TensorFlow's is. Loaders only compare and log them."""
    signatures = [
        name.encode() + meta_graph.signature_def[name].SerializeToString(deterministic=True)
        for name in sorted(meta_graph.signature_def)
    ]
    fingerprint = protos.FingerprintDef(
        saved_model_checksum=_hashed((folder / "saved_model.pb").read_bytes()),
        graph_def_program_hash=_hashed(meta_graph.graph_def.SerializeToString(deterministic=True)),
        signature_def_hash=_hashed(*signatures),
        saved_object_graph_hash=_hashed(),
        checkpoint_hash=_hashed(checkpoint_prefix(folder).with_suffix(".index").read_bytes()),
        version={"producer": 1},
    )
    (folder / "fingerprint.pb").write_bytes(fingerprint.SerializeToString())


def fingerprinted_files(folder: Path) -> dict[str, bool]:
    """For the files that the fingerprint covers, whether each is as it was. Empty if there is no fingerprint."""
    try:
        stated = protos.FingerprintDef.FromString((folder / "fingerprint.pb").read_bytes())
        hashes = {
            "saved_model.pb": stated.saved_model_checksum,
            "variables/variables.index": stated.checkpoint_hash,
        }
        return {
            name: _hashed((folder / name).read_bytes()) == each for name, each in hashes.items()
        }
    except (OSError, DecodeError):
        return {}


def _hashed(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"".join(parts), digest_size=8).digest(), "little")


def is_version(out: Path) -> bool:
    return re.fullmatch("[0-9]+", os.path.basename(os.path.abspath(out))) is not None


def serving_command(out: Path, device_type: str) -> str:
    """The server takes a folder of numbered versions. Any other OUT is linked into one."""
    whole = Path(os.path.abspath(out))
    base = whole.parent if is_version(out) else whole.with_name(f"{whole.name}-versions")
    name = (base if is_version(out) else whole).name or "model"
    flags = [f"--model_name={name}", f"--model_base_path={base}", "--rest_api_port=8501"]
    flags.append(f"--tensorflow_session_config_file={whole / SESSION_CONFIG}")
    # Without it the server turns XLA off. The flag only permits XLA, so it suits a later, compiled version too.
    flags += [
        f"--xla_{kind}_compilation_enabled=true" for kind in dict.fromkeys(["cpu", device_type])
    ]
    if (out / BATCHING_PARAMETERS).is_file():
        flags += ["--enable_batching=true", "--enable_per_model_batching_parameters=true"]
    links = (
        []
        if is_version(out)
        else [["mkdir", "-p", str(base)], ["ln", "-sfn", str(whole), str(base / "1")]]
    )
    return " && ".join(map(shlex.join, [*links, ["tensorflow_model_server", *flags]]))
