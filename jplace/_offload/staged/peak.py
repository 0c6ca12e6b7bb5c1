"""Estimates a program's temporaries. XLA cannot be asked: it compiles the caller only later."""

from typing import NamedTuple

from jplace._offload.ir.graph import Graph, Home, Node, Value
from jplace._offload.rules.table import Trait, has

_FUSES = Trait.ELEMENTWISE | Trait.SHRINKS | Trait.REPEATS


class Peak(NamedTuple):
    nbytes: int
    node: Node | None  # The one that runs then.


def peak_of(graph: Graph) -> Peak:
    """In the graph's order. Its inputs, and values whose home is the device, are not counted."""
    last_read = {value: n for n, node in enumerate(graph.nodes) for value in node.inputs}
    last_read |= dict.fromkeys(graph.result_values(), len(graph.nodes))
    stored = {value for node in graph.nodes if not has(node, _FUSES) for value in node.inputs}
    stored.update(graph.result_values())
    alive: dict[Value, int] = {}
    total, peak = 0, Peak(0, None)
    for n, node in enumerate(graph.nodes):
        dying = {x: alive.pop(x) for x in node.inputs if last_read[x] == n and x in alive}
        made = {
            value: value.nbytes
            for value in node.outputs
            if value.home is not Home.DEVICE and (value in stored or not has(node, Trait.REPEATS))
        }
        inner = Peak(0, None)
        if (loop := node.op.loop) is not None:
            reused = sum(dying.get(x, 0) for x in {node.inputs[m] for m in loop.carries.values()})
            inner = max(map(peak_of, loop.bodies), key=lambda each: each.nbytes)
        else:  # XLA fuses a cheap node with its producer, or gives it the same buffer.
            reused = sum(dying.values()) * has(node, Trait.CHEAP | Trait.UPDATES)
        now = total + max(0, sum(made.values()) - reused) + inner.nbytes
        if now > peak.nbytes:
            peak = Peak(now, inner.node if 2 * inner.nbytes > now else node)
        alive |= (kept := {x: nbytes for x, nbytes in made.items() if x in last_read})
        total += sum(kept.values()) - sum(dying.values())
    return peak
