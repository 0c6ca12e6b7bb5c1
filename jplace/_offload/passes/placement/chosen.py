"""How much room the pieces that a program chooses at run time could use."""

import collections
from collections.abc import Iterator
from typing import NamedTuple

from jplace._offload.ir.graph import Home, Runs, Value, device_bytes_of
from jplace._offload.ir.program import Program
from jplace._offload.passes.weights.tables import is_choice


class Demand(NamedTuple):
    least: int = 0  # For a piece that is chosen several times at once to be sent once.
    most: int = 0  # For all that could be chosen.
    lasts: bool = True  # Whether the pieces can stay between runs.


def demand_of(program: Program) -> Demand:
    made = {value for step in program.steps for value in step.outputs}
    donors = {result.donor for result in program.graph.results}
    sizes: collections.Counter[Value] = collections.Counter()
    for table in set(_tables(program)):
        if table.is_on_host and table.root not in made and table.root not in donors:
            sizes[table.root] += table.device_bytes
    most = sum(min(nbytes, root.device_bytes) for root, nbytes in sizes.items())
    lasting = sum(nbytes for root, nbytes in sizes.items() if root.home is Home.STABLE)
    return Demand(min(most, _repeated_bytes(program)), most, 2 * lasting >= sizes.total())


def _tables(program: Program) -> Iterator[Value]:
    for step in program.steps:
        yield from (x for node in filter(is_choice, step.nodes) for x in node.inputs[1:])
        for body in step.bodies:
            (node,), inner = step.nodes, {value.root for value in _tables(body)}
            for value, own in zip(node.inputs, body.graph.inputs, strict=False):
                if own.home is not Home.DEVICE and (node.loop.picks or own in inner):
                    yield value


def _repeated_bytes(program: Program) -> int:
    on_host = (x for step in program.steps if step.runs is Runs.ON_HOST for x in step.nodes)
    nodes = [x for x in filter(is_choice, on_host) if len(set(x.inputs)) < len(x.inputs)]
    inner = (_repeated_bytes(body) for step in program.steps for body in step.bodies)
    return max((*inner, *(device_bytes_of(node.outputs) // 2 for node in nodes)), default=0)
