"""The data model of the last passes: a program of steps, and the copies around each."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jplace._offload.ir import text
from jplace._offload.ir.allocator import EXACT, Allocator
from jplace._offload.ir.boxes import Box
from jplace._offload.ir.graph import Graph, Node, Runs, Value, device_bytes_of


class Write(NamedTuple):
    """Copies a value into its box of a result on the host."""

    value: Value
    result: int
    box: Box


class Work(NamedTuple):
    """What the device takes for a segment, by the model of time."""

    seconds: float = 0  # Without the kernels' launches.
    kernels: int = 0
    flops: float = 0

    def plus(self, other: "Work", times: int = 1) -> "Work":
        return Work(*(a + times * b for a, b in zip(self, other, strict=True)))  # type: ignore[arg-type]


@dataclasses.dataclass(eq=False)
class Step:
    """One compiled segment, some nodes on the host, or one loop that the host launches."""

    runs: Runs
    nodes: list[Node]
    inputs: list[Value]  # Those that it needs on the device.
    outputs: list[Value]
    allocator: Allocator = EXACT
    host_inputs: list[Value] = dataclasses.field(default_factory=list)
    donated: dict[Value, Value] = dataclasses.field(default_factory=dict)  # Input by output.
    temporary_bytes: int = 0  # XLA's, or the least that a body needs.
    executable: Any = None
    work: Work = Work()  # noqa: RUF009
    bodies: list["Program"] = dataclasses.field(default_factory=list)

    # What the pass `place` fills in.
    is_pipelined: bool = False  # Whether a loop's trips overlap, with their copies.
    destinations: dict[Value, int] = dataclasses.field(default_factory=dict)  # Result by stack.
    overlaps: bool = False  # Whether it is queued while the step before it may still run.
    lag: int = 0  # How many of the steps before it may still be downloading by then.
    loads: list[Value] = dataclasses.field(default_factory=list)  # Its own, and later steps'.
    spills: list[Value] = dataclasses.field(default_factory=list)  # Outputs to keep on the host.
    writes: list[Write] = dataclasses.field(default_factory=list)
    drops: list[Value] = dataclasses.field(default_factory=list)  # From the device, once done.
    forgets: list[Value] = dataclasses.field(default_factory=list)  # From the host.
    used_bytes: int = 0  # Of the budget, while it runs.

    @functools.cached_property
    def has_effects(self) -> bool:
        return any(node.op.has_effects for node in self.nodes)

    def downloads(self) -> list[Value]:
        written = (write.value for write in self.writes if write.value in self.outputs)
        return [x for x in dict.fromkeys((*self.spills, *written)) if not x.is_on_host]

    def unplace(self) -> None:
        self.is_pipelined, self.overlaps, self.lag, self.destinations = False, False, 0, {}
        self.loads, self.spills, self.writes, self.drops, self.forgets = [], [], [], [], []

    @property
    def device_outputs(self) -> list[Value]:
        return [value for value in self.outputs if not value.is_on_host]

    @property
    def nbytes(self) -> int:
        """The least of the budget that it can run in."""
        new = [value for value in self.device_outputs if value not in self.donated]
        return (
            self.allocator.total([x.device_bytes for x in (*self.inputs, *new)])
            + self.temporary_bytes
        )


@dataclasses.dataclass(eq=False, repr=False)
class Program:
    """The last step computes nothing: its inputs are the results that are on the device."""

    graph: Graph
    steps: list[Step]

    # What the pass `place` fills in.
    residents: list[Value] = dataclasses.field(default_factory=list)  # Kept between runs.
    reusable: set[Value] = dataclasses.field(default_factory=set)  # Donors that results overwrite.
    chosen_bytes: int = 0  # Set aside for the pieces that runs choose.
    chosen_share: float = 0  # How much of all that they could choose stays there between runs.

    def __repr__(self) -> str:
        return text.of_program(self)

    @functools.cached_property
    def resident_inputs(self) -> list[tuple[int, Value]]:
        """With their numbers, the inputs that stay whole on the device and are read only there."""
        on_host = [value for step in self.steps for value in step.host_inputs]
        on_host += [value for step in self.steps for value in step.loads if value.base]
        on_host += self.graph.result_values()
        wanted = set(self.residents) - {value.root for value in on_host}
        return [(n, value) for n, value in enumerate(self.graph.inputs) if value in wanted]

    @functools.cached_property
    def overwritten(self) -> set[Value]:
        return set(self.graph.overwrites.values())

    @functools.cached_property
    def resident_bytes(self) -> int:
        return device_bytes_of(self.residents)

    def segments(self) -> Iterator[Step]:
        """The steps that have executables, those in loops and branches too."""
        for step in self.steps:
            if step.executable is not None:
                yield step
            for body in step.bodies:
                yield from body.segments()

    @functools.cached_property
    def workspace_bytes(self) -> int:
        """What cuBLAS and cuDNN take beside the budget. Their calls run one at a time."""
        return max((step.executable.workspace_bytes for step in self.segments()), default=0)

    @property
    def least_bytes(self) -> int:
        return max(step.nbytes for step in self.steps)

    @property
    def peak_bytes(self) -> int:
        return max(step.used_bytes for step in self.steps)


@dataclasses.dataclass(eq=False)
class Plan:
    """A program for each device that a call uses, by its number among the function's places.

    Their graphs have the same inputs.
    """

    programs: dict[int, Program]
    owners: Sequence[tuple[int, int]]  # For each result, its device and its number there.
    devices: Mapping[Value, int]  # Of the arrays that are on one, if that is not the first.
    own_flops: float = 0  # Of the function as it is written.
    has_run: bool = False
    # The executables that give results their weak types. They go when the plan does.
    retypings: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

    @property
    def inputs(self) -> Sequence[Value]:
        return self.programs[0].graph.inputs
