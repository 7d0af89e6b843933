"""Parses YAML text into a tree that keeps line numbers.

The tree is built from PyYAML's event stream, for two reasons. Limits on size and depth then apply
before anything large is built. And only nulls and integers get a type, so that mesh axes called
`y`, `no` or `on` stay strings.
"""

import json
import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NoReturn

import yaml

from dtx import bounds
from dtx.errors import Fault, SpecError
from dtx.sharding import Layout

# Receives the line and the cause of a fault after which parsing can go on.
FaultHandler = Callable[[int, str], None]

# PyYAML has the faster C loader only if it was built with libyaml.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STANDARD_TAG = "tag:yaml.org,2002:"
_NULLS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,24}(\.0)?")
# A dynamic size, as in [?, 128]. YAML would take the question mark for the start of a key.
_BARE_QUESTION_MARK = re.compile(r"([\[,] *)\?(?= *[,\]])")
# Quotes are truncated because an entire spec may be one line of JSON.
_LONGEST_QUOTE = 400
_TOO_DEEP = f"values are nested more than {bounds.MAX_SPEC_DEPTH} levels deep"


@dataclass(frozen=True)
class YamlNode:
    """A YAML value and its position. `value` is a scalar, a list of nodes or a dict of nodes.

    For a value in a dict, `line` is the line of its key, and `last_line` is where the value ends.
    """

    value: Any
    line: int
    count: int = 1  # the values in this subtree, with aliases expanded
    depth: int = 0  # the levels of nesting in this subtree
    last_line: int = 0

    def plain(self) -> Any:
        """Return the value as ordinary dicts, lists and scalars."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


def refusal(file: str | Path, cause: str, line: int | None = None) -> SpecError:
    """The error for a fault after which a file cannot be read any further."""
    return SpecError([Fault.in_file(file, line, cause)])


def too_large(file: str | Path, noun: str) -> SpecError:
    advice = " Use globs for repeated layers." if noun == "spec" else ""
    return refusal(file, f"a {noun} may be at most {bounds.MAX_SPEC_BYTES:,} bytes long.{advice}")


def read_text(path: str | Path, noun: str) -> str:
    """Read a file in UTF-8, UTF-16 or UTF-32. Messages call it a `noun`."""
    try:
        with open(path, "rb") as file:
            data = file.read(bounds.MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise SpecError([Fault(f"cannot read the {noun} {path}: {error.strerror}")]) from error
    if len(data) > bounds.MAX_SPEC_BYTES:
        raise too_large(path, noun)
    try:
        # JSON and YAML 1.2 tell these encodings apart by the same rule. PyYAML's own decoding would
        # refuse UTF-32, and UTF-16 without a byte order mark.
        return data.decode(json.detect_encoding(data))
    except UnicodeError as error:
        raise refusal(path, f"not UTF-8 or UTF-16 text. Save the {noun} as UTF-8.") from error


def from_python(value: Any, depth: int = 0) -> YamlNode:
    """Build the tree of a spec, or of a section, that was given as Python objects."""
    if depth > bounds.MAX_SPEC_DEPTH:
        raise SpecError([Fault(_TOO_DEEP)])
    if isinstance(value, Layout):
        value = value.to_json()
    if isinstance(value, Mapping):
        value = {str(key): from_python(item, depth + 1) for key, item in value.items()}
    elif isinstance(value, list | tuple):
        value = [from_python(item, depth + 1) for item in value]
    elif isinstance(value, Integral) and not isinstance(value, bool):
        value = int(value)  # It may be one of NumPy's integers.
    return YamlNode(value, line=0)


def from_yaml(text: str, name: str, on_fault: FaultHandler) -> YamlNode:
    """Parse one YAML document, which messages call `name`.

    A duplicate key is reported to `on_fault`. Anything else that is wrong raises SpecError.
    """
    normalized = _BARE_QUESTION_MARK.sub(r"\1~", _normalize_spaces(text))
    try:
        return _TreeBuilder(yaml.parse(normalized, _LOADER), name, on_fault).document()
    except yaml.MarkedYAMLError as error:
        line_index = error.problem_mark.line if error.problem_mark else 0
        hint = _syntax_hint(text.splitlines(), line_index)
        raise refusal(name, f"not valid YAML: {error.problem}.{hint}", line_index + 1) from error
    except (yaml.YAMLError, UnicodeError) as error:
        cause = str(error).splitlines()[0]
        raise refusal(name, f"not a text file: {cause}") from error


def quote(text: str, entries: Iterable[YamlNode]) -> dict[int, str]:
    """Return the source text of mapping entries, by the number of each one's first line."""
    lines = _normalize_spaces(text).splitlines()
    # Of several entries that start on one line, the longest comes last and so is kept.
    last_lines = dict(sorted((entry.line, entry.last_line) for entry in entries if entry.line))
    quotes = {}
    for first, last in last_lines.items():
        source = textwrap.dedent("\n".join(line.rstrip() for line in lines[first - 1 : last]))
        if len(source) > _LONGEST_QUOTE:
            source = source[:_LONGEST_QUOTE] + "..."
        quotes[first] = source
    return quotes


def _normalize_spaces(text: str) -> str:
    """Tidy what editors and web pages leave: a stray byte order mark, no-break spaces and tabs."""
    return text.removeprefix("\ufeff").replace("\xa0", " ").expandtabs(4)


