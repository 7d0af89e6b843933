"""Handing out names that differ from one another."""

from collections.abc import Iterable


class Names:
    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = dict.fromkeys(taken, 0)

    def unique(self, name: str) -> str:
        """`name`, or else it with the first free suffix of _1, _2 and so on."""
        base = name
        while name in self._taken:
            self._taken[base] += 1
            name = f"{base}_{self._taken[base]}"
        self._taken[name] = 0
        return name
