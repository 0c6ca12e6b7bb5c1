"""Which cards the jobs on this machine have chosen, before any of them holds memory there.

A claim is a name in Linux's abstract socket namespace. Binding one is atomic, any user may do it,
no file is left behind, and the kernel frees it when its process ends. Nothing is ever sent or read.
"""

import atexit
import contextlib
import errno
import os
import socket
from collections.abc import Sequence

from jplace._backend.cuda.nvml import Card

_MOST_CLAIMS = 64  # Per card. Further jobs use the card without a claim.
_LEAST_SHARE = 10  # A card with under a tenth of the freest one's memory is full, claimed or not.

_held: list[socket.socket] = []


def claim(cards: Sequence[Card]) -> Card:
    """The card with the fewest claims, then the most memory. Unclaimed if no claim can be made."""
    release()
    most = max(card.free_bytes or 0 for card in cards)
    usable = [card for card in cards if _LEAST_SHARE * (card.free_bytes or 0) >= most]
    usable.sort(key=lambda card: -(card.free_bytes or 0))
    with contextlib.suppress(OSError, AttributeError):  # No such sockets here, or none allowed.
        for _ in range(_MOST_CLAIMS * len(usable)):
            card, slots = max(((c, _free_slots(c)) for c in usable), key=lambda pair: len(pair[1]))
            if not slots or _bind(_name(card, slots[0])):
                return card
    return usable[0]


def release() -> None:
    while _held:
        _held.pop().close()


def _name(card: Card, slot: int) -> str:
    return f"\0jplace-{card.uuid}-{slot}"


def _free_slots(card: Card) -> list[int]:
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe:
        return [n for n in range(_MOST_CLAIMS) if probe.connect_ex(_name(card, n))]


def _bind(name: str) -> bool:
    """False if another job has just taken the name."""
    holder = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    try:
        holder.bind(name)
    except OSError as error:
        holder.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    _held.append(holder)
    return True


atexit.register(release)
if hasattr(os, "register_at_fork"):  # A data loader's workers can outlive the job.
    os.register_at_fork(after_in_child=release)
