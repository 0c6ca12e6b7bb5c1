"""An entry's copy on the device, and a claim on some copies."""

import threading
from typing import Any

from jplace._backend.fence import Fence
from jplace._weights.entry import Entry


class Copy:
    """One entry's bytes on the device, from their reservation until they are free again."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.leaves: list[Any] | None = None  # From when its transfer has been queued.
        self.arrival = Fence(())
        self.failed = False
        self.claimed = False  # Whether a lease has counted its load as a miss.
        self.is_shared = False  # Whether an offloaded function may hold some of its arrays.
        self.leases = 0
        self.fences: dict[threading.Thread | None, Fence] = {}

    def arrays(self) -> list[Any]:
        return [] if self.leaves is None else self.entry.arrays(self.leaves)

    def unpassed_fences(self) -> list[Fence]:
        self.fences = {key: fence for key, fence in list(self.fences.items()) if not fence.passed()}
        return [*self.fences.values(), *([] if self.arrival.passed() else [self.arrival])]

    def is_lost(self) -> bool:
        """Whether an array has been donated or deleted, or its transfer failed after all."""
        if self.leaves is None:
            return False
        was_donated = any(array.is_deleted() for array in self.arrays())
        return was_donated or (self.arrival.passed() and self.arrival.failed)


class Lease:
    """A hold on some copies. Created empty before any is taken, so its holder can always end it."""

    def __init__(self, *, is_ahead: bool = False) -> None:
        self.is_ahead = is_ahead  # A load ahead: it gives out no arrays, and ends by itself.
        self.thread = threading.current_thread()
        self.copies: dict[Entry, Copy] = {}
        self.to_load: list[Copy] = []  # The copies that it must load. They fail if it ends first.
        self.is_used = False  # Whether the caller has been given arrays.
        self.fence: Fence | None = None  # Passes once the caller's work on the arrays is done.

    def is_queued(self) -> bool:
        return all(copy.leaves is not None or copy.failed for copy in self.copies.values())

    def tree(self, entry: Entry) -> Any:
        """The entry's tree, in new containers, so that changing them affects no other lease."""
        self.is_used = True
        return entry.tree(self.copies[entry].leaves or [])
