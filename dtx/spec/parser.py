"""Read a spec from a file, text or a mapping, and lay the flags over it."""

import contextlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from fractions import Fraction
from pathlib import Path
from typing import Any

from dtx import bounds
from dtx.errors import InputError, SpecError, nearest
from dtx.sharding import Layout, Mesh
from dtx.spec import tree
from dtx.spec.model import (
    Amount,
    Assumption,
    Limit,
    Limits,
    Pin,
    PlaceEntry,
    Runs,
    Sizes,
    Spec,
    Stages,
)
from dtx.spec.staging import StageFlags, check_stages, parse_indices, parse_stages
from dtx.spec.tree import Node

MeshArgument = Mesh | str | Mapping[str, int] | None
SizesArgument = Sequence[str] | Mapping[str, Any]

_QUOTED = (
    "assume",
    "inputs",
    "variables",
    "tensors",
    "outputs",
    "place",
)  # Causes and warnings name their lines.
_LISTS = ("shapes", "samples", *_QUOTED, "limits")
_SECTIONS = ("mesh", "stages", *_LISTS)
_LIMITS = tuple(field.name for field in fields(Limits))
_DYNAMIC = ("?", "null", "none", "~", "-1")
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgtp", 1)
    for suffix, base in (("b", 1000), ("ib", 1024))
}
_TOO_LARGE = (
    f"a spec may be at most {bounds.MAX_SPEC_BYTES:,} bytes long. Use globs for repeated layers."
)


def read_spec(
    source: str | Path | Mapping[str, Any] | None,
    mesh: MeshArgument = None,
    shapes: SizesArgument = (),
    samples: SizesArgument = (),
    staging: StageFlags = StageFlags(),  # noqa: B008
) -> Spec:
    """Read the spec at a path, or one given as a mapping. The other arguments override it.

    SpecError is raised if there is nothing to go on with: the file is unreadable or not YAML, or the mesh
    is bad. Other faults are returned in `Spec.faults`, to be listed with those that only the model shows.
    """
    if source is None or isinstance(source, Mapping):
        return _Parser(None).parse(tree.from_python(source), mesh, shapes, samples, staging)
    try:
        with open(source, "rb") as file:
            data = file.read(bounds.MAX_SPEC_BYTES + 1)
        if len(data) > bounds.MAX_SPEC_BYTES:
            raise SpecError([f"{source}: {_TOO_LARGE}"])
        text = data.decode(json.detect_encoding(data))
    except OSError as error:
        raise SpecError([f"cannot read the spec {source}: {error.strerror}"]) from error
    except UnicodeError as error:
        raise SpecError([f"{source}: not UTF-8 or UTF-16 text. Save the spec as UTF-8."]) from error
    return parse_spec(text, str(source), mesh, shapes, samples, staging)


def parse_spec(
    text: str,
    name: str,
    mesh: MeshArgument = None,
    shapes: SizesArgument = (),
    samples: SizesArgument = (),
    staging: StageFlags = StageFlags(),  # noqa: B008
) -> Spec:
    """As `read_spec`, from text. Messages call the text `name`."""
    if len(text) > bounds.MAX_SPEC_BYTES:
        raise SpecError([f"{name}: {_TOO_LARGE}"])
    parser = _Parser(Path(name), text)
    return parser.parse(tree.from_yaml(text, name, parser.fault), mesh, shapes, samples, staging)


def parse_size(text: str | int) -> int:
    """Bytes, from a number with or without a unit: 4096, 64MiB, 1.5 GB."""
    written = str(text).strip().replace("_", "").lower()
    found = re.fullmatch(r"([0-9]{1,24}(?:\.[0-9]{1,24})?(?:e\+?[0-9]{1,2})?) *([a-z]*)", written)
    if not found or found[2] not in _UNITS:
        raise InputError(
            f"{text!r} is not a size: write a number of bytes, or add a unit, as in 64MiB or 2GB"
        )
    return int(Fraction(found[1]) * _UNITS[found[2]])


