"""A program's figures, as a record that prints as a table."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from jplace._backend import host
from jplace._base.sizes import format_bytes
from jplace._diagnose.reports import render
from jplace._diagnose.reports.plots import new_axes
from jplace._memory import ledger, origins
from jplace._offload.ir.program import Plan, Program, Step
from jplace._offload.passes.planner import Target
from jplace._offload.report import chart
from jplace._offload.report.advice import advice
from jplace._offload.rules.table import Trait, has
from jplace._offload.timing.hardware import Hardware
from jplace._offload.timing.host_memory import host_bytes
from jplace._offload.timing.simulate import Lane, Row, Span, in_sequence, simulate

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_ROWS = 12


class _Line(NamedTuple):
    """The steps of one source line."""

    label: str
    compute_seconds: float
    to_device_bytes: int
    to_host_bytes: int
    peak_bytes: int
    steps: int

    def cells(self) -> list[str]:
        sizes = map(format_bytes, (self.to_device_bytes, self.to_host_bytes, self.peak_bytes))
        return [_format_seconds(self.compute_seconds), *sizes, str(self.steps), self.label]


@dataclasses.dataclass(frozen=True, repr=False)
class OffloadPlan:
    """The figures of a steady offloaded call: one that follows a call with the same weights.

    It prints as a table, with what limits the call and the lines that take the most time. All times
    are estimates from the rates of `hardware`. A `while_loop` counts as one iteration, and a `cond`
    as its slowest branch. Experts count as equally likely to be chosen.

    Attributes:
      peak_bytes: the most of the budget that is in use at once, on the fullest device.
      resident_bytes: the weights that stay on the device between calls.
      to_device_bytes, to_host_bytes: what is copied each way.
      workspace_bytes: what cuBLAS and cuDNN take of a GPU, outside the budget.
      host_bytes: the peak of host memory beyond the arguments and their pinned copies.
      seconds: the whole call.
      compute_seconds: how long the device computes.
      copy_seconds: how long the bus copies, in its busier direction if the two overlap.
      flops: all the arithmetic that the call does.
      recomputed_flops: the part of that beyond the function's own.
      hardware: the rates that it is planned for.
    """

    peak_bytes: int
    resident_bytes: int
    to_device_bytes: int
    to_host_bytes: int
    workspace_bytes: int
    host_bytes: int
    seconds: float
    compute_seconds: float
    copy_seconds: float
    flops: int
    recomputed_flops: int
    hardware: Hardware
    _title: str
    _budget: int
    _executables: int
    _notes: tuple[str, ...]
    _lines: tuple[_Line, ...]
    _levels: tuple[chart.Level, ...]
    _spans: tuple[Span, ...]

    def __repr__(self) -> str:
        totals = {
            "peak": format_bytes(self.peak_bytes),
            "budget": format_bytes(self._budget),
            "resident": format_bytes(self.resident_bytes),
            "to device": format_bytes(self.to_device_bytes),
            "to host": format_bytes(self.to_host_bytes),
            "host": format_bytes(self.host_bytes),
            "steps": str(sum(line.steps for line in self._lines)),
            "executables": str(self._executables),
        }
        whole, computing, copying = map(
            _format_seconds, (self.seconds, self.compute_seconds, self.copy_seconds)
        )
        lines = [
            self._title,
            render.table(list(totals), [list(totals.values())], list(totals)),
            f"An estimate for {self.hardware.name}: {whole} a call, with {computing} of computing "
            f"and {copying} of copying.",
            *self._notes,
        ]
        if self._lines:
            columns = ("computing", "to device", "to host", "peak", "steps", "at")
            lines += ["", render.table(columns, [x.cells() for x in self._lines], columns[:-1])]
        return "\n".join(lines)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draws the device's memory, the copies each way and the computing, over estimated time.

        Args:
          ax: the matplotlib axes to draw on. None makes a new figure.

        Returns:
          The axes.

        Raises:
          ImportError: if matplotlib is not installed.
        """
        ax = new_axes() if ax is None else ax
        chart.draw(ax, self._levels, self._spans, self.seconds, self._budget)
        ax.set_title(f"{self._title}, estimated for {self.hardware.name}", parse_math=False)
        return ax


