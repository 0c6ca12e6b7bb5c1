"""Decides when each value is on the device, and so which copies surround each step.

A step's own values are there while it runs. The rest of the room is handed out in order of what
it saves: values that are needed again at once, copies queued ahead, steps queued before the last
has ended, a loop's weights, longer waits between uses, and weights that stay between runs.
"""

import collections
import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from jplace._base.sizes import KIB
from jplace._offload.ir import boxes
from jplace._offload.ir.boxes import Box
from jplace._offload.ir.graph import Home, Runs, Value, device_bytes_of
from jplace._offload.ir.program import Program, Step, Write

_SHORT_GAP = 2  # Steps.
_SMALL = 64 * KIB  # Below this, a copy costs its latency and not its bytes.
_GOLDEN_RATIO = 0.618  # Its multiples, modulo 1, are evenly spread however many are taken.


@dataclasses.dataclass(eq=False)
class _Stay:
    """A run of steps during which a value is on the device."""

    first: int
    last: int
    first_use: int
    last_use: int


class _Timeline:
    def __init__(self, steps: list[Step], room: int, has_bus: bool) -> None:
        self.room, self.has_bus, self._allocator = room, has_bus, steps[0].allocator
        self.used = np.array([step.nbytes for step in steps], np.int64)
        self.stays: dict[Value, list[_Stay]] = collections.defaultdict(list)
        self.made_at = {value: n for n, step in enumerate(steps) for value in step.outputs}
        for n, step in enumerate(steps):
            for value in (*step.inputs, *step.device_outputs):
                if value.home is not Home.DEVICE:
                    self.stays[value].append(_Stay(n, n, n, n))

    def padded(self, value: Value) -> int:
        return self._allocator.padded(value.device_bytes)

    def claim(self, nbytes: int, *spans: tuple[int, int]) -> bool:
        """Takes the bytes for all of these ranges of steps, or for none."""
        ranges = [self.used[start:stop] for start, stop in spans if start < stop]
        if any(each.max() + nbytes > self.room for each in ranges):
            return False
        for each in ranges:
            each += nbytes
        return True

    def bridge(self, longest: float) -> None:
        """Keeps values on the device between uses, the shortest gaps first."""
        gaps = [
            (value, early, late)
            for value, stays in self.stays.items()
            for early, late in itertools.pairwise(stays)
            if late.first - early.last - 1 <= longest
        ]
        # A computed value would have to travel both ways.
        gaps.sort(key=lambda gap: (gap[2].first - gap[1].last) / (1 if gap[0].is_on_host else 2))
        bridged = {
            late
            for value, early, late in gaps
            if self.claim(self.padded(value), (early.last + 1, late.first))
        }
        for stays in self.stays.values():
            merged = stays[:1]
            for stay in stays[1:]:
                if stay in bridged:
                    merged[-1].last, merged[-1].last_use = stay.last, stay.last_use
                else:
                    merged.append(stay)
            stays[:] = merged

    def loaded(self) -> Iterator[tuple[Value, _Stay]]:
        """The stays that begin with a copy from the host."""
        for value, stays in self.stays.items():
            for stay in stays[value.home is Home.TEMPORARY :]:
                yield value, stay


def place(program: Program, room: int, resident_room: int, *, has_bus: bool) -> None:
    """Fills in the program's copies. At most `resident_room` bytes stay between its runs."""
    steps = program.steps
    timeline = _Timeline(steps, room, has_bus)
    timeline.bridge(_SHORT_GAP)
    _load_ahead(timeline, steps)
    _overlap_steps(timeline, steps)
    branches = _make_room_for_bodies(timeline, steps)
    timeline.bridge(len(steps))
    program.residents = _choose_residents(timeline, resident_room)
    _place_branches(timeline, branches, resident_room - device_bytes_of(program.residents))
    _load_ahead(timeline, steps)
    timeline.bridge(0)
    _assign_copies(timeline, program)
    _assign_writes(timeline, program)
    _assign_forgets(program)
    for step, used in zip(steps, timeline.used, strict=True):
        step.used_bytes = int(used)