class _Parser:
    def __init__(self, path: Path | None, text: str = "") -> None:
        self._spec, self._text = Spec(path), text
        self._faults: list[tuple[int, str]] = []

    def fault(self, line: int | None, cause: str) -> None:
        self._faults.append((line or 0, f"{self._spec.where(line)}: {cause}"))

    def _listed(self) -> tuple[str, ...]:
        return tuple(fault for _, fault in sorted(self._faults, key=lambda pair: pair[0]))

    @contextlib.contextmanager
    def _noting(self, line: int | None, subject: str = "") -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self.fault(line, f"{subject}: {error}" if subject else str(error))

    def parse(
        self,
        root: Node,
        mesh: MeshArgument,
        shapes: SizesArgument,
        samples: SizesArgument,
        staging: StageFlags,
    ) -> Spec:
        if not isinstance(root.value, dict | None):
            self.fault(root.line, f"a spec is a mapping with the sections {', '.join(_SECTIONS)}")
            raise SpecError(self._listed())
        sections: dict[str, Node] = root.value or {}
        for key, node in sections.items():
            if key not in (*_SECTIONS, "$schema"):
                self.fault(node.line, f"unknown section {key!r}.{_choices(key, _SECTIONS)}")
        entries = {name: self._entries(name, sections.get(name)) for name in _LISTS}
        written = sections.get("mesh", Node(None, 0))
        has_mesh = written.value not in (None, {}, [])
        chosen = self._mesh(written.plain(), written.line) if has_mesh else None
        if mesh is not None:
            chosen = self._mesh(tree.from_python(mesh).plain(), None)
        is_bad = chosen is None and (mesh is not None or has_mesh)
        staging = staging._replace(mesh_is_flag=mesh is not None)
        chosen, stages = (
            (None, None) if is_bad else self._stages(sections.get("stages"), chosen, staging)
        )
        quoted = [node for name in _QUOTED for node in entries[name].values()]
        spec = replace(
            self._spec,
            quotes=tree.quote(
                self._text, [*quoted, sections["stages"]] if "stages" in sections else quoted
            ),
            mesh=chosen,
            stages=stages,
            place=self._placements(entries["place"], chosen),
            shapes=self._sizes(entries["shapes"], shapes),
            samples=self._sizes(entries["samples"], samples),
            assume=self._assumptions(entries["assume"]),
            inputs=self._pins(entries["inputs"], chosen),
            variables=self._pins(entries["variables"], chosen),
            tensors=self._pins(entries["tensors"], chosen),
            outputs=self._pins(entries["outputs"], chosen),
            limits=self._limits(entries["limits"]),
        )
        if is_bad:
            raise SpecError(self._listed())
        for pin in (pin for pin in spec.pins if stages and stages.axis in pin.layout.axes):
            self.fault(
                pin.line,
                f"{pin.key}: the axis of `stages` cannot split a tensor too. Add another to the mesh.",
            )
        return replace(spec, faults=self._listed())

    def _entries(self, section: str, node: Node | None) -> dict[str, Node]:
        if node is None or node.value is None or node.value == []:
            return {}
        if not isinstance(node.value, dict):
            self.fault(
                node.line,
                f"under {section}, write one `name: value` to a line, with a space after the colon",
            )
            return {}
        return node.value

    def _mesh(self, written: Any, line: int | None) -> Mesh | None:
        with self._noting(line):
            if isinstance(written, str):
                return Mesh.parse(written)
            if isinstance(written, dict):
                return Mesh(written)
            raise InputError("bad mesh: write the axes and their sizes, as in {data: 2, model: 4}")
        return None

    def _stages(
        self, node: Node | None, mesh: Mesh | None, flags: StageFlags
    ) -> tuple[Mesh | None, Stages | None]:
        written = None
        if node and node.value is not None:
            with self._noting(node.line, "stages"):
                written = parse_stages(node.plain(), node.line)
        try:
            mesh, stages = flags.over(mesh, written)
        except InputError as error:
            raise SpecError([*self._listed(), str(error)]) from None
        if mesh is None or stages is None:
            return mesh, stages
        with self._noting(stages.line, "stages"):
            check_stages(stages, mesh)
            return mesh, stages
        return mesh, None

    def _placements(self, entries: dict[str, Node], mesh: Mesh | None) -> tuple[PlaceEntry, ...]:
        placements = []
        for key, node in entries.items():
            with self._noting(node.line, key):
                placements.append(PlaceEntry(key, parse_indices(node.plain(), mesh), node.line))
        return tuple(placements)

    def _pins(self, entries: dict[str, Node], mesh: Mesh | None) -> tuple[Pin, ...]:
        pins = []
        for key, node in entries.items():
            with self._noting(node.line, key):
                layout = Layout.parse(node.plain())
                if mesh is not None:
                    layout.check_axes(mesh)
                pins.append(Pin(key, layout, node.line))
        return tuple(pins)

    def _sizes(self, entries: dict[str, Node], flags: SizesArgument) -> tuple[Sizes, ...]:
        found: dict[str, Sizes] = {}
        for key, node in entries.items():
            with self._noting(node.line, key):
                found[key] = Sizes(key, _parse_sizes(node.plain()), node.line)
        for key, written in self._flags(flags).items():
            with self._noting(None, key):
                found[key] = Sizes(key, _parse_sizes(written), None)
        return tuple(found.values())

    def _assumptions(self, entries: dict[str, Node]) -> tuple[Assumption, ...]:
        found = []
        for key, node in entries.items():
            with self._noting(node.line, key):
                found.append(Assumption(key, _parse_amount(node.plain()), node.line))
        return tuple(found)

    def _flags(self, flags: SizesArgument) -> dict[str, Any]:
        if isinstance(flags, Mapping):
            return dict(tree.from_python(flags).plain())
        given: dict[str, str] = {}
        for flag in [flags] if isinstance(flags, str) else flags:
            key, _, sizes = (part.strip() for part in flag.rpartition("="))
            if not key:
                self.fault(None, f"{flag!r} names no input: write INPUT=SIZES, as in tokens=8,128")
            elif given.setdefault(key, sizes) != sizes:
                self.fault(None, f"sizes are given twice for {key!r}")
        return given

    def _limits(self, entries: dict[str, Node]) -> Limits:
        limits: dict[str, Limit[Any]] = {}
        for key, node in entries.items():
            if key not in _LIMITS:
                self.fault(node.line, f"unknown limit {key!r}.{_choices(key, _LIMITS)}")
            elif node.value is None:
                self.fault(
                    node.line, f"the limit {key} has no value. Give one, or remove the line."
                )
            else:
                with self._noting(node.line, key):
                    limits[key] = Limit(_parse_limit(key, node.plain()), node.line)
        return Limits(**limits)


