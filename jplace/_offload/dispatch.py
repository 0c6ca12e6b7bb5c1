"""One function on its devices: its budgets there, its plans, and their runs."""

import dataclasses
import functools
import threading
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from jplace._backend.jax import thread_state
from jplace._base.errors import OutOfMemoryError, SettingsError
from jplace._base.lifetime.blocks import Block
from jplace._base.sizes import format_bytes
from jplace._diagnose.oom import note
from jplace._memory import ledger
from jplace._offload.cache import Traced
from jplace._offload.front.trace import Trace
from jplace._offload.ir.graph import Home
from jplace._offload.ir.program import Plan
from jplace._offload.passes.compiler import Compiler
from jplace._offload.passes.planner import Placement, Planner, Target
from jplace._offload.progress import Progress
from jplace._offload.runtime import calls, nans
from jplace._offload.runtime.host_room import require_host_room
from jplace._offload.runtime.runner import NoRoomError, Runner, home_on_host
from jplace._offload.timing.hardware import Hardware
from jplace._place.place import Place

_DEFAULT_SHARE = 0.9
_NOTABLE = 1.25  # A default budget grows only by this factor or more: that takes new plans.


@dataclasses.dataclass(frozen=True)
class FunctionStats:
    """What an offloaded function has done so far, on all its places together.

    Attributes:
      calls: those that have returned. A call inside another program is not counted.
      to_device_bytes, to_host_bytes: all that it has copied each way.
      resident_bytes: the weights that it has on the device now. Another function may share some.
      peak_bytes: the most that its arrays and XLA's temporaries have taken of one device's budget.
    """

    calls: int = 0
    to_device_bytes: int = 0
    to_host_bytes: int = 0
    resident_bytes: int = 0
    peak_bytes: int = 0