def _load_ahead(timeline: _Timeline, steps: list[Step]) -> None:
    """Starts each copy a step earlier, since a bus makes a copy wait for the kernels before it.

    A device in host memory overlaps them anyway, and finds a late copy in the CPU's cache.
    """
    if not timeline.has_bus:
        return
    for value, stay in sorted(timeline.loaded(), key=lambda pair: pair[1].first):
        earlier = stay.first - 1
        if (
            earlier > timeline.made_at.get(value.root, -1)
            and steps[earlier].runs is not Runs.BY_TRIPS
            and timeline.claim(timeline.padded(value), (earlier, stay.first))
        ):
            stay.first = earlier


def _overlap_steps(timeline: _Timeline, steps: list[Step]) -> None:
    """Where both fit, a step is queued behind the last, so that the device waits for no Python."""
    ending = collections.defaultdict(list)
    for value, stays in timeline.stays.items():
        for stay in stays:
            ending[stay.last].append((value, stay))
    for n, (before, step) in enumerate(itertools.pairwise(steps)):
        if before.runs is step.runs is Runs.ON_DEVICE:
            nbytes = before.temporary_bytes + sum(timeline.padded(value) for value, _ in ending[n])
            step.overlaps = timeline.claim(nbytes, (n + 1, n + 2))
            for _, stay in ending[n] if step.overlaps else ():
                stay.last += 1


def _make_room_for_bodies(timeline: _Timeline, steps: list[Step]) -> list[tuple[int, Step, int]]:
    """A loop takes what it can use. Returns the branches, with the bytes set aside for each."""
    branches = []
    for n, step in enumerate(steps):
        if step.runs is not Runs.BY_TRIPS:
            continue
        least = step.temporary_bytes
        most = least + timeline.room - int(timeline.used[n])
        if step.nodes[0].loop.picks:
            branches.append((n, step, taken := min(most, 3 * least)))
        else:
            taken = _place_loop(step, most, timeline.has_bus)
        timeline.used[n] += taken - least
    return branches


def _place_loop(step: Step, room: int, has_bus: bool) -> int:
    """Where there is room, a trip runs beside the last one's end and the next one's slices."""
    loop = step.nodes[0].loop

    def beside(body: Program, ending_bytes: int) -> int:
        slices = {body.graph.inputs[n] for n in loop.slices}
        first = body.steps[0]
        ahead = [
            value.device_bytes for value in first.loads or first.inputs if value.root in slices
        ]
        return first.allocator.total(ahead) + ending_bytes

    def can_overlap(body: Program) -> bool:
        end, results = body.steps[-1], body.graph.results
        return not (end.loads or end.writes) and all(results[n].on_device for n in loop.carries)

    streams = bool(loop.slices or loop.stacks) and not step.has_effects
    wanted = max(beside(body, body.least_bytes) for body in step.bodies) if streams else 0
    own = room - wanted if room - wanted >= step.temporary_bytes else room
    for body in step.bodies:
        place(body, own, own, has_bus=has_bus)
    taken = max(body.peak_bytes for body in step.bodies)
    if streams and all(map(can_overlap, step.bodies)):
        endings = (x.steps[-2:][0].used_bytes - device_bytes_of(x.residents) for x in step.bodies)
        extra = max(map(beside, step.bodies, endings))
        step.is_pipelined = taken + extra <= room
        taken += extra * step.is_pipelined
    return taken


def _place_branches(timeline: _Timeline, branches: list[tuple[int, Step, int]], left: int) -> None:
    """A branch's weights stay while all else runs, so they get the room that no step needs."""
    for n, step, set_aside in branches:
        for body in sorted(step.bodies, key=lambda body: -len(body.steps)):
            spare = min(left, timeline.room - int(timeline.used.max()))
            place(body, set_aside + spare, spare, has_bus=timeline.has_bus)
            resident = device_bytes_of(all_residents(body))
            # Its other values may have used the spare room too, but only while it runs.
            extra = max(0, body.peak_bytes - resident - set_aside)
            timeline.used += resident
            timeline.used[n] += extra
            left, set_aside = left - resident, set_aside + extra


def all_residents(program: Program) -> Iterator[Value]:
    """What stays on the device after a run: the program's own residents, and its branches'."""
    yield from program.residents
    for step in program.steps:
        if step.runs is Runs.BY_TRIPS and step.nodes[0].loop.picks:
            for body in step.bodies:
                yield from all_residents(body)


