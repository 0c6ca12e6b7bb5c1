"""Runs the passes that make a plan from a trace. docs/development/architecture.md lists them."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jplace._backend import devices
from jplace._backend.jax import jaxprs
from jplace._memory import origins
from jplace._offload.front import supported
from jplace._offload.front.trace import Trace
from jplace._offload.ir.allocator import EXACT, XLA_POOL, rounded
from jplace._offload.ir.graph import Graph, Home, Result, Runs, Value
from jplace._offload.ir.limits import Limits, TooSmallError
from jplace._offload.ir.program import Plan, Program, Step
from jplace._offload.passes import footprint, refusal, results, search
from jplace._offload.passes.compiler import Compiler
from jplace._offload.passes.devices import spread
from jplace._offload.passes.lower import HomeOf, lower
from jplace._offload.passes.placement.place import place
from jplace._offload.passes.schedule import schedule, within
from jplace._offload.passes.trim import trim
from jplace._offload.passes.tuner import Tuner
from jplace._offload.progress import Progress
from jplace._offload.rules.table import flops_of
from jplace._offload.timing.hardware import Hardware
from jplace._place.place import Place
from jplace._weights.holdings import Holdings

_MOST_SHRINKINGS = 2


class Placement(NamedTuple):
    """All that a plan depends on beside the trace, for each of the jaxpr's inputs."""

    homes: tuple[Home, ...]
    devices: tuple[int, ...]  # Its number among the function's places; 0 for one on the host.
    firsts: tuple[int, ...]  # The first input that is the same array, as a tied weight's are.
    donors: frozenset[int]  # The inputs that the call may destroy.

    def ignoring(self, inputs: Collection[int]) -> "Placement":
        """So that feeding small results back, which are on the place, needs no other plan."""
        return self.moved(dict.fromkeys(inputs, 0), Home.EITHER) if inputs else self

    def moved(self, devices: Mapping[int, int], home: Home = Home.DEVICE) -> "Placement":
        homes, numbers = list(self.homes), list(self.devices)
        for n, device in devices.items():
            homes[n], numbers[n] = home, device
        return self._replace(homes=tuple(homes), devices=tuple(numbers))

    def after(self, plan: Plan) -> "Placement":
        """Of the next call, which gets the state that the plan has left on the devices."""
        placed = (n for n, value in enumerate(plan.inputs) if value.home is Home.DEVICE)
        return self.moved({n: plan.devices.get(plan.inputs[n], 0) for n in placed})


class Target(NamedTuple):
    """One of a function's devices."""

    place: Place
    hardware: Hardware
    compiler: Compiler
    holdings: Holdings
    budget: int = 0
    spare: float = math.inf  # The room beside the budget. A larger workspace takes from the budget.


class _Setting(NamedTuple):
    """What a plan may use."""

    graph: Graph
    placement: Placement
    rooms: dict[int, int]  # By device.
    placed: dict[Value, int]  # The device of each array that is on one.