def _syntax_hint(lines: list[str], line_index: int) -> str:
    """Return a sentence on the likely cause of a syntax error, or else one that quotes its line."""
    line = lines[line_index].strip() if line_index < len(lines) else ""
    if re.search(r"(^|[{,])\s*\*", line):
        return ' Put a key that starts with * in quotes, as in "*/kernel".'
    if any(earlier.lstrip(" ").startswith("\t") for earlier in lines[: line_index + 1]):
        return " Indent with spaces, not tabs."
    return f" The line reads: {line[:80]}" if line else ""


class _TreeBuilder:
    """Builds nodes from a stream of PyYAML events, by recursive descent."""

    def __init__(self, events: Iterator[Any], name: str, on_fault: FaultHandler) -> None:
        self._events = self._tracking_last_line(events)
        self._name = name
        self._on_fault = on_fault
        self._anchors: dict[str, YamlNode] = {}
        self._value_count = 0
        self._last_line = 0

    def document(self) -> YamlNode:
        """Return the root of the only document that is not empty."""
        root = YamlNode(None, line=1)
        for event in self._events:
            if not isinstance(event, yaml.NodeEvent):
                continue
            node = self._node(event, depth=0)
            if node.value is None:
                continue
            if root.value is not None:
                self._refuse(
                    node.line, "a second YAML document starts here; remove the --- before it"
                )
            root = node
        return root

    def _tracking_last_line(self, events: Iterator[Any]) -> Iterator[Any]:
        for event in events:
            # The event that ends a block has no text, and lies on a later line than the block.
            has_text = event.end_mark.index > event.start_mark.index
            if has_text:
                self._last_line = event.end_mark.line + 1
            yield event

    def _node(self, event: Any, depth: int) -> YamlNode:
        """Build the node that starts with `event`."""
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._resolve_alias(event.anchor, line, depth)
        self._enforce_limits(line, 1, depth)
        if event.tag and not event.tag.startswith(_STANDARD_TAG):
            self._refuse(line, f"dtx does not read the YAML tag {event.tag}")
        if isinstance(event, yaml.ScalarEvent):
            node = YamlNode(_scalar(event), line)
        else:
            node = self._collection(event, line, depth)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _resolve_alias(self, anchor: str | None, line: int, depth: int) -> YamlNode:
        if anchor is None or anchor not in self._anchors:
            self._refuse(
                line, f"*{anchor} refers to no earlier anchor. If it is a glob, put it in quotes"
            )
        node = self._anchors[anchor]
        self._enforce_limits(line, node.count, depth + node.depth)
        return node

    def _collection(self, start_event: Any, line: int, depth: int) -> YamlNode:
        count_before = self._value_count
        value: dict[str, YamlNode] | list[YamlNode]
        if isinstance(start_event, yaml.MappingStartEvent):
            value = self._mapping(depth)
            children = list(value.values())
        else:
            children = [self._node(event, depth + 1) for event in self._until_collection_end()]
            value = children
        nested_count = self._value_count - count_before
        nested_depth = max((child.depth for child in children), default=0)
        return YamlNode(value, line, count=1 + nested_count, depth=1 + nested_depth)

    def _mapping(self, depth: int) -> dict[str, YamlNode]:
        """Read a mapping's entries. Its own entries override those that `<<` merges in."""
        entries: dict[str, YamlNode] = {}
        merged: dict[str, YamlNode] = {}
        for event in self._until_collection_end():
            line = event.start_mark.line + 1
            key = self._key(event, line, depth + 1)
            node = self._node(next(self._events), depth + 1)
            if key == "<<":
                self._merge(node, merged, line)
            elif key in entries:
                self._on_fault(
                    line,
                    f"{key!r} is given twice, first on line {entries[key].line}. "
                    "Remove one, or merge them.",
                )
            else:
                entries[key] = replace(node, line=line, last_line=self._last_line)
        return merged | entries

    def _key(self, event: Any, line: int, depth: int) -> str:
        """Read a key. It keeps its spelling even if it looks like a number or a null."""
        parsed = self._node(event, depth).value
        if isinstance(parsed, list | dict):
            self._refuse(line, "a key must be a name; put it in quotes if it starts with [ or {")
        return str(event.value if isinstance(event, yaml.ScalarEvent) else parsed)

    def _merge(self, node: YamlNode, merged: dict[str, YamlNode], line: int) -> None:
        """Add the entries of a mapping, or of a list of mappings, to `merged`. The first wins."""
        sources = node.value if isinstance(node.value, list) else [node]
        for source in sources:
            if not isinstance(source.value, dict):
                self._refuse(line, "<< merges only mappings, as in <<: *defaults")
            for key, item in source.value.items():
                merged.setdefault(key, item)

    def _until_collection_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _enforce_limits(self, line: int, new_values: int, depth: int) -> None:
        """Count some more values, and refuse a spec that has become too large or too deep."""
        self._value_count += new_values
        if depth > bounds.MAX_SPEC_DEPTH:
            self._refuse(line, _TOO_DEEP)
        if self._value_count > bounds.MAX_SPEC_VALUES:
            self._refuse(
                line,
                f"there are more than {bounds.MAX_SPEC_VALUES:,} values once aliases are expanded",
            )

    def _refuse(self, line: int, cause: str) -> NoReturn:
        raise refusal(self._name, cause, line)


def _scalar(event: Any) -> str | int | None:
    text: str = event.value
    # A scalar has a style if it is in quotes, or is a block of text.
    if event.style or event.tag == f"{_STANDARD_TAG}str":
        return text
    if text in _NULLS:
        return None
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", "").removesuffix(".0"))
    return text
