"""One-way broadcasts: the result is taken to have the size of one operand, its lead, and only the others may be 1."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from dtx.ir import Dim, dims


@dataclass
class Leads:
    """With B as the lead of broadcast(B, M), a mask of M rows may have 1 or B, and later ops see a batch of B."""

    _leads: dict[Dim, Dim] = field(default_factory=dict)  # by the broadcast

    def of(self, size: Dim) -> Dim:
        """Of two broadcasts that are equal, any that has all sizes of one and some of the other is equal too."""
        sizes = dims.broadcast_sizes(size)
        for wide, lead in self._leads.items():
            if dims.broadcast_sizes(lead) < sizes <= dims.broadcast_sizes(wide):
                return self.of(lead)
        return size

    def add(self, pairs: Iterable[tuple[Dim, Dim]]) -> bool:
        """Takes broadcasts with their leads, and says whether any is new. The first lead of a broadcast stands."""
        count = len(self._leads)
        for wide, lead in pairs:
            if self.of(wide) == wide:
                self._leads[wide] = lead
        return len(self._leads) > count

    def rename(self, rename: Callable[[Dim], Dim]) -> None:
        renamed = ((rename(wide), rename(lead)) for wide, lead in self._leads.items())
        self._leads = {wide: lead for wide, lead in renamed if wide != lead}