def _choices(key: str, known: Sequence[str]) -> str:
    return nearest(key[:100].lower(), known, 1) or f" Choose from: {', '.join(known)}."


def _parse_sizes(written: Any) -> tuple[int | None, ...]:
    if isinstance(written, str):
        listed = written.strip("[]() ").removesuffix(",")
        written = listed.split(",") if listed else []
    if not isinstance(written, list):
        raise InputError("write one size per dimension, as in [8, 128]; null keeps a size dynamic")
    words = [str(size).strip().lower() for size in written]
    for word in words:
        if word not in _DYNAMIC and not re.fullmatch(r"[0-9]{1,18}", word):
            raise InputError(
                f"{word!r} is not a size: write whole numbers, as in 8,128; null keeps a size dynamic"
            )
    return tuple(None if word in _DYNAMIC else int(word) for word in words)


def _parse_count(written: Any) -> int:
    if not re.fullmatch(r"[0-9]{1,18}", str(written)):
        raise InputError(f"{written!r} is not a count: write a whole number, 0 or more")
    return int(written)


def _parse_number(written: Any) -> float:
    if not re.fullmatch(r"-?[0-9]{1,19}(\.[0-9]{1,18})?", str(written)):
        raise InputError(
            f"{written!r} is not a number: write a count, a shape in brackets, or {{then: 1, else: 9}}"
        )
    return float(written) if "." in str(written) else int(written)


def _parse_amount(written: Any) -> Amount:
    amount: Amount
    if isinstance(written, dict):
        amount = Runs(tuple((side, _parse_count(count)) for side, count in written.items()))
        numbers: Sequence[float | None] = [count for _, count in amount.sides]
    elif isinstance(written, list):
        is_open = (str(each).lower() in _DYNAMIC and str(each) != "-1" for each in written)
        numbers = amount = tuple(
            None if flag else round(_parse_number(each))
            for each, flag in zip(written, is_open, strict=True)
        )
    else:
        numbers = [amount := _parse_number(written)]
    if any(abs(number) > bounds.MAX_ASSUMED for number in numbers if number):
        raise InputError(f"a number here may be at most {bounds.MAX_ASSUMED:,}")
    return amount


def _parse_limit(key: str, written: Any) -> int:
    if key.startswith("allow_"):
        if str(written).lower() not in _TRUTHS:
            raise InputError(f"{written!r} is neither true nor false")
        return _TRUTHS[str(written).lower()]
    return _parse_count(written) if key == "max_collectives" else parse_size(written)