def _choose_residents(timeline: _Timeline, left: int) -> list[Value]:
    def order(numbered: tuple[int, Value]) -> tuple[object, ...]:
        """Spread over the program, so that the bus always has a copy to work on."""
        n, value = numbered
        loads = len(timeline.stays[value])
        return value.device_bytes > _SMALL, -loads, -value.device_bytes, n * _GOLDEN_RATIO % 1

    residents = []
    candidates = [value for value in timeline.stays if value.home is Home.STABLE]
    for _, value in sorted(enumerate(candidates), key=order):
        stays = timeline.stays[value]
        starts = [0, *(stay.last + 1 for stay in stays)]
        stops = [*(stay.first for stay in stays), len(timeline.used)]
        if value.device_bytes <= left and timeline.claim(
            value.device_bytes, *zip(starts, stops, strict=True)
        ):
            left -= value.device_bytes
            residents.append(value)
            # All are loaded first, and so side by side, where the allocator does not pad them.
            for stay in stays:
                timeline.used[stay.first : stay.last + 1] -= (
                    timeline.padded(value) - value.device_bytes
                )
            stays[:] = [_Stay(0, len(timeline.used), 0, len(timeline.used))]
    return residents


def _assign_copies(timeline: _Timeline, program: Program) -> None:
    steps = program.steps
    for value, stay in sorted(timeline.loaded(), key=lambda pair: pair[1].first_use):
        steps[stay.first].loads.append(value)
    read_on_host = {value for step in steps for value in step.host_inputs}
    for value, stays in timeline.stays.items():
        if value.home is Home.TEMPORARY and (len(stays) > 1 or value in read_on_host):
            steps[stays[0].first].spills.append(value)
        for stay in stays:
            if stay.last_use < len(steps) - 1:
                steps[stay.last_use].drops.append(value)


def _assign_writes(timeline: _Timeline, program: Program) -> None:
    """A part is written when it is made or, over a donor, once nothing reads that region again."""
    steps, results = program.steps, program.graph.results
    reads: dict[Value, list[tuple[Box, int]]] = collections.defaultdict(list)
    for value, stay in timeline.loaded():
        reads[value.root].append((value.region, stay.first_use))
    for n, step in enumerate(steps):
        for value in step.host_inputs:
            reads[value.root].append((value.region, n))
    # These may come back as they are, in another result.
    passed_on = {value.root for value in program.graph.result_values()}
    for step in steps:
        if step.runs is Runs.BY_TRIPS:
            (node,) = step.nodes
            passed_on.update(node.inputs[n].root for n in node.loop.carries.values())
    for number, result in enumerate(results):
        if result.on_device or result.parts[0][1] is result.donor:
            continue
        donor = result.donor
        if donor is not None and donor.is_on_host and donor not in passed_on:
            program.reusable.add(donor)
        for box, value in result.parts:
            made = when = timeline.made_at.get(value.root, len(steps) - 1)
            if donor in program.reusable:
                later = [(region, n) for region, n in reads[donor] if n > made]
                when = max([made, *(n for region, n in later if boxes.meet(region, box))])
            if when > made and not value.is_on_host and value not in steps[made].spills:
                steps[made].spills.append(value)
            if when == made and not result.pieces and _stacks_safely(steps[made], value, donor):
                steps[made].destinations[value] = number
            else:
                steps[when].writes.append(Write(value, number, box))


def _stacks_safely(step: Step, value: Value, donor: Value | None) -> bool:
    """Whether a loop can stack straight into its result, which may be the donor's buffer."""
    if step.runs is not Runs.BY_TRIPS or value not in step.outputs or value in step.destinations:
        return False
    (node,) = step.nodes
    if (rows := node.loop.stacks.get(node.outputs.index(value))) is None:
        return False
    # A trip's other steps may read its slice after the first has written.
    return all(
        operand is donor
        and node.loop.slices.get(n) == rows
        and all(
            len(x.steps) == 2
            and x.graph.inputs[n].shape == x.graph.results[node.outputs.index(value)].value.shape
            for x in step.bodies
        )
        for n, operand in enumerate(node.inputs)
        if operand.root is donor
    )


def _assign_forgets(program: Program) -> None:
    last = {}
    for step in program.steps:
        written = (write.value for write in step.writes)
        for value in (*step.inputs, *step.host_inputs, *step.outputs, *written):
            if value.home is not Home.DEVICE:
                last[value.root] = step
    for value, step in last.items():
        if step is not program.steps[-1]:
            step.forgets.append(value)
