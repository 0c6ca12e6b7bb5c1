"""Counts what a program holds and copies in a steady-state call, step by step."""

from collections.abc import Iterable
from typing import NamedTuple

from jplace._memory import origins
from jplace._offload.ir.graph import Home, Runs, Value, device_bytes_of
from jplace._offload.ir.program import Program, Step
from jplace._offload.rules.table import Trait, has


class StepFigures(NamedTuple):
    line: str
    used_bytes: int
    resident_bytes: int  # The part of `used_bytes` that a loop or the whole function keeps.
    to_device_bytes: int
    to_host_bytes: int


class _Caller(NamedTuple):
    """What surrounds a program: nothing, or the loops and branches that it is the body of."""

    runs: int = 1
    used_bytes: int = 0
    resident_bytes: int = 0
    loops: int = 0  # How often the innermost loop runs. Its residents go when it ends.


def copied_bytes(steps: Iterable[StepFigures]) -> int:
    return sum(step.to_device_bytes + step.to_host_bytes for step in steps)


class Figures:
    def __init__(self, program: Program) -> None:
        self.executables: set[object] = set()
        self.resident_bytes = 0  # What stays between calls.
        self.steps = self._of_program(program, _Caller())

    def _of_program(self, program: Program, caller: _Caller) -> list[StepFigures]:
        residents, found = set(program.residents), []
        resident_bytes = caller.resident_bytes + device_bytes_of(residents)
        self.resident_bytes += 0 if caller.loops else device_bytes_of(residents)
        fed_back = {result.donor for result in program.graph.results if result.on_device}

        def loads_of(value: Value) -> int:
            if value in residents:
                return caller.loops
            return 0 if value.home is Home.EITHER and value in fed_back else caller.runs

        for step in program.steps:
            up = sum(value.nbytes * loads_of(value) for value in step.loads)
            down = caller.runs * sum(value.nbytes for value in _downloads(step))
            used = caller.used_bytes + step.used_bytes
            if step.executable is not None:
                self.executables.add(step.executable)
            if step.nodes or up or down:
                found.append(StepFigures(_line(step), used, resident_bytes, up, down))
            if step.runs is Runs.BY_TRIPS:
                around = caller._replace(used_bytes=used, resident_bytes=resident_bytes)
                found += self._of_bodies(step, around)
        return found

    def _of_bodies(self, step: Step, around: _Caller) -> list[StepFigures]:
        """Of a branch, the figures of the body that copies the most."""
        loop = step.nodes[0].loop
        used_bytes = around.used_bytes - max(body.peak_bytes for body in step.bodies)
        around = around._replace(used_bytes=used_bytes)
        if loop.picks:
            return max((self._of_program(body, around) for body in step.bodies), key=copied_bytes)
        counts = (loop.trips or 1) + 1 - len(step.bodies), 1
        return [
            figures
            for body, count in zip(step.bodies, counts, strict=False)
            for figures in self._of_program(
                body, around._replace(runs=around.runs * count, loops=around.runs)
            )
        ]


def _downloads(step: Step) -> set[Value]:
    written = (write.value for write in step.writes if write.value in step.outputs)
    read = (value for value in step.host_inputs if value.home is Home.DEVICE)
    return {value for value in (*step.spills, *written, *read) if not value.is_on_host}


def _line(step: Step) -> str:
    """A step's source line: that of its first matmul or convolution, else of its last user node."""
    inside = (x for node in step.nodes if node.op.loop for x in node.loop.bodies[0].nodes)
    products = (node for node in (*step.nodes, *inside) if has(node, Trait.PRODUCT))
    lines = (origins.label(*node.stack) for node in (*products, *reversed(step.nodes)))
    return next(filter(None, lines), "library code" if step.nodes else "the results")
