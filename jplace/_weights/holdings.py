"""An offloaded function's part of a device's cache."""

import functools
from collections.abc import Container, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax

from jplace._base.lifetime.atomic import on_death
from jplace._base.lifetime.blocks import Scope
from jplace._transfer.leaves import is_read_only_map
from jplace._weights.cache import Cache
from jplace._weights.chosen import ChosenPieces
from jplace._weights.copies import Copies, Path, Piece, identity


class Holdings:
    """One call at a time uses it. While none does, other holders may evict its copies.

    A *slot* is a plan's name for a resident piece.
    """

    lends = False

    def __init__(self, cache: Cache, *, yields: bool) -> None:
        self.cache, self.yields = cache, yields
        self._is_whole = False  # Whether it still has all that the last call left.
        self.chosen = ChosenPieces()
        self._known: dict[Hashable, Copies] = {}  # They go when their array does.
        self._slots: dict[Hashable, Piece] = {}
        self._is_in_use = False
        self._has_borrowed = False  # From a store, whose user may still have the array.
        self._peers: list[Holdings] = []
        # Their arrays' callbacks put the copies in cycles, which would wait for a collection.
        self._death = on_death(self, self._known.clear)
        cache.add(self)

    def copies_of(self, array: Any, dtype: Any, *, may_pin: bool) -> Copies:
        """`may_pin` applies to an array that is new here. One seen again is worth pinning."""
        known, key = self._known, identity(array)
        if (copies := known.get(key)) is not None:
            if copies.dtype == dtype:
                copies.may_pin = True
                return copies
            self._forget(key)
        copies = Copies()
        copies.identity, copies.dtype, copies.may_pin = key, dtype, may_pin
        copies.is_mapped = is_read_only_map(array)
        tables = copies.resident, copies.chosen, copies.to_send
        forget = functools.partial(known.pop, key, None)
        copies.original = on_death(array, *(table.clear for table in tables), forget)
        known[key] = copies
        return copies

    def forget(self, array: Any) -> None:
        """For an array that may change from now on. No function keeps a copy of it."""
        key = identity(array)
        for each in (self, *self._peers):
            each._forget(key)

    def _forget(self, key: Hashable) -> None:
        if (copies := self._known.pop(key, None)) is not None:
            copies.original = None
            copies.clear()

    def look_around(self, scope: Scope) -> None:
        """For the length of a call, finds the other functions."""
        scope.undo(self._peers.clear)
        self._peers += (other for other in self.cache.others(self) if not other.lends)

    def use(self, scope: Scope, *, only_if_whole: bool = False) -> bool:
        """Until the scope ends, nothing is evicted from it."""
        with self.cache.lock:
            if self._has_borrowed:
                self.drop({id(copy) for copy in self.held(in_use=False) if copy.is_deleted()})
            if self._is_whole or not only_if_whole:
                scope.undo(setattr, self, "_is_in_use", False)
                self._is_in_use = True
            return self._is_in_use

    def shared(self, piece: Piece) -> jax.Array | None:
        """The copy that any function has on the device."""
        copies, path = piece
        if (copy := copies.on_device(path)) is not None:
            return copy
        for peer, theirs in self._twins(copies):
            if not peer._has_borrowed and (copy := theirs.on_device(path)) is not None:
                return copy
        return None

    def choose(self, piece: Piece, nbytes: int, later_uses: int) -> jax.Array | None:
        """Counts a use of a piece that is chosen at run time. Gives its copy, if there is one."""
        if (copy := self.chosen.use(piece, nbytes)) is not None:
            return copy
        if (copy := self.shared(piece)) is not None and piece[1] not in piece[0].resident:
            self.chosen.offer(piece, copy, nbytes, later_uses)
        return copy

    def to_send(self, piece: Piece) -> Any | None:
        """The pinned or packed copy that any function has made."""
        copies, path = piece
        if path not in copies.to_send:
            for _, theirs in self._twins(copies):
                if (copy := theirs.to_send.get(path)) is not None:
                    copies.to_send[path] = copy
        return copies.to_send.get(path)

    def _twins(self, copies: Copies) -> Iterator[tuple["Holdings", Copies]]:
        for peer in self._peers:
            theirs = peer._known.get(copies.identity)
            if theirs is not None and theirs.dtype == copies.dtype:
                yield peer, theirs

    def resident(self, slot: Hashable, piece: Piece) -> jax.Array | None:
        """Gives the slot to that piece. Returns its copy, if it is on the device already."""
        if self._slots.get(slot) != piece:
            self.release([slot])
            self._slots[slot] = piece
        if (copy := self.shared(piece)) is not None:
            piece[0].resident[piece[1]] = copy
        return copy

    def unchanged(self, slot: Hashable, array: Any) -> jax.Array | None:
        """The slot's copy, if that is of all of this very array."""
        if (piece := self._slots.get(slot)) is None:
            return None
        original = piece[0].original
        return piece[0].resident.get(()) if original is not None and original() is array else None

    def release(self, slots: Iterable[Hashable]) -> None:
        for slot in slots:
            if (piece := self._slots.get(slot)) is not None:
                piece[0].resident.pop(piece[1], None)
                del self._slots[slot]

    def keep_only(self, slots: Mapping[Any, Piece], chosen_bytes: int) -> None:
        """For a change of plan. Copies that both want stay, and other holders' are taken up."""
        with self.cache.lock:
            for copies, path in set(self._slots.values()) - set(slots.values()):
                copies.resident.pop(path, None)
            self._slots, self._is_whole = dict(slots), False
            missing = [x for x in slots.items() if self.resident(*x) is None]
            self._borrow({x.identity: x for _, (x, path) in missing if x.lasts and not path})
            self.chosen.resize(chosen_bytes)

    def _borrow(self, wanted: Mapping[Hashable, Copies]) -> None:
        for store in (x for x in self.cache.others(self) if x.lends and wanted):
            for key, copy in store.whole_copies(wanted):
                if copy.dtype == wanted[key].dtype:
                    self._has_borrowed = True
                    wanted[key].resident[()] = copy

    def end_call(self) -> None:
        self.release([slot for slot, (copies, _) in self._slots.items() if not copies.lasts])
        self.chosen.end_call()
        self._is_whole = True

    def evict(self) -> None:
        """Frees the device. What is pinned stays."""
        self.keep_only({}, 0)
        self._has_borrowed = False

    def clear(self) -> None:
        self.evict()
        for key in list(self._known):
            self._forget(key)

    def is_resident(self, slot: Hashable) -> bool:
        copies, path = self._slots[slot]
        return path in copies.resident

    def nbytes(self) -> int:
        with self.cache.lock:
            copies = {id(copy): copy for copy in self.held(in_use=self._is_in_use)}
            return sum(x.on_device_size_in_bytes() for x in copies.values() if not x.is_deleted())

    def held(self, *, in_use: bool) -> list[jax.Array]:
        """The last to be loaded come first, so that evicting them leaves one gap."""
        if in_use != self._is_in_use:
            return []
        return [copy for table, path in self._tables() if (copy := table.get(path)) is not None]

    def _tables(self) -> Iterator[tuple[dict[Path, jax.Array], Path]]:
        # Copied first: a running call changes them.
        yield from ((copies.chosen, path) for copies, path in self.chosen.kept.copy())
        yield from ((x.resident, path) for x, path in reversed(self._slots.copy().values()))

    def whole_copies(self, identities: Container[Hashable]) -> Iterator[tuple[Hashable, jax.Array]]:
        for key, copies in (
            () if self._is_in_use or self._has_borrowed else self._known.copy().items()
        ):
            if key in identities and (copy := copies.resident.get(())) is not None:
                yield key, copy

    def drop(self, ids: Container[int]) -> None:
        for table, path in self._tables():
            if id(table.get(path)) in ids:
                self._is_whole = False
                table.pop(path, None)

    def drain(self) -> None:
        """A call returns only once its work is done."""
