"""What is known of where indices point, so that a device which holds them need ask no other."""

from dataclasses import dataclass
from typing import NamedTuple

from dtx.ir.dims import Dim, Shape


class Span(NamedTuple):
    """A dimension that is split as one of the size `blocks` is, with `inner` indices for each of that one's."""

    blocks: Dim
    inner: Dim = 1

    @property
    def size(self) -> Dim:
        return self.blocks * self.inner


@dataclass(frozen=True)
class Locality:
    """The tensor's first dimension is a multiple of `source`. If that and `target` are split as many ways, the indices
    in each block point into the same block of `target`. Where either is a count, its op must have been split so too.
    """

    source: Dim
    target: Span
    is_sure: bool = True  # else it is only to be expected, and costs alone rely on it
    is_ordered: bool = True  # the indices ascend, and none is out of range
    covers: bool = False  # each index of the target occurs
    columns: Shape | None = (
        None  # it holds coordinates, and this is of the first. The others' bounds, or -1.
    )
    is_splits: bool = False  # it holds where each row's entries begin, and their end
