"""Works with the names of nodes and weights: their layers, their order, and repeated layers."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence

from dtx.spec.globs import stem
from dtx.text import spans

_NUMBER = re.compile(r"([0-9]{1,18})")
_PORT = re.compile(r":[0-9]+$")
_OPTIONAL_SUFFIX = re.compile(r"(?P<base>.*?)(?:_(?P<number>[0-9]{1,18}))?", re.DOTALL)
# The scopes that TensorFlow's own functions open inside a layer.
_OP_SCOPE = re.compile(
    r"/(Tensordot|einsum|moments|batchnorm|embedding_lookup|convolution|Gelu|BiasAdd|MatMul"
    r"|Conv[123]D|Cast|Reshape|strided_slice|assert_\w+|Assert)(_[0-9]+)?/.*"
)


def layer_of(name: str) -> str:
    """The name scope of a node or a tensor, which in a Keras model is its layer."""
    node_name = _PORT.sub("", name)
    scope, op_scopes = _OP_SCOPE.subn("", node_name)
    if not op_scopes:
        scope = node_name.rpartition("/")[0]
    return scope or node_name


def natural_key(name: str) -> list[list[str | int]]:
    """A sort key that compares numbers by value: dense, then dense_2, then dense_10."""
    return [_text_and_numbers(component) for component in name.split("/")]


def _text_and_numbers(component: str) -> list[str | int]:
    # Splitting at a captured pattern puts the matches at the odd positions.
    tokens = _NUMBER.split(component)
    return [int(token) if position % 2 else token for position, token in enumerate(tokens)]


def group_repeats(
    names: Iterable[str], traits: Callable[[str], Hashable] = lambda name: None
) -> list[list[str]]:
    """Groups the names that differ only in their numbers and have equal `traits`.

    Groups and their members keep the order in which the names appear.
    """
    groups: dict[Hashable, list[str]] = defaultdict(list)
    for name in names:
        groups[stem(name), traits(name)].append(name)
    return list(groups.values())


def fold_group(group: Sequence[str]) -> str:
    """One name for a group of repeated names, as in layer_{0..5}/kernel or dense{,_2}/kernel."""
    components = zip(*(name.split("/") for name in group), strict=True)
    return "/".join(
        _fold_component(sorted(set(variants), key=natural_key)) for variants in components
    )


def _fold_component(variants: list[str]) -> str:
    """Writes the variants of one component of a name in the brace notation of a shell."""
    if len(variants) == 1:
        return variants[0]

    tokenized = [_NUMBER.split(variant) for variant in variants]
    differ_only_in_numbers = len({tuple(tokens[::2]) for tokens in tokenized}) == 1
    if differ_only_in_numbers:
        return "".join(_fold_token(set(column)) for column in zip(*tokenized, strict=True))

    # Keras gives the first layer of a kind no suffix: dense, dense_1, dense_2.
    suffixed = [match for match in map(_OPTIONAL_SUFFIX.fullmatch, variants) if match]
    if len({match["base"] for match in suffixed}) == 1:
        numbers = [match["number"] for match in suffixed if match["number"]]
        suffixes = ",".join(f"_{span}" for span in _number_spans(numbers))
        return suffixed[0]["base"] + "{," + suffixes + "}"

    return "{" + ",".join(variants) + "}"


def _fold_token(variants: set[str]) -> str:
    if len(variants) == 1:
        return variants.pop()
    return "{" + ",".join(_number_spans(variants)) + "}"


def _number_spans(numbers: Collection[str]) -> list[str]:
    """Consecutive numbers become a range, as in 0..5, unless that would lose leading zeros."""
    if any(number != str(int(number)) for number in numbers):
        return sorted(numbers, key=lambda number: (int(number), number))
    return spans(map(int, numbers), "..")


def fold_names(names: Iterable[str]) -> list[str]:
    """The names, with each group of repeated ones folded into a single name."""
    return [fold_group(group) for group in group_repeats(names)]
