"""One function's programs on one device: their room there, their arrays, and what stays."""

import contextlib
import functools
from collections.abc import Container, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jplace._backend import devices
from jplace._backend.jax.arrays import raw
from jplace._base.errors import TransferError
from jplace._base.lifetime.blocks import Scope
from jplace._offload.front.immutable import is_immutable
from jplace._offload.ir.graph import Home, Value, device_bytes_of
from jplace._offload.ir.program import Program
from jplace._offload.runtime import host_results
from jplace._offload.runtime.host_arrays import Array, HostArray
from jplace._offload.runtime.interpreter import CallState, Run
from jplace._offload.runtime.mover import Mover
from jplace._place.place import Place
from jplace._weights.cache import cache_of
from jplace._weights.holdings import Holdings

_NEGLIGIBLE = 1 / 16  # Of a program's peak: other arrays than last time, such as a batch.


class NoRoomError(Exception):
    """Nothing has run. `room` counts what the function holds, and what it may evict."""

    def __init__(self, place: Place, program: Program, needed: int, room: int) -> None:
        super().__init__(needed)
        self.place, self.needed, self.room = place, needed, room
        self.workspace_bytes = program.workspace_bytes


class Runner:
    def __init__(self, place: Place, *, has_default_budget: bool) -> None:
        self.place, self._device_set = place, {place.device}
        self.holdings = Holdings(cache_of(place), yields=has_default_budget)
        self.evicts_all = not has_default_budget  # Otherwise only what default budgets keep.
        self._mover = Mover(place, self.holdings)
        self.meter = self._mover.meter
        self._last: Program | None = None
        self._weights: list[int] = []  # The ids of the last call's arrays.
        self._held_before: int | None = None  # Of a call that has had to measure the room.
        self._chosen_before = 0

    def is_here(self, array: Any) -> bool:
        sharding = None if isinstance(array, np.ndarray) else array.sharding
        # A ShapeDtypeStruct may name no device.
        if sharding is None or sharding.memory_kind == devices.PINNED_MEMORY:
            return False
        return bool(sharding.device_set == self._device_set)

    def start(
        self,
        scope: Scope,
        program: Program,
        arrays: Sequence[Any],
        foreign: Container[Value],
        donated: Mapping[Value, Any],
        call: functools.partial[CallState],
    ) -> Run:
        """Waits for room, and has it until the scope ends. Raises `NoRoomError`.

        Args:
          foreign: the inputs that belong on another device.
          donated: the donated inputs, each with its array.
          call: makes the state of the run, from its mover, its constants and its donors' buffers.
        """
        holdings, is_first = self.holdings, self._last is not program
        ticket = self._take_turn(scope, program, arrays)
        unchanged = {}
        for n, value in program.resident_inputs if ticket is None else ():
            if (copy := holdings.unchanged(value, arrays[n])) is not None:
                unchanged[value] = copy
        given: dict[Value, Array] = {}
        for value, array in zip(program.graph.inputs, arrays, strict=True):
            if value not in unchanged and value not in foreign:
                # Pin only what is sent again, unlike a batch or a training step's parameters.
                given[value] = self._given(value, array, value in donated, may_pin=is_first)
        moving = [
            (x, y) for x, y in given.items() if x.home is Home.DEVICE and type(y) is HostArray
        ]

        @functools.cache
        def constant(value: Value) -> Array:
            if isinstance(value.constant, jax.Array) and value.constant.is_deleted():
                raise TransferError(
                    f"An array that the function closes over ({value}) has been deleted or "
                    "donated. Pass it as an argument."
                )
            return self._given(value, value.constant, False, may_pin=True)

        def reclaim(value: Value) -> np.ndarray | None:
            array = donated.get(value)
            if array is None or host_results.own_data(array) is None:
                return None
            return host_results.reclaim(array)

        run = Run(program, given.items(), call(self._mover, constant, reclaim), unchanged)
        if ticket is not None:
            self._make_room(scope, ticket, program, run, sum(x.nbytes for x, _ in moving))
        self._last, self._mover.may_pin_weights = program, True
        self._chosen_before, self.meter.in_use_bytes = (
            holdings.chosen.nbytes,
            program.resident_bytes,
        )
        run.give(zip((x for x, _ in moving), self._mover.upload(moving, pins=False), strict=True))
        return run

    def _take_turn(self, scope: Scope, program: Program, arrays: Sequence[Any]) -> object | None:
        """A ticket for the cache, unless the call is like the last, and so has its room."""
        holdings, cache, ticket = self.holdings, self.holdings.cache, None
        weights, self._weights = self._weights, list(map(id, arrays))
        is_steady = self._last is program
        if is_steady and weights != self._weights:
            pairs = zip(program.graph.inputs, weights, self._weights, strict=True)
            new = (value for value, old, now in pairs if old != now and value.home is Home.STABLE)
            is_steady = device_bytes_of(new) <= _NEGLIGIBLE * program.peak_bytes
        kept = program.resident_bytes + holdings.chosen.nbytes
        use = functools.partial(holdings.use, scope, only_if_whole=True)
        if not (is_steady and cache.try_start(scope, _peak(program) - kept, use)):
            ticket = cache.wait_for_turn(scope)
            holdings.use(scope)
        holdings.look_around(scope)
        self._held_before = None
        return ticket

    def _make_room(
        self, scope: Scope, ticket: object, program: Program, run: Run, extra: int
    ) -> None:
        """It checks up front: a failure in mid-call would lose the donated arguments."""
        holdings = self.holdings
        self._held_before = holdings.nbytes()
        slots = {value: run.on_host(value).piece for value in program.residents}
        holdings.keep_only(slots, program.chosen_bytes)
        kept = device_bytes_of(filter(holdings.is_resident, slots)) + holdings.chosen.nbytes
        needed = _peak(program) + extra
        room = holdings.cache.start(
            scope, ticket, holdings, needed - kept, evicts_all=self.evicts_all
        )
        if room is not None:
            raise NoRoomError(self.place, program, needed, room + kept)

    def _given(self, value: Value, array: Any, is_donated: bool, *, may_pin: bool) -> Array:
        if not value.is_on_host and self.is_here(array):
            return raw(array)  # type: ignore[no-any-return]
        copies = None
        if value.constant is not None or home_on_host(array, is_donated=is_donated) is Home.STABLE:
            copies = self.holdings.copies_of(array, value.dtype, may_pin=may_pin)
        else:
            self.holdings.forget(array)  # It may have been read-only before.
        data = host_results.own_data(array)
        return HostArray(array if data is None else data, copies, not is_donated)

    def finish(self) -> None:
        """After a run that has succeeded."""
        holdings = self.holdings
        holdings.end_call()
        self._mover.release_views()
        if self._held_before is None:
            holdings.cache.has_grown(holdings.chosen.nbytes - self._chosen_before)
        else:
            holdings.cache.has_grown(holdings.nbytes() - self._held_before)

    def recover(self) -> None:
        """After a failure the device holds nothing of this function's."""
        self._last = None
        self.holdings.evict()
        with contextlib.suppress(Exception):
            self._mover.wait_for_kernels()

    def release(self) -> None:
        self._last = None
        self.holdings.clear()


def home_on_host(array: Any, *, is_donated: bool = False) -> Home:
    can_change = is_donated or (isinstance(array, np.ndarray) and not is_immutable(array))
    return Home.HOST if can_change else Home.STABLE


def _peak(program: Program) -> int:
    return program.peak_bytes + program.workspace_bytes
