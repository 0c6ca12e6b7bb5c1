"""Hands out the room that a program's steps leave, in the way that simulates fastest.

A step's own values are there while it runs. The rest of the room goes, in order of what it saves,
to values that are needed again at once, copies queued a step ahead, steps queued before the last
has ended, a loop's weights, longer waits between uses, weights that stay between runs, the pieces
that runs choose, and copies queued further ahead. `place` tries how much to set aside for the last.
"""

from typing import NamedTuple

from jplace._base.sizes import KIB
from jplace._offload.ir.graph import Home, Runs, Value, device_bytes_of
from jplace._offload.ir.program import Program, Step
from jplace._offload.passes.placement import copies, overlap
from jplace._offload.passes.placement.chosen import Demand, demand_of
from jplace._offload.passes.placement.timeline import Stay, Timeline
from jplace._offload.rules.picks import FOR_REPEATS
from jplace._offload.timing.hardware import Hardware
from jplace._offload.timing.simulate import Lane, Simulation, simulate

_SHORT_GAP = 2  # Steps.
_SMALL = 64 * KIB  # Below this, a copy costs its latency and not its bytes.
_GOLDEN_RATIO = 0.618  # Its multiples, modulo 1, are evenly spread however many are taken.
_FURTHEST = 32  # Steps. It bounds the planning, and the staging buffers that are in use at once.
_LEAST_GAIN = 0.01  # Of the cost. For less, the memory is better left free.


class _Lead(NamedTuple):
    """How far the host runs ahead."""

    steps: int  # By which a copy may come early or late. 0 if copies and kernels cannot overlap.
    share: float = 0  # Of the room, which nothing else may take.
    keeps_all: bool = False  # Whether it gets only what is left with all weights resident.


_NO_DEMAND = Demand()
_LEADS = [_Lead(1), *(_Lead(_FURTHEST, share) for share in (0, 1 / 16, 1 / 8, 1 / 4, 1 / 2))]


def place(program: Program, room: int, hardware: Hardware, *, is_draft: bool = False) -> Simulation:
    """Fills in the program's copies. For a draft, the host runs only one step ahead."""
    demand = demand_of(program)

    def placed(lead: _Lead) -> Simulation:
        _place(program, room, lead, demand)
        return simulate(program, hardware)

    chosen, *others = _LEADS if hardware.overlaps_copies else [_Lead(0)]
    best, last = placed(chosen), chosen
    if _could_keep_all(program, room):
        tried = placed(last := chosen._replace(keeps_all=True))
        if tried.cost < best.cost:
            best, chosen = tried, last
            others = [lead._replace(keeps_all=True) for lead in others[:1]]
    for lead in () if is_draft else others:
        idle = best.seconds - max(best.busy[lane] for lane in Lane)
        if idle <= _LEAST_GAIN * best.cost:
            break
        tried, last = placed(lead), lead
        if tried.cost < (1 - _LEAST_GAIN) * best.cost:
            best, chosen = tried, lead
        elif tried.cost > (1 + _LEAST_GAIN) * best.cost:
            break
    return best if last is chosen else placed(chosen)


def _could_keep_all(program: Program, room: int) -> bool:
    """Whether it streams weights, though all of them might stay if nothing ran ahead."""
    weights = {x for step in program.steps for x in step.inputs if x.home is Home.STABLE}
    return len(program.residents) < len(weights) and device_bytes_of(weights) < room


def _place(
    program: Program,
    room: int,
    lead: _Lead,
    demand: Demand = _NO_DEMAND,
    *,
    is_branch: bool = False,
) -> None:
    """A branch has no residents: its weights are among the pieces that are chosen."""
    steps, program.reusable = program.steps, set()
    for step in steps:
        step.unplace()
    timeline = Timeline(steps, room)
    first = timeline.keep_all([x for x in timeline.stays if x.home is Home.STABLE] * lead.keeps_all)
    timeline.bridge(_SHORT_GAP)
    program.chosen_bytes = timeline.claim_throughout(min(demand.least, int(room * FOR_REPEATS)))
    overlap.load_ahead(timeline, steps, min(1, lead.steps))
    if lead.steps:
        overlap.leave_during_next_step(timeline, program)
    overlap.overlap_steps(timeline, steps)
    _make_room_for_bodies(timeline, steps, lead._replace(keeps_all=False))
    timeline.room = int(room * (1 - lead.share))
    timeline.bridge(len(steps))
    program.residents = [] if is_branch else first or _choose_residents(timeline)
    program.chosen_bytes += timeline.claim_throughout(demand.most - program.chosen_bytes)
    program.chosen_share = demand.lasts * program.chosen_bytes / max(1, demand.most)
    timeline.room = room
    # Downloads get their share of the rest too.
    if any(overlap.leaving(timeline, program)):
        timeline.room = int(room * (1 - lead.share / 2))
    overlap.load_ahead(timeline, steps, lead.steps)
    timeline.room = room
    timeline.bridge(0)
    copies.assign(timeline, program)
    overlap.download_behind(timeline, steps, lead.steps)
    for step, used in zip(steps, timeline.used, strict=True):
        step.used_bytes = int(used)


def _make_room_for_bodies(timeline: Timeline, steps: list[Step], lead: _Lead) -> None:
    """A loop takes what it can use."""
    for n, step in enumerate(steps):
        if step.runs is not Runs.BY_TRIPS:
            continue
        least = step.temporary_bytes
        most = least + timeline.room - int(timeline.used[n])
        if step.nodes[0].loop.picks:
            for body in step.bodies:
                _place(body, min(most, 3 * least), lead, is_branch=True)
            taken = max(body.peak_bytes for body in step.bodies)
        else:
            taken = _place_loop(step, most, lead)
        timeline.used[n] += taken - least


def _place_loop(step: Step, room: int, lead: _Lead) -> int:
    """Where there is room, a trip runs beside the last one's end and the next one's slices."""
    loop = step.nodes[0].loop

    def beside(body: Program, sent: list[Value], ending_bytes: int) -> int:
        slices = {body.graph.inputs[n] for n in loop.slices}
        ahead = [value.device_bytes for value in sent if value.root in slices]
        return step.allocator.total(ahead) + ending_bytes

    def can_overlap(body: Program) -> bool:
        end, results = body.steps[-1], body.graph.results
        return not (end.loads or end.writes) and all(results[n].on_device for n in loop.carries)

    streams = bool(loop.slices or loop.stacks) and not step.has_effects
    wanted = streams * max(beside(x, x.steps[0].inputs, x.least_bytes) for x in step.bodies)
    own = room - wanted if room - wanted >= step.temporary_bytes else room
    for body in step.bodies:
        _place(body, own, lead)
    taken = max(body.peak_bytes for body in step.bodies)
    if streams and all(map(can_overlap, step.bodies)):
        endings = (x.steps[-2:][0].used_bytes - device_bytes_of(x.residents) for x in step.bodies)
        extra = max(map(beside, step.bodies, (x.steps[0].loads for x in step.bodies), endings))
        step.is_pipelined = taken + extra <= room
        taken += extra * step.is_pipelined
    return taken


def _choose_residents(timeline: Timeline) -> list[Value]:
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
        if timeline.claim(value.device_bytes, *zip(starts, stops, strict=True)):
            residents.append(value)
            # All are loaded first, and so side by side, where the allocator does not pad them.
            for stay in stays:
                timeline.used[stay.first : stay.last + 1] -= (
                    timeline.padded(value) - value.device_bytes
                )
            stays[:] = [Stay(0, len(timeline.used), 0, len(timeline.used))]
    return residents
