"""Graphs and programs as text, for tests and for whoever works on a pass.

It reads the records of graph.py and program.py by their fields, so that they can print themselves.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator
from typing import Any


class _Names:
    def __init__(self) -> None:
        self._numbers: dict[Any, int] = collections.defaultdict(itertools.count().__next__)

    def __call__(self, value: Any) -> str:
        if value.home.name == "LITERAL":
            return str(value.constant)
        steps = (
            f"[{','.join(f'{a}:{b}' for a, b in step.box)}]"
            if hasattr(step, "box")
            else f".reshape{step.shape}"
            if hasattr(step, "shape")
            else ".packed"
            for step in value.path
        )
        return f"v{self._numbers[value.root]}{''.join(steps)}"

    def listed(self, values: Iterable[Any]) -> str:
        return ", ".join(map(self, values))

    def typed(self, value: Any) -> str:
        home = "" if value.home.name == "TEMPORARY" else f"@{value.home.name.lower()}"
        return f"{self(value)}: {value}{home}"


def of_graph(graph: Any) -> str:
    return "\n".join(_graph_lines(graph, _Names()))


def _graph_lines(graph: Any, names: _Names) -> Iterator[str]:
    yield f"takes {', '.join(map(names.typed, graph.inputs))}"
    for node in graph.nodes:
        operands, outputs = list(map(names, node.inputs)), list(map(names.typed, node.outputs))
        for n, value in enumerate(node.outputs):
            if value in graph.overwrites:
                outputs[n] += f" over {names(graph.overwrites[value])}"
        name = node.op.name if node.op.runs.name == "ON_DEVICE" else f"host {node.op.name}"
        if (loop := node.op.loop) is None:
            yield f"{', '.join(outputs)} = {name}({', '.join(operands)})"
            continue
        for n in loop.carries.values():
            operands[n] += " carried"
        for texts, ports, word in (
            (operands, loop.slices, "sliced"),
            (outputs, loop.stacks, "stacked"),
        ):
            for n, rows in ports.items():
                texts[n] += f" {word} on {rows.axis} at {rows.stride}i{rows.offset:+}"
        yield f"{', '.join(outputs)} = {name}({', '.join(operands)}) {_trips(loop)}"
        for body in loop.bodies:
            yield from (f"  {line}" for line in _graph_lines(body, names))
    yield f"gives {names.listed(graph.result_values())}"


def _trips(loop: Any) -> str:
    if loop.picks:
        return "picks one of"
    return "while" if loop.trips is None else f"{loop.trips} trips{' back' * loop.reverse}"


def of_program(program: Any) -> str:
    """The schedule: copies, launches, frees and repeats."""
    return "\n".join(_program_lines(program, _Names()))


def _program_lines(program: Any, names: _Names) -> Iterator[str]:
    for step in program.steps:
        if step.loads:
            yield f"upload {names.listed(step.loads)}"
        if step.bodies:
            yield f"repeat {_trips(step.nodes[0].loop)}"
            for body in step.bodies:
                yield from (f"  {line}" for line in _program_lines(body, names))
        elif step.nodes:
            verb = "launch" if step.runs.name == "ON_DEVICE" else "on the host"
            operands = names.listed((*step.inputs, *step.host_inputs))
            ops = " ".join(node.op.name for node in step.nodes)
            yield f"{verb} {names.listed(step.outputs)} = {ops} of {operands}"
        if leaving := dict.fromkeys((*step.spills, *(write.value for write in step.writes))):
            yield f"download {names.listed(leaving)}"
        if step.drops:
            yield f"free {names.listed(step.drops)}"
