"""Layers, and the folding of names that differ only in their numbers."""

import fnmatch
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

from dtx.spec.globs import stem
from dtx.text import spans

_NUMBER = re.compile(r"([0-9]{1,18})")
_PORT = re.compile(r":[0-9]+$")
_SUFFIX = re.compile(r"(.*?)(?:_([0-9]{1,18}))?", re.DOTALL)
# The scopes that TensorFlow's own functions open inside a layer.
_OP_SCOPE = re.compile(
    r"/(Tensordot|einsum|moments|batchnorm|embedding_lookup|convolution|Gelu|BiasAdd|MatMul|Conv[123]D|Cast"
    r"|Reshape|strided_slice|assert_\w+|Assert)(_[0-9]+)?/.*"
)


def layer_of(name: str) -> str:
    """The scope in which a node or its tensor was made, which for Keras is its layer."""
    name = _PORT.sub("", name)
    scope, count = _OP_SCOPE.subn("", name)
    return (scope if count else name.rpartition("/")[0]) or name


def natural(name: str) -> list[list[str | int]]:
    """A sort key under which dense precedes dense_2, and that dense_10."""
    parts = (_NUMBER.split(part) for part in name.split("/"))
    return [
        [int(piece) if at % 2 else piece for at, piece in enumerate(pieces)] for pieces in parts
    ]


def matches(names: Iterable[str], pattern: str) -> bool:
    pattern = pattern.removesuffix(":0")
    return any(name == pattern or fnmatch.fnmatchcase(name, pattern) for name in names)


def repeats(
    names: Iterable[str], traits: Callable[[str], Hashable] = lambda name: None
) -> list[list[str]]:
    """Groups of the names that differ only in their numbers and have equal traits, in order of appearance."""
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name in names:
        groups[stem(name), traits(name)].append(name)
    return list(groups.values())


def label(group: Sequence[str]) -> str:
    """One name for a group of repeats, as in layer_{0..5}/kernel or dense{,_2}/kernel."""
    columns = zip(*(name.split("/") for name in group), strict=True)
    return "/".join(_part_label(sorted(set(column), key=natural)) for column in columns)


def _part_label(parts: list[str]) -> str:
    if len(parts) == 1:
        return parts[0]
    pieces = [_NUMBER.split(part) for part in parts]
    if len({tuple(each[::2]) for each in pieces}) == 1:
        columns = (set(column) for column in zip(*pieces, strict=True))
        return "".join(
            c.pop() if len(c) == 1 else f"{{{','.join(spans(map(int, c), '..'))}}}" for c in columns
        )
    found = [match for match in map(_SUFFIX.fullmatch, parts) if match]
    if len({match[1] for match in found}) == 1:
        numbers = spans((int(match[2]) for match in found if match[2]), "..")
        return f"{found[0][1]}{{,{','.join(f'_{each}' for each in numbers)}}}"
    return f"{{{','.join(parts)}}}"


def folded(names: Iterable[str]) -> list[str]:
    return [label(group) for group in repeats(names)]
