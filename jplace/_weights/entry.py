"""An entry's host copy: pinned, pageable, or a file that stays mapped."""

import contextlib
from collections.abc import Hashable
from typing import Any

from jplace._backend.jax import frames
from jplace._base.errors import OutOfMemoryError, PlaceError, TransferError
from jplace._memory import origins
from jplace._memory.pinned import MOST_SENDS
from jplace._place.place import CPUPlace, GPUPinnedPlace, Place
from jplace._transfer.destination import place_destination
from jplace._transfer.leaves import is_read_only_map
from jplace._transfer.plan import execute, plan_transfer
from jplace._transfer.sources import Owner, check_tree, of_array
from jplace._weights.order import History


class Entry:
    """One value of the store, which never changes: an assignment makes a new entry."""

    def __init__(self, name: Hashable, value: Any) -> None:
        self.name = name
        self.history = History()
        self.pinned = False
        self.forgotten = False  # Replaced or removed, though a lease may still use it.
        self._sends = 0  # From the pinned copy.
        self._request = frames.current_stack()
        tree = check_tree(value)
        mapped = [source for source in tree.owned_by(Owner.CALLER) if is_read_only_map(source.data)]
        held = {source.position: source._replace(owner=Owner.STORE) for source in mapped}
        self._tree = tree._replace(sources=[held.get(s.position, s) for s in tree.sources])
        self.nbytes = sum(source.nbytes for source in tree.sources)
        self.host_bytes = self.nbytes - sum(source.nbytes for source in mapped)

    def keep(self, pinned: Place | None) -> None:
        """Takes a copy that the caller cannot change: in `pinned` if that has room."""
        if pinned is not None:
            with contextlib.suppress(OutOfMemoryError):
                self._copy_to(pinned, (Owner.CALLER, Owner.JAX), has_fallback=True)
                self.pinned = True
                return
        if self._tree.owned_by(Owner.JAX):
            self._copy_to(CPUPlace(), (Owner.JAX,), has_fallback=False)
        self._tree = self._tree.snapshot(Owner.STORE)
        for source in self._tree.owned_by(Owner.STORE):
            source.data.flags.writeable = False

    def _copy_to(self, place: Place, owners: tuple[Owner, ...], *, has_fallback: bool) -> None:
        to, tree = place_destination(place), self._tree
        destinations = [to if source.owner in owners else None for source in tree.sources]
        plan = plan_transfer(tree, destinations, force_copy=True)
        leaves = execute(plan, wait=True, has_fallback=has_fallback)
        positions = [row.source.position for row in plan.rows()]
        self._tree = tree.replacing(of_array(position, leaves[position]) for position in positions)
        origins.credit(leaves, self._request)

    def _renew(self, pinned: Place) -> None:
        """Moves to new pinned arrays; through pageable memory, if there is no room for both."""
        with contextlib.suppress(OutOfMemoryError):
            self._copy_to(pinned, (Owner.JAX,), has_fallback=True)
            return
        # The entry works from either place.
        with contextlib.suppress(OutOfMemoryError, PlaceError):
            self._copy_to(CPUPlace(), (Owner.JAX,), has_fallback=True)
            self._copy_to(pinned, (Owner.JAX,), has_fallback=True)

    def host_tree(self) -> Any:
        return self._tree.unflatten()

    def load(self, place: Place, *, wait: bool, has_fallback: bool) -> list[Any]:
        """The leaves in new buffers on the device."""
        if any(source.data.is_deleted() for source in self._tree.owned_by(Owner.JAX)):
            raise TransferError(
                f"The host copy of {self.name!r} has been deleted or donated: store[name] is the "
                "store's own copy. Assign the entry again, and donate only what resident() gives."
            )
        to = place_destination(place)
        if self.pinned and to.is_cuda:
            if self._sends >= MOST_SENDS:
                self._renew(GPUPinnedPlace(place.device_id))
                self._sends = 0
            self._sends += 1
        plan = plan_transfer(self._tree, to, force_copy=True)
        leaves = execute(plan, wait=wait, has_fallback=has_fallback)
        origins.credit(leaves, self._request)
        return leaves

    def tree(self, leaves: list[Any]) -> Any:
        return self._tree.structure.unflatten(leaves)

    def arrays(self, leaves: list[Any]) -> list[Any]:
        """Those of the loaded leaves that are on the device."""
        return [leaves[source.position] for source in self._tree.sources]