class Planner:
    """
    Args:
      device_of: the number of the target that an array is on, if any.
      home_on_host: the home of an array that is on none.
      may_evict: whether XLA's autotuner may have the room of idle weights.
    """

    def __init__(
        self,
        targets: Sequence[Target],
        device_of: Callable[[Any], int | None],
        home_on_host: HomeOf,
        progress: Progress,
        *,
        may_evict: bool,
    ) -> None:
        self._targets, self._progress = targets, progress
        self._device_of, self._home_on_host = device_of, home_on_host
        has_bus = not devices.lives_in_host_memory(device := targets[0].place.device)
        self._allocator = XLA_POOL if has_bus else EXACT
        self._platform = jaxprs.platform_of(device)
        self._tuners = {
            n: Tuner(x.place, x.holdings, may_evict=may_evict)
            for n, x in enumerate(targets)
            if has_bus
        }
        self._graphs: dict[Placement, Graph] = {}
        self._compiled: set[object] = set()  # Kept for the next attempt.

    def plan(self, trace: Trace, placement: Placement, name: str) -> Plan:
        """Raises `OutOfMemoryError`, with a budget for which a plan has been made."""
        supported.check(trace.jaxpr, name, self._platform)
        if self._tuners:
            with contextlib.suppress(TooSmallError):
                return self._with_workspace(trace, placement)
            # Untuned kernels may need less. They are also all that a search for a budget needs.
            self._stop_tuning()
        try:
            return self._with_workspace(trace, placement)
        except TooSmallError as error:
            failure = TooSmallError(error.node, error.needed)  # With no frames, and so no programs.
        least = min(target.budget for target in self._targets)
        raise refusal.explained(failure, name, least, lambda x: self._within(trace, placement, x))

    def in_tiles(self, trace: Trace, placement: Placement) -> Plan | None:
        """A plan that does not count on XLA's fusing a large value away, if there is one."""
        self._stop_tuning()  # It is for running one operation at a time.
        with contextlib.suppress(TooSmallError):
            return self._within(trace, placement, may_be_whole=False)
        return None

    def _stop_tuning(self) -> None:
        for tuner in self._tuners.values():
            tuner.is_on = False

    def _with_workspace(self, trace: Trace, placement: Placement) -> Plan:
        def lack(plan: Plan) -> float:
            pairs = ((self._targets[n], program) for n, program in plan.programs.items())
            lacks = ((y.workspace_bytes - x.spare, x.budget - y.peak_bytes) for x, y in pairs)
            return max((nbytes for nbytes, unused in lacks if nbytes > unused), default=0)

        plan, ceded = self._within(trace, placement), 0
        while (nbytes := lack(plan)) > ceded:
            try:
                plan = self._within(trace, placement, ceded=(ceded := int(nbytes)))
            except TooSmallError:
                break  # The budget is not at fault. A call says that the device lacks the room.
        return plan

    def _within(
        self,
        trace: Trace,
        placement: Placement,
        least_budget: int = 0,
        *,
        ceded: int = 0,
        may_be_whole: bool = True,
    ) -> Plan:
        budgets = [max(target.budget, least_budget) for target in self._targets]
        rooms = [int((each - ceded) * (1 - self._allocator.reserved_share)) for each in budgets]
        # The caller most often still holds the last call's small results, such as a step's biases.
        rooms[0] -= results.small_bytes(trace.outputs, budgets[0])
        small = results.small_outputs(trace.outputs, budgets[0])
        placement = placement.ignoring(results.replaced_by_small(trace.outputs, budgets[0]))
        setting = self._setting(trace, placement, {n: max(1, x) for n, x in enumerate(rooms)})
        failures: list[TooSmallError] = []
        for each, attempt in self._attempts(trace, setting, small, failures, may_be_whole):
            try:
                programs, owners = self._compiled_programs(each, attempt)
            except TooSmallError as error:
                if each is setting:
                    failures.append(TooSmallError(error.node, error.needed))
            else:
                for n, program in programs.items():
                    place(program, each.rooms[n], self._targets[n].hardware)
                elsewhere = {value: n for value, n in each.placed.items() if n}
                return Plan(programs, owners, elsewhere, sum(map(flops_of, each.graph.nodes)))
        # Only where the host launches each trip is the blame on one operation, and not on a loop.
        culprit = min(failures, key=lambda x: (bool(x.node and x.node.op.loop), x.needed))
        outside = min(budgets) - ceded - min(setting.rooms.values())
        raise TooSmallError(culprit.node, culprit.needed + max(0, outside))

    def _attempts(
        self,
        trace: Trace,
        setting: _Setting,
        small: set[int],
        failures: list[TooSmallError],
        may_be_whole: bool,
    ) -> Iterator[tuple[_Setting, search.Attempt]]:
        """One program on the first device; the state kept on several; and all else."""
        room = setting.rooms[0]
        may_be_whole &= not any(setting.placed.values())
        if may_be_whole and footprint.may_fit_whole(setting.graph, room):
            alone = setting._replace(rooms={0: room})
            whole = self._limits(alone).for_one_program()
            yield alone, search.Attempt(_with_results(alone, trace, small, whole), whole)
        if (placed := self._with_state_placed(trace, setting)) is not None:
            own = {n for n in small if trace.outputs[n].replaces not in placed.placement.donors}
            graph = _with_results(placed, trace, own, limits := self._limits(placed))
            # The state takes the activations' room, which must cost less than streaming it would.
            spared = 2 * (sum(setting.rooms.values()) - sum(placed.rooms.values()))
            yield from ((placed, attempt) for attempt in search.first_only(graph, limits, spared))
        graph = _with_results(setting, trace, small, limits := self._limits(setting))
        yield from ((setting, attempt) for attempt in search.best_first(graph, limits, failures))

    def _limits(self, setting: _Setting) -> Limits:
        rooms, hardware = spread.working(setting.rooms, setting.placed), self._targets[0].hardware
        limits = search.first_limits(min(rooms.values()), hardware, self._allocator, self._platform)
        return limits._replace(spreads=len(rooms) > 1)

    def _setting(self, trace: Trace, placement: Placement, rooms: dict[int, int]) -> _Setting:
        graph = self._lowered(trace, placement)
        if len(rooms) == 1:
            return _Setting(graph, placement, rooms, {})
        given = zip(graph.inputs, placement.devices, strict=True)
        placed = {value: n for value, n in given if value.home is Home.DEVICE}
        for value in spread.sources(graph):
            if value.home is Home.DEVICE and value.constant is not None:
                placed[value] = self._device_of(value.constant) or 0
        state = _state(trace, placement, graph)
        return _Setting(graph, placement, spread.rooms_to_use(graph, placed, rooms, state), placed)

    def _with_state_placed(self, trace: Trace, setting: _Setting) -> _Setting | None:
        graph, placement, rooms, placed = setting
        found = spread.state_devices(graph, placed, rooms, _state(trace, placement, graph))
        if found is None:
            return None
        moved = placement.moved({n: found[x] for n, x in enumerate(graph.inputs) if x in found})
        left = dict(rooms)
        for value, device in found.items():
            left[device] -= rounded(value.nbytes)
        return self._setting(trace, moved, rooms)._replace(rooms=left)

    def _lowered(self, trace: Trace, placement: Placement) -> Graph:
        def home_of(array: Any) -> Home:
            return self._home_on_host(array) if self._device_of(array) is None else Home.DEVICE

        if placement not in self._graphs:
            inputs: list[Value] = []
            given = zip(trace.jaxpr.in_avals, placement.homes, placement.firsts, strict=True)
            for aval, home, first in given:
                is_tied = first < len(inputs)
                inputs.append(inputs[first] if is_tied else Value(aval.shape, aval.dtype, home))
            graph = lower(trace.jaxpr, inputs, self._platform, home_of)
            outputs = [graph.results[output.variable] for output in trace.outputs]
            self._graphs[placement] = trim(dataclasses.replace(graph, results=outputs))
        return self._graphs[placement]

    def _compiled_programs(
        self, setting: _Setting, attempt: search.Attempt
    ) -> tuple[dict[int, Program], list[tuple[int, int]]]:
        """A loop whose temporaries XLA finds too large gets a smaller block, as do its like."""
        graph, limits, bounded = attempt
        tries: collections.Counter[str | None] = collections.Counter()
        while True:
            try:
                graphs, owners = spread.over(bounded or within(graph, limits), *setting[2:])
                return {
                    n: self._scheduled(n, x, limits, setting) for n, x in graphs.items()
                }, owners
            except TooSmallError as error:
                node = error.node
                if limits.is_whole or not (
                    node and node.op.loop and node.op.runs is Runs.ON_DEVICE
                ):
                    raise
                tries[line := origins.label(*node.stack)] += 1
                if tries[line] > _MOST_SHRINKINGS:
                    raise
                share = limits.share_of(node) * limits.room / error.needed / 2
                limits = limits._replace(shares={**limits.shares, line: share})
                bounded = None

    def _scheduled(self, device: int, graph: Graph, limits: Limits, setting: _Setting) -> Program:
        target = self._targets[device]

        def compile_all(segments: list[Step], room: int) -> None:
            target.compiler.compile(segments, self._progress, room, self._tuners.get(device))
            self._compiled.update(step.executable for step in segments)

        own = limits._replace(room=setting.rooms[device], hardware=target.hardware)
        return schedule(graph, own, compile_all)


def _state(trace: Trace, placement: Placement, graph: Graph) -> set[Value]:
    """The donated inputs that results replace."""
    return {graph.inputs[x.replaces] for x in trace.outputs if x.replaces in placement.donors}


def _with_results(setting: _Setting, trace: Trace, small: set[int], limits: Limits) -> Graph:
    graph, found = setting.graph, []
    for n, (result, output) in enumerate(zip(graph.results, trace.outputs, strict=True)):
        old = None if output.replaces is None else graph.inputs[output.replaces]
        donor = old if output.replaces in setting.placement.donors else None
        is_here = old is not None and old.home is Home.DEVICE
        is_here &= donor is not None or not (old and setting.placed.get(old))
        prefers_device = is_here or (old is not None and limits.is_whole)
        found.append(Result(result.value, n in small, donor, prefers_device))
    return dataclasses.replace(graph, results=found)
