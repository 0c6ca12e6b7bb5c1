"""From a lowered graph to the steps of a program, which `place` then surrounds with copies."""

from collections.abc import Callable
from typing import TypeAlias

from jplace._offload.ir.graph import Graph, Home, Runs
from jplace._offload.ir.limits import Limits, TooSmallError
from jplace._offload.ir.program import Program, Step
from jplace._offload.passes import results
from jplace._offload.passes.bound import bound
from jplace._offload.passes.in_place import update_in_place
from jplace._offload.passes.order import order, with_early_loops
from jplace._offload.passes.segment import segment
from jplace._offload.passes.unroll import is_short, unroll
from jplace._offload.passes.weights.pack import with_packed_operands
from jplace._offload.timing.work import work_of

# Gives segments their executables and XLA's temporaries. It takes the room too.
Compile: TypeAlias = Callable[[list[Step], int], None]

_LEAST_ROOM = 2048  # The allocator's granule is 256 bytes, so tiles below this gain nothing.


def within(graph: Graph, limits: Limits) -> Graph:
    """With the loops that the limits call for. Raises `TooSmallError`."""
    if limits.is_whole:
        graph = results.keep_replacements(update_in_place(graph, limits), limits)
        return results.in_parts(results.with_own_buffers(graph, is_body=False))
    if limits.room < _LEAST_ROOM:
        raise TooSmallError(next(iter(graph.nodes), None), _LEAST_ROOM)
    return _unrolled(bound(graph, limits), limits)


def _unrolled(graph: Graph, limits: Limits) -> Graph:
    if any(is_short(node, limits) for node in graph.nodes):
        graph = unroll(with_early_loops(graph), limits)
        graph = results.with_own_buffers(graph, is_body=limits.depth > 0)
    return results.in_parts(graph)


def schedule(graph: Graph, limits: Limits, compile_all: Compile) -> Program:
    """For a graph that is `within` the limits. Raises `TooSmallError`."""

    def prepare(steps: list[Step]) -> None:
        for step in steps:  # First: if a body cannot fit, the rest need not be compiled.
            if step.runs is Runs.BY_TRIPS:
                _plan_bodies(step, graph, limits, compile_all)
        compile_all([step for step in steps if step.runs is Runs.ON_DEVICE], limits.room)

    groups = [list(graph.nodes)] if limits.is_whole else with_packed_operands(graph, order(graph))
    steps = segment(graph, groups, limits, prepare)
    for step in steps:
        if step.runs is Runs.ON_DEVICE:
            step.work = work_of(step.nodes, step.outputs, limits.hardware)
    return Program(graph, steps)


def _plan_bodies(step: Step, graph: Graph, limits: Limits, compile_all: Compile) -> None:
    (node,) = step.nodes
    operands = list(zip(node.inputs, node.loop.bodies[0].inputs, strict=False))
    step.inputs = list(dict.fromkeys(x for x, inner in operands if inner.home is Home.DEVICE))
    step.host_inputs = [x for x, inner in operands if inner.home is not Home.DEVICE]
    step.donated = {x: graph.overwrites[x] for x in node.outputs if x in graph.overwrites}
    inner = limits._replace(room=limits.room - step.nbytes, depth=limits.depth + 1)
    try:
        step.bodies = [schedule(_unrolled(x, inner), inner, compile_all) for x in node.loop.bodies]
    except TooSmallError as error:
        raise TooSmallError(error.node or node, error.needed) from None
    step.temporary_bytes = max(body.least_bytes for body in step.bodies)
