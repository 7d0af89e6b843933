"""What TF Serving needs for an expanded model: a session config, a fingerprint and its flags."""

import hashlib
import os
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx.tf import protos
from dtx.tf.conventions import checkpoint_prefix

SESSION_CONFIG = Path("serving", "session_config.pbtxt")
SERVER_SCRIPT = Path("serving", "serve.sh")
# The server reads this file from the root of a version's folder.
BATCHING_PARAMETERS = "batching_params.pbtxt"
# Existing folders are compared with this text to detect edits, so its wording must stay.
_SESSION_CONFIG_HEADER = (
    "# For tensorflow_model_server --tensorflow_session_config_file. "
    "Its default session has one CPU device.\n"
)
# It finds the folder from its own path, so that it names none and can be moved. Its branches are
# those of `serving_commands`.
_SCRIPT = """\
#!/bin/sh
# Serves this model with TF Serving. Further arguments go to the server.
set -eu
model=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
name=$(basename "$model")
# The server takes a folder of numbered versions. Any other model is linked into one.
case $name in
  *[!0-9]*)
    base=$model-versions
    mkdir -p "$base"
    ln -sfn "$model" "$base/1" ;;
  *)
    base=$(dirname "$model")
    name=$(basename "$base") ;;
esac
exec tensorflow_model_server \\
{flags}  "$@"
"""


def session_config(device_type: str, devices: int) -> str:
    """Return a ConfigProto, as text, that gives the server's session enough devices."""
    device_count = f'device_count {{ key: "{device_type.upper()}" value: {devices} }}\n'
    return _SESSION_CONFIG_HEADER + device_count


def write_session_config(folder: Path, device_type: str, devices: int) -> None:
    path = folder / SESSION_CONFIG
    path.parent.mkdir(exist_ok=True)
    path.write_text(session_config(device_type, devices))


def write_fingerprint(folder: Path, meta_graph: Any) -> None:
    """Write fingerprint.pb for a folder that already has its graph and its checkpoint.

    Each field hashes the same content as TensorFlow's does, but with another hash function. That
    suffices, since loaders only compare and log the values.
    """
    signatures = b"".join(
        name.encode() + meta_graph.signature_def[name].SerializeToString(deterministic=True)
        for name in sorted(meta_graph.signature_def)
    )
    fingerprint = protos.FingerprintDef(
        saved_model_checksum=_hash64((folder / "saved_model.pb").read_bytes()),
        graph_def_program_hash=_hash64(meta_graph.graph_def.SerializeToString(deterministic=True)),
        signature_def_hash=_hash64(signatures),
        saved_object_graph_hash=_hash64(b""),
        checkpoint_hash=_hash64(checkpoint_prefix(folder).with_suffix(".index").read_bytes()),
        version={"producer": 1},
    )
    (folder / "fingerprint.pb").write_bytes(fingerprint.SerializeToString())


def fingerprinted_files(folder: Path) -> dict[str, bool]:
    """Return whether each file that the fingerprint covers is unchanged, or {} if there is none."""
    try:
        fingerprint = protos.FingerprintDef.FromString((folder / "fingerprint.pb").read_bytes())
        recorded_hashes = {
            "saved_model.pb": fingerprint.saved_model_checksum,
            "variables/variables.index": fingerprint.checkpoint_hash,
        }
        return {
            name: _hash64((folder / name).read_bytes()) == recorded
            for name, recorded in recorded_hashes.items()
        }
    except (OSError, DecodeError):
        return {}


def is_version(out: Path) -> bool:
    """Return whether a folder's name is a number, which TF Serving takes for a model version."""
    name = os.path.basename(os.path.abspath(out))
    return re.fullmatch("[0-9]+", name) is not None


def write_server_script(folder: Path, device_type: str) -> None:
    """Write the script that starts the server, into a folder that has its other files."""
    flags = _server_flags(folder, device_type, name="$name", base="$base", model="$model")
    lines = "".join(f'  "{flag}" \\\n' for flag in flags)
    (folder / SERVER_SCRIPT).write_text(_SCRIPT.format(flags=lines))


def serving_commands(out: Path, device_type: str) -> list[list[str]]:
    """Return the words of the shell commands that the script in the folder `out` comes to."""
    folder = Path(os.path.abspath(out))
    commands = []
    if is_version(out):
        base = folder.parent
        name = base.name
    else:
        base = folder.with_name(f"{folder.name}-versions")
        name = folder.name
        commands.append(["mkdir", "-p", str(base)])
        commands.append(["ln", "-sfn", str(folder), str(base / "1")])
    flags = _server_flags(out, device_type, name or "model", str(base), str(folder))
    return [*commands, ["tensorflow_model_server", *flags]]


def _server_flags(folder: Path, device_type: str, name: str, base: str, model: str) -> list[str]:
    """`model` is how the flags refer to `folder`, and `base` to the folder of its versions."""
    flags = [
        f"--model_name={name}",
        "--rest_api_port=8501",
        f"--model_base_path={base}",
        # Without this flag the server turns XLA off. It only permits XLA, so it is given even for
        # an uncompiled model, whose next version may be compiled.
        "--xla_cpu_compilation_enabled=true",
        f"--tensorflow_session_config_file={model}/{SESSION_CONFIG}",
    ]
    if device_type != "cpu":
        flags.append(f"--xla_{device_type}_compilation_enabled=true")
    if (folder / BATCHING_PARAMETERS).is_file():
        flags += ["--enable_batching=true", "--enable_per_model_batching_parameters=true"]
    return flags


def _hash64(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
