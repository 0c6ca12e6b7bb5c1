"""Plays a placed program against a machine's rates, as the interpreter would run it.

The host, the device and each direction of the bus do one thing at a time, in the order of the
steps. An upload also waits for the kernels that were queued before it, as under XLA.
"""

import collections
import dataclasses
import enum
import math
from collections.abc import Iterable
from typing import NamedTuple

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Home, Node, Runs, Value, device_bytes_of
from jplace._offload.ir.program import Program, Step
from jplace._offload.timing.hardware import Hardware
from jplace._offload.timing.host_memory import result_bytes

# The interpreter's Python, and NumPy's copies within the host.
_HOST_SECONDS_A_STEP, _HOST_SECONDS_A_COPY, _HOST_BYTES_A_SECOND = 100e-6, 30e-6, 10e9
# A copy that is hidden behind kernels still takes the host's memory and cores to stage it.
_WEIGHT_OF_A_COPY = 0.5


class Lane(enum.Enum):
    COMPUTING = "computing"
    TO_DEVICE = "to device"
    TO_HOST = "to host"
    HOST = "host"

    __hash__ = object.__hash__


class Span(NamedTuple):
    """A lane is busy for `seconds`, in as many equal parts between `start` and `stop`."""

    lane: Lane
    start: float
    stop: float
    seconds: float
    parts: int = 1


class Row(NamedTuple):
    """One step, with the sums over all its runs. Those in a loop start when the loop does."""

    step: Step
    start: float
    used_bytes: int
    resident_bytes: int  # The part of `used_bytes` that a loop or the whole function keeps.
    to_device_bytes: int
    to_host_bytes: int
    compute_seconds: float = 0
    flops: float = 0
    kernels: int = 0


@dataclasses.dataclass
class Simulation:
    """A steady run: one that finds its residents on the device."""

    seconds: float = 0
    busy: dict[Lane, float] = dataclasses.field(default_factory=lambda: dict.fromkeys(Lane, 0.0))
    rows: list[Row] = dataclasses.field(default_factory=list)
    spans: list[Span] = dataclasses.field(default_factory=list)

    @property
    def cost(self) -> float:
        """What the planner minimizes, in seconds."""
        copies = self.busy[Lane.TO_DEVICE] + self.busy[Lane.TO_HOST]
        return self.seconds + _WEIGHT_OF_A_COPY * copies

    @property
    def to_device_bytes(self) -> int:
        return sum(row.to_device_bytes for row in self.rows)

    @property
    def to_host_bytes(self) -> int:
        return sum(row.to_host_bytes for row in self.rows)


def simulate(program: Program, hardware: Hardware) -> Simulation:
    """A while loop counts as one trip, and a branch as its costliest body.

    All the pieces that it could choose are taken to be equally likely.
    """
    return _Run(program, hardware, 1 - program.chosen_share, set()).play()


def in_sequence(parts: Iterable[Simulation]) -> Simulation:
    found = Simulation()
    for part in parts:
        start = found.seconds
        found.rows += [row._replace(start=start + row.start) for row in part.rows]
        found.spans += [x._replace(start=start + x.start, stop=start + x.stop) for x in part.spans]
        found.busy = {lane: seconds + part.busy[lane] for lane, seconds in found.busy.items()}
        found.seconds += part.seconds
    return found


def intermediate_bytes(program: Program, simulation: Simulation) -> int:
    """What goes to the host that is no result."""
    return max(0, simulation.to_host_bytes - result_bytes(program))


def _bytes_of(values: Iterable[Value]) -> int:
    return sum(value.nbytes for value in values)


def _distinct_shares(choice: Node) -> dict[Value, float]:
    """For each pick, the share that is sent. Picks that outnumber a table's rows must repeat."""
    picks = list(zip(choice.inputs[1:], choice.op.params["choices"], strict=True))
    counts = collections.Counter(picks)
    return {
        value: min(1, math.prod(table.shape[n] for n in pick.axes) / counts[table, pick])
        for value, (table, pick) in zip(choice.outputs, picks, strict=True)
    }