def report(plan: Plan, name: str, targets: Sequence[Target]) -> OffloadPlan:
    """Several devices are taken to work one after the other."""
    programs, hardware = list(plan.programs.values()), targets[0].hardware
    parts = {n: simulate(program, targets[n].hardware) for n, program in plan.programs.items()}
    simulation = in_sequence(parts.values())
    flops = round(sum(row.flops for row in simulation.rows))
    repeated = max(0, flops - round(plan.own_flops))
    copies = simulation.busy[Lane.TO_DEVICE], simulation.busy[Lane.TO_HOST]
    on_host = sum(host_bytes(program, program.reusable) for program in programs)
    slowest = max(parts, key=lambda n: parts[n].seconds)
    fullest = max(parts, key=lambda n: plan.programs[n].peak_bytes)
    share, budget = repeated / max(1, flops), targets[fullest].budget
    notes = [advice(plan.programs[slowest], parts[slowest], hardware, share, budget)]
    places = [ledger.describe(target.place) for target in targets]
    for n, program in plan.programs.items() if len(targets) > 1 else ():
        peak, own = format_bytes(program.peak_bytes), format_bytes(targets[n].budget)
        notes.append(f"{places[n]} has a peak of {peak}, within {own}.")
    return OffloadPlan(
        peak_bytes=plan.programs[fullest].peak_bytes,
        resident_bytes=sum(x.resident_bytes + x.chosen_bytes for x in programs),
        to_device_bytes=simulation.to_device_bytes,
        to_host_bytes=simulation.to_host_bytes,
        workspace_bytes=max(program.workspace_bytes for program in programs),
        host_bytes=on_host,
        seconds=simulation.seconds,
        compute_seconds=simulation.busy[Lane.COMPUTING],
        copy_seconds=max(copies) if hardware.overlaps_copies else sum(copies),
        flops=flops,
        recomputed_flops=repeated,
        hardware=hardware,
        _title=f"{name} on {', '.join(places)}",
        _budget=budget,
        _executables=len({step.executable for x in programs for step in x.segments()}),
        _notes=(*notes, *_warnings(programs, on_host)),
        _lines=_by_line(simulation.rows, hardware),
        _levels=_levels(simulation.rows),
        _spans=tuple(simulation.spans),
    )


def _warnings(programs: Sequence[Program], on_host: int) -> list[str]:
    found = []
    if on_host > (total := host.total_bytes()):
        found.append(
            f"This machine has {format_bytes(total)} of host memory: too little to run it."
        )
    if nbytes := max(program.workspace_bytes for program in programs):
        workspace = format_bytes(nbytes)
        found.append(f"CUDA's libraries take {workspace} of workspace beside the budget.")
    steps = (step for program in programs for step in program.segments())
    if untuned := {step.executable for step in steps if step.executable.to_tune}:
        found.append(
            f"The device had no room for XLA to tune {len(untuned)} of the executables, which may "
            "be slower."
        )
    return found


def _levels(rows: Sequence[Row]) -> tuple[chart.Level, ...]:
    """A loop's steps all start when it does, so the fullest stands for them."""
    groups = itertools.groupby(rows, lambda row: row.start)
    fullest = (
        max(group, key=lambda row: (row.used_bytes, row.resident_bytes)) for _, group in groups
    )
    return tuple(chart.Level(row.start, row.used_bytes, row.resident_bytes) for row in fullest)


def _by_line(rows: Sequence[Row], hardware: Hardware) -> tuple[_Line, ...]:
    def seconds(group: list[Row]) -> float:
        up = sum(row.to_device_bytes for row in group) / hardware.to_device_bytes_per_second
        down = sum(row.to_host_bytes for row in group) / hardware.to_host_bytes_per_second
        return up + down + sum(row.compute_seconds for row in group)

    by_label = collections.defaultdict(list)
    for row in rows:
        by_label[_label(row.step)].append(row)
    groups = sorted(by_label.items(), key=lambda pair: -seconds(pair[1]))
    if len(groups) > _MOST_ROWS:
        rest = groups[_MOST_ROWS - 1 :]
        groups[_MOST_ROWS - 1 :] = [(f"{len(rest)} other lines", [x for _, xs in rest for x in xs])]
    return tuple(
        _Line(
            label,
            sum(row.compute_seconds for row in group),
            sum(row.to_device_bytes for row in group),
            sum(row.to_host_bytes for row in group),
            max(row.used_bytes for row in group),
            len({row.step for row in group}),
        )
        for label, group in groups
    )


def _label(step: Step) -> str:
    """A step's source line: that of its first matmul or convolution, else of its last user node."""
    inside = (x for node in step.nodes if node.op.loop for x in node.loop.bodies[0].nodes)
    products = (node for node in (*step.nodes, *inside) if has(node, Trait.PRODUCT))
    lines = (origins.label_with_library(*x.stack) for x in (*products, *reversed(step.nodes)))
    return next(filter(None, lines), "library code" if step.nodes else "the results")


def _format_seconds(seconds: float) -> str:
    if not seconds or seconds >= 99.95:
        return f"{seconds:,.0f} s"
    scale, unit = next(
        x for x in ((1, "s"), (1e3, "ms"), (1e6, "µs")) if seconds * x[0] >= 0.9995 or x[0] == 1e6
    )
    return f"{seconds * scale:.3g} {unit}"
