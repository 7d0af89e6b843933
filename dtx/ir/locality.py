"""What is known of where a tensor of indices points.

If each device's indices point into that device's own block of a table, a gather or a scatter needs
no communication. The row numbers from `Where` are an example. `rules/inference/locality.py` tracks
this through a graph.
"""

from dataclasses import dataclass
from typing import NamedTuple

from dtx.ir.dims import Dim, Shape


class Span(NamedTuple):
    """A dimension of size `blocks * inner` that is split only between groups of `inner` indices.

    A batch that is flattened with its sequence is `Span(batch, length)`.
    """

    blocks: Dim
    inner: Dim = 1

    @property
    def size(self) -> Dim:
        return self.blocks * self.inner


@dataclass(frozen=True)
class Locality:
    """Says that block k of a tensor of indices points only into block k of a target dimension.

    The tensor's first dimension is a multiple of `source`. The claim holds if that dimension and
    `target` are split the same number of ways. Where either is a Count, the op that produced the
    count must have been split that way too.
    """

    source: Dim
    target: Span
    is_sure: bool = True  # else it is only likely, and nothing but costs may rely on it
    is_ordered: bool = True  # the indices ascend, and none is out of range
    covers: bool = False  # each index of the target occurs
    # Set if the rows are coordinates, as a sparse tensor's are. The claim is then about the first
    # column, and these are the bounds of the other columns, or -1 where they are unknown.
    columns: Shape | None = None
    is_splits: bool = False  # the tensor is the row splits of a ragged tensor
