"""Generating unique names."""

from collections.abc import Iterable


class Names:
    """The names that are in use in one namespace."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._last_suffix = dict.fromkeys(taken, 0)

    def unique(self, name: str) -> str:
        """Claim `name`, or if it is taken, the first free one of name_1, name_2 and so on."""
        base = name
        while name in self._last_suffix:
            self._last_suffix[base] += 1
            name = f"{base}_{self._last_suffix[base]}"
        self._last_suffix[name] = 0
        return name
