"""YAML text as a tree that keeps line numbers.

The tree is built from the parser's events, so that size limits hold before anything large exists, and so
that only null and whole numbers are given a type: axes called `y`, `no` or `on` stay words.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NoReturn

import yaml

from dtx import bounds
from dtx.errors import SpecError
from dtx.sharding import Layout

_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_INTEGER = re.compile(r"[-+]?[0-9][0-9_]{0,24}(\.0)?")
_BARE_QUESTION_MARK = re.compile(r"([\[,] *)\?(?= *[,\]])")  # [?, 128], which YAML takes for a key
_LONGEST_QUOTE = 400  # a whole spec may be one line of JSON
_TOO_DEEP = f"the spec is nested more than {bounds.MAX_SPEC_DEPTH} levels deep"


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes. A value in a dict has the line of its key, and its last."""

    value: Any
    line: int
    count: int = 1  # of the values in it, with aliases expanded
    depth: int = 0
    last_line: int = 0

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        return [node.plain() for node in self.value] if isinstance(self.value, list) else self.value


def from_python(value: Any, depth: int = 0) -> Node:
    if depth > bounds.MAX_SPEC_DEPTH:
        raise SpecError([_TOO_DEEP])
    if isinstance(value, Layout):
        value = value.to_json()
    if isinstance(value, Mapping):
        return Node({str(key): from_python(item, depth + 1) for key, item in value.items()}, 0)
    if isinstance(value, (list, tuple)):
        return Node([from_python(item, depth + 1) for item in value], 0)
    return Node(
        int(value) if isinstance(value, Integral) and not isinstance(value, bool) else value, 0
    )


def _with_plain_spaces(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\xa0", " ").expandtabs(4)


def quote(text: str, entries: Iterable[Node]) -> dict[int, str]:
    """Entries of mappings as `text` has them, by their first lines."""
    lines = _with_plain_spaces(text).splitlines()
    ends = dict(sorted((entry.line, entry.last_line) for entry in entries if entry.line))
    found = {
        first: textwrap.dedent("\n".join(map(str.rstrip, lines[first - 1 : end])))
        for first, end in ends.items()
    }
    return {
        line: each[:_LONGEST_QUOTE] + "..." * (len(each) > _LONGEST_QUOTE)
        for line, each in found.items()
    }


def from_yaml(text: str, name: str, fault: Callable[[int, str], None]) -> Node:
    """Parse one document. Duplicate keys go to `fault`; what is not YAML raises SpecError."""
    tidy = _BARE_QUESTION_MARK.sub(r"\1~", _with_plain_spaces(text))
    try:
        return _Builder(yaml.parse(tidy, _LOADER), name, fault).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        cause = f"not valid YAML: {error.problem}.{_hint(text.splitlines(), line)}"
        raise SpecError([f"{name}:{line + 1}: {cause}"]) from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise SpecError([f"{name}: not a text file: {str(error).splitlines()[0]}"]) from error


def _hint(lines: list[str], at: int) -> str:
    line = "".join(lines[at : at + 1]).strip()
    if re.search(r"(^|[{,])\s*\*", line):
        return ' Put a key that starts with * in quotes, as in "*/kernel".'
    if any(earlier.lstrip(" ").startswith("\t") for earlier in lines[: at + 1]):
        return " Indent with spaces, not tabs."
    return f" The line reads: {line[:80]}" if line else ""


class _Builder:
    def __init__(self, events: Iterator[Any], name: str, fault: Callable[[int, str], None]) -> None:
        self._events = self._following(events)
        self._name = name
        self._fault = fault
        self._anchors: dict[str, Node] = {}
        self._count = 0
        self._last_line = 0

    def _following(self, events: Iterator[Any]) -> Iterator[Any]:
        for event in events:
            if (
                event.end_mark.index > event.start_mark.index
            ):  # The end of a block is empty, and on a later line.
                self._last_line = event.end_mark.line + 1
            yield event

    def document(self) -> Node:
        root = Node(None, 1)
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                node = self._node(event, 0)
                if node.value is not None and root.value is not None:
                    self._refuse(
                        node.line, "a second YAML document starts here; remove the --- before it"
                    )
                root = root if node.value is None else node
        return root

    def _refuse(self, line: int, cause: str) -> NoReturn:
        raise SpecError([f"{self._name}:{line}: {cause}"])

    def _node(self, event: Any, depth: int) -> Node:
        line, before = event.start_mark.line + 1, self._count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                self._refuse(
                    line,
                    f"*{event.anchor} refers to no earlier anchor. If it is a glob, put it in quotes",
                )
            node = self._anchors[event.anchor]
            self._admit(line, node.count, depth + node.depth)
            return node
        self._admit(line, 1, depth)
        if event.tag and not event.tag.startswith("tag:yaml.org,2002:"):
            self._refuse(line, f"dtx does not read the YAML tag {event.tag}")
        if isinstance(event, yaml.ScalarEvent):
            node = Node(_scalar(event), line)
        else:
            value = (
                self._mapping(depth)
                if isinstance(event, yaml.MappingStartEvent)
                else self._sequence(depth)
            )
            children = value.values() if isinstance(value, dict) else value
            node = Node(
                value,
                line,
                self._count - before,
                1 + max((child.depth for child in children), default=0),
            )
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _admit(self, line: int, count: int, depth: int) -> None:
        self._count += count
        if depth > bounds.MAX_SPEC_DEPTH:
            self._refuse(line, _TOO_DEEP)
        if self._count > bounds.MAX_SPEC_VALUES:
            self._refuse(
                line,
                f"the spec holds more than {bounds.MAX_SPEC_VALUES:,} values once aliases are expanded",
            )

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _sequence(self, depth: int) -> list[Node]:
        return [self._node(event, depth + 1) for event in self._until_end()]

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._until_end():
            line = event.start_mark.line + 1
            parsed = self._node(event, depth + 1).value
            if isinstance(parsed, (list, dict)):
                self._refuse(
                    line, "a key must be a name; put it in quotes if it starts with [ or {"
                )
            key = event.value if isinstance(event, yaml.ScalarEvent) else str(parsed)
            node = self._node(next(self._events), depth + 1)
            if key == "<<":
                for source in node.value if isinstance(node.value, list) else [node]:
                    if not isinstance(source.value, dict):
                        self._refuse(line, "<< merges only mappings, as in <<: *defaults")
                    for name, item in source.value.items():
                        merged.setdefault(name, item)
            elif key in own:
                self._fault(
                    line,
                    f"{key!r} is given twice, first on line {own[key].line}. Remove one, or merge them.",
                )
            else:
                own[key] = replace(node, line=line, last_line=self._last_line)
        return merged | own


def _scalar(event: Any) -> str | int | None:
    text: str = event.value
    if event.style or event.tag == "tag:yaml.org,2002:str":
        return text
    return (
        None
        if text in _NULLS
        else int(text.replace("_", "").removesuffix(".0"))
        if _INTEGER.fullmatch(text)
        else text
    )
