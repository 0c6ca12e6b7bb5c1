"""Groups a route's arrays, so that the host works on one group while the bus carries another."""

from collections.abc import Iterable
from typing import Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_T = TypeVar("_T", bound=_Sized)


def batched(items: Iterable[_T], most_bytes: int) -> list[list[_T]]:
    """The items in order, in batches of at most `most_bytes`. A larger item is a batch alone."""
    batches: list[list[_T]] = []
    total = 0
    for item in items:
        total += (nbytes := item.nbytes)
        if not batches or total > most_bytes:
            batches.append([])
            total = nbytes
        batches[-1].append(item)
    return batches
