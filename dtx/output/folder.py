"""A folder that `dtx expand` wrote, and what its report says about running it."""

from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError
from msgspec.structs import asdict
from numpy.typing import NDArray

from dtx.errors import InputError, ModelError, RunError, nearest
from dtx.files import refuse_url, write_atomically
from dtx.report.document import Input, Report, Signature
from dtx.report.render.html import render_html
from dtx.report.stored import read_report
from dtx.sharding import Mesh
from dtx.text import json_text
from dtx.tf import protos
from dtx.tf.attributes import read_tensor
from dtx.tf.conventions import checkpoint_prefix
from dtx.tf.graphs import restored_keys


class NamedSignature(Signature, kw_only=True):
    name: str

    @property
    def inputs_by_any_key(self) -> dict[str, Input]:
        return {alias: each for key, each in self.inputs.items() for alias in (key, *each.aliases)}


def write_report(folder: Path, report: Report) -> None:
    """Write report.json and report.html, which always show the same."""
    page = render_html(report)
    if (folder / "report.json").exists() and read_report(folder).files != report.files:
        raise RunError(f"another result has taken the place of {folder}")
    write_atomically(folder / "report.json", json_text(report) + "\n")
    write_atomically(folder / "report.html", page)


class Folder:
    def __init__(self, path: Path) -> None:
        refuse_url(path)
        if not (path / "report.json").is_file():
            cause = "has no report.json" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}. Give a folder that dtx expand wrote.")
        self.report = report = read_report(path)
        self.path, self.prefix = path, checkpoint_prefix(path)
        self.mesh, self.source, self.variables = Mesh(report.mesh), report.source, report.variables
        self.model, self.on_gpus = Path(self.source.model), self.source.device_type == "gpu"
        self.signatures = {
            key: NamedSignature(**asdict(each), name=key) for key, each in report.signatures.items()
        }

    def signature(self, name: str | None) -> NamedSignature:
        """The signature of this name; by default serving_default, or the only one."""
        if name is None and len(self.signatures) == 1:
            return next(iter(self.signatures.values()))
        if (found := self.signatures.get(name or "serving_default")) is not None:
            return found
        if name is None:
            raise InputError(f"choose a signature with --signature: {', '.join(self.signatures)}")
        advice = nearest(name, self.signatures) or f" It has: {', '.join(self.signatures)}."
        raise InputError(f"{self.path} has no signature {name!r}.{advice}")

    def meta_graph(self) -> Any:
        """The linked model."""
        saved = self._parse(protos.SavedModel, "saved_model.pb")
        if len(saved.meta_graphs) != 1:
            raise ModelError(f"{self.path / 'saved_model.pb'} is damaged. Expand the model again.")
        planned = {
            variable.node(device): variable.block_key(self.mesh, device).encode(errors="replace")
            for variable in self.variables.values()
            for device in variable.holders(self.mesh)
        }
        for node, key in restored_keys(saved.meta_graphs[0].graph_def).items():
            if planned.get(node) != key:  # A state would be saved under the wrong keys.
                raise ModelError(
                    f"{self.path / 'report.json'} does not describe {node} as saved_model.pb has it: its `mesh` or "
                    "`variables` were changed, or sorted by a formatter. Expand the model again."
                )
        return saved.meta_graphs[0]

    def defaults(self, signature: str) -> dict[str, NDArray[Any]]:
        """The values of the inputs that a call may leave out."""
        stated = self.meta_graph().signature_def[signature].defaults
        return {
            key: value for key, proto in stated.items() if (value := read_tensor(proto)) is not None
        }

    def device_graphs(self) -> Any:
        """host.pb and the files in devices/, as one GraphDef."""
        merged = self._parse(protos.GraphDef, "host.pb")
        for device in range(self.mesh.devices):
            merged.MergeFrom(self._parse(protos.GraphDef, f"devices/{device}.pb"))
        return merged

    def _parse(self, message: Any, name: str) -> Any:
        try:
            return message.FromString((self.path / name).read_bytes())
        except (OSError, DecodeError) as error:
            cause = error.strerror if isinstance(error, OSError) else "it is cut short or corrupt"
            raise ModelError(
                f"cannot read {self.path / name}: {cause}. Expand the model again."
            ) from error
