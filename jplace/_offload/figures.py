"""Counts what a program holds and copies in a steady-state call, step by step."""

from collections.abc import Iterable
from typing import NamedTuple

from jplace._memory import origins
from jplace._offload.ir import ops
from jplace._offload.ir.graph import Home, Runs, Value, cost_of
from jplace._offload.ir.program import Program, Step
from jplace._offload.passes.control import ControlKind, control_of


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
    in_loop: bool = False  # A loop's residents go when it ends.


def copied_bytes(steps: Iterable[StepFigures]) -> int:
    return sum(step.to_device_bytes + step.to_host_bytes for step in steps)


class Figures:
    def __init__(self, program: Program) -> None:
        self.executables: set[object] = set()
        self.resident_bytes = 0  # What stays between calls.
        self.steps = self._of_program(program, _Caller())

    def _of_program(self, program: Program, caller: _Caller) -> list[StepFigures]:
        residents, found = set(program.residents), []
        resident_bytes = caller.resident_bytes + cost_of(residents)
        self.resident_bytes += 0 if caller.in_loop else cost_of(residents)
        fed_back = {result.donor for result in program.graph.results if result.on_device}

        def loads_of(value: Value) -> int:
            if value in residents:
                return 1 if caller.in_loop else 0
            return 0 if value.home is Home.EITHER and value in fed_back else caller.runs

        for step in program.steps:
            up = sum(value.nbytes * loads_of(value) for value in step.loads)
            down = caller.runs * sum(value.nbytes for value in _downloads(step))
            used = caller.used_bytes + step.used_bytes
            if step.executable is not None:
                self.executables.add(step.executable)
            if step.nodes or up or down:
                found.append(StepFigures(_line(step), used, resident_bytes, up, down))
            if step.runs is Runs.AS_CONTROL:
                around = caller._replace(used_bytes=used, resident_bytes=resident_bytes)
                found += self._of_bodies(step, around)
        return found

    def _of_bodies(self, step: Step, around: _Caller) -> list[StepFigures]:
        """The figures of the body that copies the most."""
        control = control_of(step.nodes[0])
        around = around._replace(
            runs=around.runs * (control.length if control.kind is ControlKind.SCAN else 1),
            in_loop=around.in_loop or control.kind is not ControlKind.COND,
        )
        bodies = [
            self._of_program(body, around._replace(used_bytes=around.used_bytes - body.peak_bytes))
            for body in step.bodies
        ]
        return max(bodies, key=copied_bytes)


def _downloads(step: Step) -> set[Value]:
    written = (write.value for write in step.writes if write.value in step.outputs)
    read = (value for value in step.host_inputs if value.home is Home.DEVICE)
    return {value for value in (*step.spills, *written, *read) if not value.is_on_host}


def _line(step: Step) -> str:
    """A step's source line: that of its first matmul or convolution, else of its last user node."""
    products = (node for node in step.nodes if node.op.name in ops.PRODUCTS)
    lines = (origins.label(*node.stack) for node in (*products, *reversed(step.nodes)))
    return next(filter(None, lines), "library code" if step.nodes else "the results")
