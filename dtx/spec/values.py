"""Parses the values of a spec's entries: byte sizes, shapes, tiles, assumptions and limits.

Each function raises InputError with the cause. The caller adds the file, the line and the key.
"""

import math
import re
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

from dtx import bounds
from dtx.errors import InputError
from dtx.spec.model import CAPACITIES, Amount, BranchCounts

_UNKNOWN_WORDS = ("?", "null", "none", "~")
# In an input's shape, -1 also marks a dynamic size. Under `assume`, it is an ordinary number.
_DYNAMIC_SIZE_WORDS = (*_UNKNOWN_WORDS, "-1")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_BYTES_PER_UNIT = {
    "": 1,
    "b": 1,
    **{f"{prefix}b": 1000**power for power, prefix in enumerate("kmgtp", start=1)},
    **{f"{prefix}ib": 1024**power for power, prefix in enumerate("kmgtp", start=1)},
}
_FLOPS_PER_UNIT = {
    "": 1,
    **{
        f"{prefix}{unit}": 1000**power
        for power, prefix in enumerate(("", "k", "m", "g", "t", "p"))
        for unit in ("flop", "flops")
    },
}
_NANOSECONDS_PER_UNIT = {"s": 10**9, "ms": 10**6, "us": 1000, "µs": 1000, "μs": 1000, "ns": 1}
_QUANTITY = re.compile(
    r"(?P<number>[0-9]{1,24}(?:\.[0-9]{1,24})?(?:e\+?[0-9]{1,2})?) *(?P<unit>[a-zµμ]*)"
)
_COUNT = re.compile(r"[0-9]{1,18}")
_NUMBER = re.compile(r"-?[0-9]{1,19}(\.[0-9]{1,18})?")


def parse_size(text: str | int) -> int:
    """Parse a number of bytes, with or without a unit: 4096, 64MiB or 1.5 GB."""
    expected = "a size: write a number of bytes, or add a unit, as in 64MiB or 2GB"
    return _parse_quantity(text, _BYTES_PER_UNIT, expected)


def parse_sizes(value: Any) -> tuple[int, ...]:
    """Parse one size or several, from a list or from text such as "16GiB,8GiB"."""
    items = value if isinstance(value, list) else str(value).split(",")
    # Without units, the commas of 1,000,000 would be taken for those between sizes.
    has_bare_number = isinstance(value, str) and any(item.strip().isdigit() for item in items)
    if not items or (len(items) > 1 and has_bare_number):
        raise InputError(f"{value!r} is not a size, or sizes with units, as in 16GiB,8GiB")
    return tuple(map(parse_size, items))


def parse_bandwidth(value: Any) -> float:
    """Parse bytes in a second, as in 10GB or 10 GB/s."""
    return _parse_rate(value, _BYTES_PER_UNIT, "a bandwidth: write it as in 10 GB/s")


def parse_flop_rate(value: Any) -> float:
    """Parse operations in a second, as in 1e11 or 100 GFLOP/s."""
    return _parse_rate(value, _FLOPS_PER_UNIT, "a rate: write it as in 100 GFLOP/s")


def _parse_rate(value: Any, scales: Mapping[str, int], expected: str) -> float:
    rate = _parse_quantity(str(value).strip().removesuffix("/s"), scales, expected)
    if rate == 0:
        raise InputError(f"{value!r} is too low: a rate must be at least 1")
    return float(rate)


def parse_duration(value: Any) -> float:
    """Parse a time with its unit into seconds."""
    if value == 0:
        return 0.0
    return _parse_quantity(value, _NANOSECONDS_PER_UNIT, "a time: write it as in 5 us") / 1e9


def _parse_quantity(text: str | int, scales: Mapping[str, int], expected: str) -> int:
    """Parse a number, times the scale of its unit. `expected` tells the user what to write."""
    quantity = _QUANTITY.fullmatch(str(text).strip().replace("_", "").lower())
    if not quantity or quantity["unit"] not in scales:
        raise InputError(f"{text!r} is not {expected}")
    return int(Fraction(quantity["number"]) * scales[quantity["unit"]])


