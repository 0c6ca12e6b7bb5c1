"""What a device's allocator may take beyond the bytes that it is asked for.

XLA's pool hands out a free chunk whole if the rest of it would be smaller than both the request and
128 MiB. So an array that comes and goes among others may take twice its size. Arrays that are
allocated together lie side by side, and are padded only at the ends of the pool's regions.
"""

from collections.abc import Sequence
from typing import NamedTuple

from jplace._base.sizes import MIB

_GRANULE = 256


class Allocator(NamedTuple):
    most_padding: int = 0
    reserved_share: float = 0  # Of the budget, for the ends of small regions.
    is_together: bool = False

    def padded(self, nbytes: int) -> int:
        return nbytes if self.is_together else nbytes + min(nbytes, self.most_padding)

    def total(self, sizes: Sequence[int]) -> int:
        end = min(max(sizes, default=0), self.most_padding) if self.is_together else 0
        return sum(map(self.padded, sizes)) + end


EXACT = Allocator()
XLA_POOL = Allocator(most_padding=128 * MIB, reserved_share=1 / 16)


def rounded(nbytes: int) -> int:
    """XLA's GPU allocator rounds each array up to this."""
    return -(-nbytes // _GRANULE) * _GRANULE
