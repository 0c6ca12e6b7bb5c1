"""An entry's host copy: pinned, pageable, or a file that stays mapped."""

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import jax

from jplace._backend.jax import frames
from jplace._backend.jax.arrays import is_key
from jplace._base.errors import OutOfMemoryError, PlaceError, TransferError
from jplace._executors.nnx_changes import modules_in
from jplace._memory import origins
from jplace._place.place import CPUPlace, GPUPinnedPlace, Place
from jplace._transfer.destination import place_destination
from jplace._transfer.leaves import is_read_only_map
from jplace._transfer.plan import execute, plan_transfer
from jplace._transfer.routes import resending
from jplace._transfer.sources import Owner, SourceTree, check_tree, of_array
from jplace._weights.copies import identity
from jplace._weights.order import History


class Entry:
    """One value of the store, which never changes: an assignment makes a new entry."""

    def __init__(self, name: Hashable, value: Any, previous: "Entry | None" = None) -> None:
        """The host arrays of `previous` that are in `value` are shared, and not copied."""
        self.name = name
        self.history = History()
        self.pinned = False
        self.forgotten = False  # Replaced or removed, though a lease may still use it.
        self.author: object = None  # Stands for the lease that wrote it back, if one did.
        self._packed: list[int] = []  # The positions of pinned arrays that have no view.
        self._sends = 0  # From those.
        self._request = frames.current_stack()
        tree = check_tree(value)
        mapped = [source for source in tree.owned_by(Owner.CALLER) if is_read_only_map(source.data)]
        held = {source.position: source._replace(owner=Owner.STORE) for source in mapped}
        own = {id(source.data): source for source in previous._tree.sources} if previous else {}
        for source in tree.sources if own else ():
            if (shared := own.get(id(source.data))) is not None:
                held[source.position] = shared._replace(position=source.position)
        self._held = set(held)  # The positions that need no copy.
        self._tree: SourceTree = tree._replace(
            sources=[held.get(s.position, s) for s in tree.sources]
        )
        self.has_modules = bool(modules_in(value, opens_unknown=True))
        self.nbytes = sum(source.nbytes for source in tree.sources)
        self.host_bytes = self.nbytes - sum(source.nbytes for source in mapped)

    def keep(self, pinned: Place | None) -> None:
        """Takes a copy that the caller cannot change: in `pinned` if that has room."""
        new = [s for s in self._tree.sources if s.position not in self._held]
        if pinned is not None:
            with contextlib.suppress(OutOfMemoryError):
                self._copy_to(pinned, [s.position for s in new], has_fallback=True)
                self.pinned = True
                if place_destination(pinned).is_cuda:
                    held = self._tree.owned_by(Owner.JAX)
                    self._packed = [s.position for s in held if not resending.has_view(s.data)]
                return
        if on_devices := [s.position for s in new if s.owner is Owner.JAX]:
            self._copy_to(CPUPlace(), on_devices, has_fallback=False)
        self._tree = self._tree.snapshot(Owner.STORE)
        for source in self._tree.owned_by(Owner.STORE):
            source.data.flags.writeable = False

    def _copy_to(self, place: Place, positions: list[int], *, has_fallback: bool) -> None:
        to, tree, chosen = place_destination(place), self._tree, set(positions)
        destinations = [to if source.position in chosen else None for source in tree.sources]
        plan = plan_transfer(tree, destinations, force_copy=True)
        leaves = execute(plan, wait=True, has_fallback=has_fallback)
        self._tree = tree.replacing(of_array(position, leaves[position]) for position in positions)
        origins.credit([leaves[position] for position in positions], self._request)

    def _renew(self, pinned: Place) -> None:
        """Replaces the packed arrays; through pageable memory, if there is no room for both."""
        with contextlib.suppress(OutOfMemoryError):
            self._copy_to(pinned, self._packed, has_fallback=True)
            return
        # The entry works from either place.
        with contextlib.suppress(OutOfMemoryError, PlaceError):
            self._copy_to(CPUPlace(), self._packed, has_fallback=True)
            self._copy_to(pinned, self._packed, has_fallback=True)

    def host_tree(self) -> Any:
        return self._tree.unflatten()

    def host_leaves(self) -> Sequence[Any]:
        return self._tree.leaves

    def identities(self) -> dict[Hashable, int]:
        """The position of each array whose copy on the device a function could use too."""
        plain = (x for x in self._tree.sources if not (x.weak or is_key(x.dtype)))
        return {identity(source.data): source.position for source in plain}

    def load(
        self, place: Place, found: Mapping[int, jax.Array], *, wait: bool, has_fallback: bool
    ) -> tuple[list[Any], int]:
        """The leaves on the device, and the bytes sent. It uses the copies `found`, by position."""
        if any(source.data.is_deleted() for source in self._tree.owned_by(Owner.JAX)):
            raise TransferError(
                f"The host copy of {self.name!r} has been deleted or donated: store[name] is the "
                "store's own copy. Assign the entry again, and donate only what resident() gives."
            )
        to = place_destination(place)
        if self._packed:
            if self._sends >= resending.MOST_SENDS:
                self._renew(GPUPinnedPlace(place.device_id))
                self._sends = 0
            self._sends += 1
        tree = resending.through_views(self._tree, to)
        kept = [
            x for x in tree.sources if x.position in found and found[x.position].dtype == x.dtype
        ]
        there = {source.position for source in kept}
        each = [None if source.position in there else to for source in tree.sources]
        plan = plan_transfer(tree, each if kept else to, force_copy=True)
        leaves = execute(plan, wait=wait, has_fallback=has_fallback)
        for position in there:
            leaves[position] = found[position]
        for position, _, dtype, _, _ in self._tree.sources:
            if is_key(dtype) and not is_key(leaves[position].dtype):
                leaves[position] = jax.random.wrap_key_data(leaves[position], dtype=dtype)
        origins.credit(leaves, self._request)
        return leaves, self.nbytes - sum(source.nbytes for source in kept)

    def tree(self, leaves: list[Any]) -> Any:
        return self._tree.structure.unflatten(leaves)

    def arrays(self, leaves: list[Any]) -> list[Any]:
        """Those of the loaded leaves that are on the device."""
        return [leaves[source.position] for source in self._tree.sources]