def parse_shape(value: Any) -> tuple[int | None, ...]:
    """Parse an input's shape from a list, or from text such as "?,128". None is a dynamic size."""
    advice = "write one size per dimension, as in [8, 128]; null keeps a size dynamic"
    return tuple(_parse_dimension(size) for size in _items(value, advice))


def parse_tile_counts(value: Any) -> tuple[int, ...]:
    """Parse an input's numbers of tiles from a list, or from text such as "1,8,1,1"."""
    advice = "write a number of tiles for each dimension, as in 1,8,1,1; 1 leaves one in one piece"
    counts = []
    for item in _items(value, advice):
        word = str(item).strip()
        if not _COUNT.fullmatch(word) or int(word) == 0:
            raise InputError(f"{word!r} is not a number of tiles: {advice}")
        counts.append(int(word))
    total = math.prod(counts)
    if total > bounds.MAX_TILES:
        raise InputError(f"these counts make too many tiles; the limit is {bounds.MAX_TILES:,}")
    return tuple(counts)


def _items(value: Any, advice: str) -> list[Any]:
    """The items of a list, or of text with commas between them."""
    if isinstance(value, str):
        text = value.strip("[]() ").removesuffix(",")
        return text.split(",") if text else []
    if not isinstance(value, list):
        raise InputError(advice)
    return value


def parse_amount(value: Any) -> Amount:
    """Parse a value under `assume`: the counts of a conditional's sides, a shape, or a number."""
    if isinstance(value, dict):
        counts = {side: _parse_count(count) for side, count in value.items()}
        _check_magnitudes(list(counts.values()))
        return BranchCounts(tuple(counts.items()))
    if isinstance(value, list):
        sizes = tuple(
            None if str(size).lower() in _UNKNOWN_WORDS else round(_parse_number(size))
            for size in value
        )
        _check_magnitudes(sizes)
        return sizes
    number = _parse_number(value)
    _check_magnitudes([number])
    return number


def parse_limit(key: str, value: Any) -> int | bool | tuple[int, ...]:
    """Parse the value of the limit called `key`: a boolean, a count, FLOPs or bytes."""
    if key in CAPACITIES:
        return parse_sizes(value)
    if key.startswith("allow_"):
        return _parse_boolean(value)
    if key == "max_collectives":
        return _parse_count(value)
    if key == "max_device_flops":
        expected = "a number of operations: write it as in 6.0e+8 or 600MFLOP"
        return _parse_quantity(value, _FLOPS_PER_UNIT, expected)
    return parse_size(value)


def _parse_dimension(value: Any) -> int | None:
    word = str(value).strip().lower()
    if word in _DYNAMIC_SIZE_WORDS:
        return None
    if not _COUNT.fullmatch(word):
        raise InputError(
            f"{word!r} is not a size: write whole numbers, as in 8,128; null keeps a size dynamic"
        )
    return int(word)


def _parse_boolean(value: Any) -> bool:
    word = str(value).lower()
    if word not in _BOOLEANS:
        raise InputError(f"{value!r} is neither true nor false")
    return _BOOLEANS[word]


def _parse_count(value: Any) -> int:
    if not _COUNT.fullmatch(str(value)):
        raise InputError(f"{value!r} is not a count: write a whole number, 0 or more")
    return int(value)


def _parse_number(value: Any) -> float:
    if not _NUMBER.fullmatch(str(value)):
        raise InputError(
            f"{value!r} is not a number: write a count, a shape in brackets, "
            "or {then: 1, else: 9}"
        )
    return float(value) if "." in str(value) else int(value)


def _check_magnitudes(numbers: Sequence[float | None]) -> None:
    if any(abs(number) > bounds.MAX_ASSUMED for number in numbers if number is not None):
        raise InputError(f"a number here may be at most {bounds.MAX_ASSUMED:,}")
