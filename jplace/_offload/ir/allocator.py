"""What a device's allocator may take beyond the bytes that it is asked for.

In XLA's pool, an array that comes and goes among others may take twice its size (see
`bfc.MOST_PADDING`). Arrays that are allocated together lie side by side, and are padded only at the
ends of the pool's regions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jplace._backend.capacity import BFC_GRANULE
from jplace._memory import bfc


class Allocator(NamedTuple):
    most_padding: int = 0
    reserved_share: float = 0  # Of the budget, for the ends of small regions.
    is_together: bool = False

    def padded(self, nbytes: int) -> int:
        return nbytes if self.is_together else nbytes + min(nbytes, self.most_padding)

    def unpadded(self, nbytes: float) -> float:
        """The largest array that is sure to fit there."""
        return max(nbytes / 2, nbytes - self.most_padding)

    def total(self, sizes: Sequence[int]) -> int:
        end = min(max(sizes, default=0), self.most_padding) if self.is_together else 0
        return sum(map(self.padded, sizes)) + end


EXACT = Allocator()
XLA_POOL = Allocator(most_padding=bfc.MOST_PADDING, reserved_share=1 / 16)


def rounded(nbytes: int) -> int:
    """The size that XLA's GPU allocator rounds an array up to."""
    return -(-nbytes // BFC_GRANULE) * BFC_GRANULE
