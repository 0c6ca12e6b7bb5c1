"""Which results are on the device, and in which buffers."""

import collections
import dataclasses
import math
from collections.abc import Iterable

from jplace._offload.front.trace import Output
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.allocator import rounded
from jplace._offload.ir.boxes import Box
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Home, Result, Value
from jplace._offload.ir.limits import Limits

_SHARE_FOR_SMALL = 16
_MOST_PARTS = 1 << 14  # Joins that share their parts could have any number.


def small_outputs(outputs: list[Output], budget: int) -> set[int]:
    """The smallest, up to a sixteenth of the budget. Outputs of one size are treated alike."""
    sizes = list(map(_cost, outputs))
    largest = _largest_within(sizes, budget // _SHARE_FOR_SMALL)
    return {n for n, size in enumerate(sizes) if size <= largest}


def small_bytes(outputs: list[Output], budget: int) -> int:
    return sum(_cost(outputs[n]) for n in small_outputs(outputs, budget))


def _cost(output: Output) -> int:
    return rounded(math.prod(output.type.shape) * output.type.dtype.itemsize)


def replaced_by_small(outputs: list[Output], budget: int) -> set[int]:
    replaced = (outputs[n].replaces for n in small_outputs(outputs, budget))
    return {position for position in replaced if position is not None}


def _largest_within(sizes: Iterable[int], allowance: float) -> int:
    largest = 0
    for size, count in sorted(collections.Counter(sizes).items()):
        allowance -= size * count
        if allowance < 0:
            break
        largest = size
    return largest


def keep_replacements(graph: Graph, limits: Limits) -> Graph:
    """Results that replace arrays on the place stay there: in those buffers, or in the budget.

    One that has a donor but fits neither way is put together on the host, and sent at the end.
    """
    wanted = [result for result in graph.results if result.prefers_device and not result.on_device]
    staying = {x for x in wanted if x.value in graph.overwrites or x.value is x.donor}
    sizes = {result: rounded(result.value.nbytes) for result in wanted if result not in staying}
    largest = _largest_within(sizes.values(), limits.kept)
    staying.update(result for result, size in sizes.items() if size <= largest)
    found = [dataclasses.replace(x, on_device=True) if x in staying else x for x in graph.results]
    return dataclasses.replace(graph, results=found)


def with_own_buffers(graph: Graph, *, is_body: bool) -> Graph:
    """A result on the device shares its buffer with no input and no other result.

    A body's other results are read while the next trip may overwrite those, so they share none.
    """
    to, values = Builder(), graph.result_values()
    to.nodes, to.overwrites = list(graph.nodes), dict(graph.overwrites)
    to.stack = graph.nodes[-1].stack if graph.nodes else ()
    donors, taken = {result.donor for result in graph.results}, set[Value]()
    for n, result in sorted(enumerate(graph.results), key=lambda pair: not pair[1].on_device):
        value = result.value
        if result.on_device:
            is_own = value.home is Home.TEMPORARY or value.is_private or value in graph.overwrites
            if value.home is Home.LITERAL:
                values[n] = to.one(ops.COPY, [value], value.shape)
            elif value in taken or not (is_own or value is result.donor):
                values[n] = to.private(value)
            taken.add(values[n])
        elif is_body and (value in taken or value in donors):
            values[n] = to.private(value)
    return to.graph(graph.inputs, graph.giving(values))


def in_parts(graph: Graph) -> Graph:
    """A result that the host would join is written part by part, as each is made."""
    joins = {x.outputs[0]: x for x in graph.nodes if ops.lasting_parts(x)}

    def split(result: Result) -> Result:
        found, todo = list[tuple[Box, Value]](), list(result.parts)
        while todo:
            box, value = todo.pop()
            if value in joins and len(found) < _MOST_PARTS:
                todo += [
                    (boxes.absolute(x, box), part) for x, part in ops.joined_parts(joins[value])
                ]
            else:
                found.append((box, value))
        return dataclasses.replace(result, pieces=found[::-1])

    found = [x if x.on_device or x.value not in joins else split(x) for x in graph.results]
    return dataclasses.replace(graph, results=found).pruned()
