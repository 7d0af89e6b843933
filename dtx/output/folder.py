"""A folder that `dtx expand` wrote, and what its report says about running it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from dtx.errors import InputError, ModelError, nearest
from dtx.ir.dtypes import DType
from dtx.report.building import write_report
from dtx.report.stored import blaming, read_stored
from dtx.sharding.layout import Layout
from dtx.sharding.mesh import Mesh
from dtx.tf import protos

_UNKNOWN_RANK_SAMPLE = (4, 4)


@dataclass(frozen=True)
class Tensor:
    """An input, output or intermediate result. `layout` is None where a device's block cannot be named."""

    shape: tuple[int | None, ...] | None
    dtype: DType
    layout: Layout | None
    random: bool
    op: str


@dataclass(frozen=True)
class Input(Tensor):
    sample_shape: tuple[int, ...]
    index_limit: int | None


@dataclass(frozen=True)
class Variable(Tensor):
    name: str
    handle: str | None
    checkpoint_key: str | None
    checkpoint_offset: tuple[int, ...]  # of a partition, within the tensor under that key
    source_node: str

    def block_key(self, mesh: Mesh, device: int) -> str:
        return f"{self.name}/block_{mesh.index(device, self.layout.axes if self.layout else ())}"

    def node(self, device: int) -> str:
        return f"device_{device}/{self.handle}"


@dataclass(frozen=True)
class Signature:
    name: str
    scope: str
    inputs: dict[str, Input]
    outputs: dict[str, Tensor]
    tensors: dict[str, Tensor]
    updates: tuple[str, ...]


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.prefix = path / "variables" / "variables"
        file = path / "report.json"
        if not file.is_file():
            cause = "has no report.json" if path.exists() else "does not exist"
            raise InputError(f"{path} {cause}. Give a folder that dtx expand wrote.")
        self.report = read_stored(path)
        with blaming(file):
            try:
                self._read(self.report)
            except InputError as error:  # a bad mesh or layout
                raise ValueError(error) from error

    def _read(self, report: dict[str, Any]) -> None:
        self.mesh = Mesh(report["mesh"])
        source = report["source"]
        self.model = Path(source["model"])
        self.tags: list[str] | None = source["tags"] and list(source["tags"])
        self.fetch: list[str] = list(source["fetch"])
        self.on_gpus: bool = source["device_type"] == "gpu"
        self.variables = {name: self._variable(name, entry) for name, entry in report["variables"].items()}
        self.signatures = {name: self._signature(name, entry) for name, entry in report["signatures"].items()}

    def write_report(self, destination: Path, **changes: Any) -> None:
        with blaming(self.path / "report.json"):
            write_report(destination, self.report | changes)

    def signature(self, name: str | None) -> Signature:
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
        return saved.meta_graphs[0]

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
            raise ModelError(f"cannot read {self.path / name}: {cause}. Expand the model again.") from error

    def _tensor(self, entry: dict[str, Any]) -> dict[str, Any]:
        shape = None if entry["shape"] is None else tuple(None if s is None else int(s) for s in entry["shape"])
        layout = None
        if entry["layout"] is not None and not entry.get("pending") and not entry.get("in_control_flow"):
            layout = Layout.parse(entry["layout"])
            layout.check_axes(self.mesh)
        random, op = bool(entry.get("random")), entry.get("op", "")
        return {"shape": shape, "dtype": DType[entry["dtype"]], "layout": layout, "random": random, "op": op}

    def _variable(self, name: str, entry: dict[str, Any]) -> Variable:
        origin = {key: entry[key] for key in ("handle", "checkpoint_key", "source_node")}
        offset = tuple(map(int, entry.get("checkpoint_offset") or ()))
        return Variable(**self._tensor(entry), name=name, checkpoint_offset=offset, **origin)

    def _input(self, entry: dict[str, Any]) -> Input:
        sample_shape = _UNKNOWN_RANK_SAMPLE if entry["sample_shape"] is None else tuple(map(int, entry["sample_shape"]))
        return Input(**self._tensor(entry), sample_shape=sample_shape, index_limit=entry["index_limit"])

    def _signature(self, name: str, entry: dict[str, Any]) -> Signature:
        return Signature(
            name,
            entry["scope"],
            {key: self._input(item) for key, item in entry["inputs"].items()},
            {key: Tensor(**self._tensor(item)) for key, item in entry["outputs"].items()},
            {key: Tensor(**self._tensor(item)) for key, item in entry["tensors"].items()},
            tuple(self.variables[updated].name for updated in entry["updates"]),
        )