class Dispatcher:
    """The caller runs one call at a time. `plan` is safe beside that, from any thread."""

    def __init__(
        self, name: str, places: Sequence[Place], budget: int | None, hardware: Hardware | None
    ) -> None:
        self._name, self._is_default = name, budget is None
        self._runners = [Runner(place, has_default_budget=budget is None) for place in places]
        self._planning, self._calls = threading.RLock(), 0
        self.targets = [
            Target(
                x.place, hardware or Hardware.of(x.place), Compiler(x.place.sharding), x.holdings
            )
            for x in self._runners
        ]
        if budget is None:
            self.targets = self._with_default_budgets()
        else:
            self.targets = [x._replace(budget=budget) for x in self.targets]
        self._first_budgets = self._budgets

    @property
    def _budgets(self) -> tuple[int, ...]:
        return tuple(target.budget for target in self.targets)

    def _with_default_budgets(self, *, evicts_all: bool = False) -> list[Target]:
        found = []
        for target, runner in zip(self.targets, self._runners, strict=True):
            ask = functools.partial(runner.holdings.cache.capacity, evicts_all=evicts_all)
            with Block(ask, runner.holdings) as room:
                if room is None:
                    raise SettingsError(
                        f"The room on {target.place} is unknown, so offload has no default budget. "
                        "Give one, such as budget='4GiB'."
                    )
            budget = max(1, int(_DEFAULT_SHARE * room))
            found.append(target._replace(budget=budget, spare=max(0, room - budget)))
        return found

    def _try_larger_budgets(self, *, evicts_all: bool) -> bool:
        targets = self._with_default_budgets(evicts_all=evicts_all)
        if not any(x.budget >= _NOTABLE * y for x, y in zip(targets, self._budgets, strict=True)):
            return False
        self.targets = targets
        for runner in self._runners:
            runner.evicts_all = evicts_all
        return True

    def regain(self) -> None:
        """Lets a default budget that has had to shrink grow again."""
        if any(_NOTABLE * x <= y for x, y in zip(self._budgets, self._first_budgets, strict=True)):
            self._try_larger_budgets(evicts_all=False)

    def shrink(self, error: NoRoomError, *, may_retry: bool) -> None:
        """Fits a default budget to the room that is left. Otherwise raises `OutOfMemoryError`."""
        if self._is_default and may_retry:
            self.targets = self._with_default_budgets()
            return
        budget = next(x.budget for x in self.targets if x.place == error.place)
        room, workspace = error.room, error.workspace_bytes
        beside = f", and {format_bytes(workspace)} of workspace for CUDA's libraries"
        refusal = OutOfMemoryError(
            f"{self._name} is planned to take {format_bytes(error.needed - workspace)} of its "
            f"{format_bytes(budget)} budget{beside if workspace else ''}, but "
            f"{ledger.describe(error.place)} has room for {format_bytes(room)}. Give a budget "
            f"below {format_bytes(room - workspace) if 0 < workspace < room else 'that'}, or "
            "free some arrays."
        )
        note.explain_offloaded(refusal, error.place, error.needed)
        raise refusal

    def _device_of(self, array: Any) -> int | None:
        for number, runner in enumerate(self._runners):
            if runner.is_here(array):
                return number
        return None

    def placement(self, trace: Trace, arrays: Sequence[Any], *, donates: bool = True) -> Placement:
        firsts: dict[int, int] = {}
        # One ShapeDtypeStruct may well stand for many arrays.
        ties = [
            n if type(x) is jax.ShapeDtypeStruct else firsts.setdefault(id(x), n)
            for n, x in enumerate(arrays)
        ]
        donors = _donors(trace, arrays, ties) if donates and any(trace.donated) else frozenset()
        devices = list(map(self._device_of, arrays))
        homes = (
            home_on_host(array, is_donated=n in donors) if device is None else Home.DEVICE
            for n, (array, device) in enumerate(zip(arrays, devices, strict=True))
        )
        return Placement(tuple(homes), tuple(x or 0 for x in devices), tuple(ties), donors)

    def find(self, traced: Traced, placement: Placement) -> Plan | None:
        found: Plan | None = traced.plans.get(_key(traced, placement, self.targets))
        return found

    def plan(self, traced: Traced, placement: Placement, *, is_call: bool) -> Plan:
        """Raises `OutOfMemoryError`, with a budget that would do."""
        with self._planning, Progress(self._name) as progress:
            while (plan := self.find(traced, placement)) is None:
                planner = self._planner(targets := self.targets, progress, may_evict=is_call)
                try:
                    plan = planner.plan(traced.trace, placement, self._name)
                except OutOfMemoryError:
                    # What functions with budgets of their own keep is the last room to be taken.
                    if self._is_default and self._try_larger_budgets(evicts_all=True):
                        continue
                    raise
                traced.plans.add(_key(traced, placement.after(plan), targets), plan)
                return traced.plans.add(_key(traced, placement, targets), plan)  # type: ignore[no-any-return]
            return plan

    def _planner(self, targets: list[Target], progress: Progress, *, may_evict: bool) -> Planner:
        return Planner(targets, self._device_of, home_on_host, progress, may_evict=may_evict)

    def run(self, call: calls.Call, placement: Placement) -> list[Any]:
        """Raises `NoRoomError` before anything runs."""
        require_host_room(call.plan, call.arrays, self._name)
        if kinds := nans.debugged():
            with thread_state.options(debug_nans=False, debug_infs=False):
                outputs = self._run(call)
                if found := [kind for kind in kinds if nans.is_among(kind, outputs)]:
                    del outputs
                    self._search(nans.Search(found[0], self._name), call, placement)
        else:
            outputs = self._run(call)
        self._calls += 1
        return outputs

    def _run(self, call: calls.Call) -> list[Any]:
        with Progress(self._name, is_wanted=not call.plan.has_run) as progress:
            outputs = calls.run(call, self._runners, progress)
        call.plan.has_run = True
        return outputs

    def _search(self, search: nans.Search, call: calls.Call, placement: Placement) -> None:
        """Runs the call again, and raises for the line that has made the invalid value."""
        quiet, targets = Progress(self._name, is_wanted=False), self.targets
        if not all(nans.fits_unfused(x, targets[n].budget) for n, x in call.plan.programs.items()):
            with self._planning:
                tiled = self._planner(targets, quiet, may_evict=False).in_tiles(
                    call.trace, placement
                )
            call = call._replace(plan=tiled or call.plan)
        calls.run(call, self._runners, quiet, search.launch)
        raise search.not_found()

    def stats(self) -> FunctionStats:
        meters = [runner.meter for runner in self._runners]
        return FunctionStats(
            self._calls,
            sum(meter.to_device_bytes for meter in meters),
            sum(meter.to_host_bytes for meter in meters),
            sum(runner.holdings.nbytes() for runner in self._runners),
            max(meter.peak_bytes for meter in meters),
        )

    def release(self) -> None:
        for runner in self._runners:
            runner.release()


def _key(traced: Traced, placement: Placement, targets: Sequence[Target]) -> Hashable:
    budgets = tuple(target.budget for target in targets)
    return placement.ignoring(traced.fed_back(budgets[0])), budgets


def _donors(trace: Trace, arrays: Sequence[Any], firsts: Sequence[int]) -> frozenset[int]:
    """The donated inputs, less those that are also passed undonated or are closed over."""
    closed_over = set(map(id, trace.constants))
    spared = {
        first
        for first, is_donated in zip(firsts, trace.donated, strict=True)
        if not is_donated or id(arrays[first]) in closed_over
    }
    return frozenset(firsts) - spared