class _Run:
    """Of the `chosen` values, and of those that it chooses, the share `missed` is sent."""

    def __init__(
        self, program: Program, hardware: Hardware, missed: float, chosen: set[Value]
    ) -> None:
        self._program, self._hardware, self._missed = program, hardware, missed
        self._chosen = dict.fromkeys(chosen, 1.0)
        for node in (x for step in program.steps for x in step.nodes if x.op.name == ops.CHOOSE):
            self._chosen |= _distinct_shares(node)
        self._found = Simulation()
        self._free_at = dict.fromkeys(Lane, 0.0)
        self._arrivals: dict[Value, float] = {}
        self._resident_bytes = device_bytes_of(program.residents) + program.chosen_bytes
        fed_back = (result.donor for result in program.graph.results if result.on_device)
        self._there = {*program.residents, *(x for x in fed_back if x and x.home is Home.EITHER)}

    def play(self) -> Simulation:
        free_at, landed = self._free_at, [0.0]  # When the steps before each have ended entirely.
        kernel_ends = [0.0, 0.0]
        for n, step in enumerate(self._program.steps):
            waits = kernel_ends[-1 - step.overlaps], landed[n - step.lag]
            free_at[Lane.HOST] = max(free_at[Lane.HOST], *waits)
            self._play(step)
            kernel_ends.append(free_at[Lane.COMPUTING])
            landed.append(max(free_at[Lane.COMPUTING], free_at[Lane.TO_HOST]))
        self._found.seconds = max(free_at.values())
        return self._found

    def _occupy(self, lane: Lane, seconds: float, after: float = 0) -> float:
        free_at = self._free_at
        start = max(free_at[lane], free_at[Lane.HOST], after)
        if lane is not Lane.HOST and not self._hardware.overlaps_copies:
            start = max(free_at.values())
        free_at[lane] = start + seconds
        self._found.busy[lane] += seconds
        if lane is not Lane.HOST:
            self._found.spans.append(Span(lane, start, start + seconds, seconds))
        return start + seconds

    def _copy(self, lane: Lane, values: list[Value]) -> int:
        hardware, is_up = self._hardware, lane is Lane.TO_DEVICE
        rate = hardware.to_device_bytes_per_second if is_up else hardware.to_host_bytes_per_second
        self._occupy(Lane.HOST, _HOST_SECONDS_A_COPY * len(values))
        total = 0
        for value in values:
            nbytes = value.nbytes
            if is_up and value.root in self._chosen:
                nbytes = round(nbytes * self._missed * self._chosen[value.root])
            total += nbytes
            stop = self._occupy(lane, nbytes / rate, self._free_at[Lane.COMPUTING])
            if is_up:
                self._arrivals[value] = stop
        return total

    def _play(self, step: Step) -> None:
        found, start = self._found, max(self._free_at[Lane.HOST], self._free_at[Lane.COMPUTING])
        loads = [value for value in step.loads if value not in self._there]
        if not step.nodes:  # Results that could not overwrite their donors go back at the end.
            results = (x for x in self._program.graph.results if x.donor and not x.on_device)
            loads += [x.value for x in results if x.donor and x.donor.home is Home.DEVICE]
        up = self._copy(Lane.TO_DEVICE, loads)
        down = self._copy(Lane.TO_HOST, [x for x in step.host_inputs if x.home is Home.DEVICE])
        ready = max((self._arrivals.get(value, 0) for value in step.inputs), default=0)
        seconds, kernels, inner = 0.0, 0, list[Row]()
        if step.runs is Runs.ON_DEVICE:
            counted = step.executable and step.executable.kernels
            kernels = step.work.kernels if counted is None else counted
            seconds = step.work.seconds + kernels * self._hardware.launch_seconds
            self._occupy(Lane.HOST, _HOST_SECONDS_A_STEP)
            self._occupy(Lane.COMPUTING, seconds, ready)
        elif step.runs is Runs.BY_TRIPS:
            inner = self._play_loop(step)
        else:
            copied = (value for value in step.outputs if value not in self._chosen)
            self._occupy(Lane.HOST, _bytes_of(copied) / _HOST_BYTES_A_SECOND)
        down += self._copy(Lane.TO_HOST, step.downloads())
        if step.nodes or up or down:
            sizes = step.used_bytes, self._resident_bytes, up, down
            found.rows += [Row(step, start, *sizes, seconds, step.work.flops, kernels), *inner]

    def _play_loop(self, step: Step) -> list[Row]:
        loop, hardware, rows = step.nodes[0].loop, self._hardware, list[Row]()
        runs = [(body, self._play_body(step, body)) for body in step.bodies]
        if loop.picks:
            runs = [max(runs, key=lambda pair: pair[1].cost)]
        around = step.used_bytes - max(body.peak_bytes for body in step.bodies)
        read = step.nodes[0].inputs[0] if loop.picks or loop.trips is None else None
        is_read = read is not None and step.bodies[0].graph.inputs[0].home is Home.DEVICE
        for (body, trip), count in zip(runs, [1] if loop.picks else loop.counts(), strict=True):
            up = self._copy(Lane.TO_DEVICE, body.residents)
            down = self._copy(Lane.TO_HOST, [read] * (2 - loop.picks) if read and is_read else [])
            start = self._repeat(trip, count, _period(step, body, trip, hardware))
            rows.append(Row(step, start, step.used_bytes, self._resident_bytes, up, down))
            rows += [
                Row(
                    row.step,
                    start,
                    around + row.used_bytes,
                    self._resident_bytes + row.resident_bytes,
                    count * row.to_device_bytes,
                    count * row.to_host_bytes,
                    count * row.compute_seconds,
                    count * row.flops,
                    count * row.kernels,
                )
                for row in trip.rows
            ]
        return rows

    def _play_body(self, step: Step, body: Program) -> Simulation:
        (node,), chosen = step.nodes, set()
        for value, own in zip(node.inputs, body.graph.inputs, strict=False):
            if value.root in self._chosen or (node.loop.picks and own.is_on_host):
                chosen.add(own)
        return _Run(body, self._hardware, self._missed, chosen).play()

    def _repeat(self, trip: Simulation, count: int, period: float) -> float:
        """Returns the start."""
        start = max(self._free_at.values())
        stop = start + trip.seconds + (count - 1) * period
        for lane, seconds in trip.busy.items():
            self._found.busy[lane] += count * seconds
            if lane is not Lane.HOST:
                self._found.spans.append(Span(lane, start, stop, count * seconds, count))
            self._free_at[lane] = stop
        return start


def _period(step: Step, body: Program, trip: Simulation, hardware: Hardware) -> float:
    """From one trip to the next. A pipeline hides a trip's first uploads and its last downloads."""
    if not (step.is_pipelined and hardware.overlaps_copies):
        return trip.seconds
    slices = {body.graph.inputs[n] for n in step.nodes[0].loop.slices}
    first = _bytes_of(value for value in body.steps[0].loads if value.root in slices)
    hidden = first / hardware.to_device_bytes_per_second + _HOST_SECONDS_A_STEP
    hidden += _bytes_of(body.steps[-2:][0].downloads()) / hardware.to_host_bytes_per_second
    return max(trip.seconds - hidden, *trip.busy.values())
