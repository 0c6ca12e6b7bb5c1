"""What a placed program takes of the host's memory, beyond its arguments."""

from collections.abc import Container

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Runs, Value
from jplace._offload.ir.program import Program


def host_bytes(program: Program, reused: Container[Value | None] = ()) -> int:
    """The peak. Results take no memory of their own if they overwrite those donors."""
    results = program.graph.results
    free = {n for n, result in enumerate(results) if result.donor in reused}
    return _peak(program, free)


def result_bytes(program: Program, reused: Container[Value | None] = ()) -> int:
    results = (x for x in program.graph.results if not (x.on_device or x.value is x.donor))
    return sum(result.value.nbytes for result in results if result.donor not in reused)


def _peak(program: Program, free: Container[int]) -> int:
    """`free` has the numbers of the results whose buffers are there already."""
    results, steps = program.graph.results, program.steps
    held: dict[Value | int, int] = {}  # Values, and results by number.
    total = peak = 0
    for n, step in enumerate(steps):
        copied = (x for node in step.nodes if node.op.name != ops.CHOOSE for x in node.outputs)
        made = (x for x in copied if x.is_on_host and x not in step.destinations)
        new: dict[Value | int, int] = {value: value.nbytes for value in (*made, *step.spills)}
        numbers = (*step.destinations.values(), *(write.result for write in step.writes))
        new |= {m: results[m].value.nbytes for m in numbers if m not in free and m not in held}
        held |= new
        total += sum(new.values())
        # A download lands in a buffer of its own, and is then copied into its result.
        landing = (x for each in steps[n - step.lag : n + 1] for x in each.downloads())
        passing = sum(value.nbytes for value in landing if value not in held)
        if step.runs is Runs.BY_TRIPS:
            trip = max(_peak(body, step.nodes[0].loop.stacks) for body in step.bodies)
            passing += trip * (1 + step.is_pipelined)
        peak = max(peak, total + passing)
        landed = steps[n - step.lag : n + 1 - steps[min(n + 1, len(steps) - 1)].lag]
        total -= sum(held.pop(value, 0) for each in landed for value in each.forgets)
    return peak
