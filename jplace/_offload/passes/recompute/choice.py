"""Which values to keep for later users, and which nodes to run again for the rest.

Keeping costs by the byte and running by the second, so the cheapest way is a minimum cut.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from jplace._offload.ir.graph import Node, Value
from jplace._offload.ir.limits import NO_HOST, Limits
from jplace._offload.ir.min_cut import SINK, SOURCE, Edge, source_side
from jplace._offload.passes.recompute.ties import Tie
from jplace._offload.rules.table import is_repeatable
from jplace._offload.timing.hardware import Hardware
from jplace._offload.timing.work import added_seconds

_CHEAPEST_PRICE = 2**-16  # Of a trip to the host. Below it only fused nodes are run again.
_BISECTIONS = 5


class Choice(NamedTuple):
    repeated: list[Node]  # In their order.
    kept: list[Value]  # Those that the wanted values need, of the nodes' own and the `state`.

    @property
    def nbytes(self) -> int:
        return sum(value.nbytes for value in self.kept)


class Stretch:
    """Some nodes, of whose values some are `wanted` much later.

    Args:
      at_hand: the values that are there later anyway.
      state: operands that must be kept if they are needed, like the nodes' own values.
      to_send: for other operands, the bytes that would cross the bus again.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        wanted: Iterable[Value],
        hardware: Hardware,
        *,
        at_hand: Collection[Value] = (),
        state: Collection[Value] = (),
        to_send: Callable[[Value], int],
        ties: Sequence[Tie],
    ) -> None:
        self._nodes, self._hardware, self._to_send = nodes, hardware, to_send
        self._ties = ties
        self._makers = {value: node for node in nodes for value in node.outputs}
        self._at_hand, self._own = at_hand, {*self._makers, *state}.difference(at_hand)
        self._wanted = [value for value in wanted if value in self._own]

    def choose(self, price: float) -> Choice:
        """`price` is the seconds that keeping a byte is worth."""
        if not (total := price * sum(value.nbytes for value in self._wanted)):
            return Choice([], self._wanted)
        edges = [*self._edges]
        for value in self._own:
            edges.append((value, self._makers.get(value, SINK), price * value.nbytes))
        side = source_side(edges, total)
        repeated = [node for node in self._nodes if node in side]
        needed = dict.fromkeys([*self._wanted, *(x for node in repeated for x in node.inputs)])
        kept = [x for x in needed if x in self._own and self._makers.get(x) not in side]
        return Choice(repeated, kept)

    @functools.cached_property
    def _edges(self) -> list[Edge]:
        """A value is on the source's side if it is needed, and a node if it is run again."""
        edges: list[Edge] = [(SOURCE, x, math.inf) for x in self._wanted]
        operands = {value for node in self._nodes for value in node.inputs}
        for node in self._nodes:
            seconds = added_seconds(node, self._hardware) if is_repeatable(node) else math.inf
            edges += [(node, SINK, seconds), *((node, value, math.inf) for value in node.inputs)]
        own = set(self._nodes)
        # If a comparison runs again, so does all that lies between its sides.
        for tie in self._ties:
            if tie.comparison in own and tie.source in self._own:
                edges += [(tie.comparison, x if x in own else SINK, math.inf) for x in tie.path]
        rate = self._hardware.to_device_bytes_per_second
        outside = operands.difference(self._own, self._at_hand)
        return edges + [(value, SINK, self._to_send(value) / rate) for value in outside]


def round_trip_seconds(limits: Limits) -> float:
    """Of one byte."""
    hardware = limits.hardware
    seconds = 1 / hardware.to_host_bytes_per_second + 1 / hardware.to_device_bytes_per_second
    return seconds if limits.has_host else NO_HOST * seconds


def choose_all(stretches: Sequence[Stretch], spare: float, limits: Limits) -> list[Choice]:
    """A byte is worth a trip to the host, or less if all that is kept then fits the `spare` room.

    So the room goes to what is dearest to make.
    """

    def choices(share: float) -> tuple[list[Choice], bool]:
        found = [each.choose(share * round_trip_seconds(limits)) for each in stretches]
        return found, sum(each.nbytes for each in found) <= spare

    low, high = _CHEAPEST_PRICE / (1 if limits.has_host else NO_HOST), 1.0
    best, fits = choices(high)
    for _ in range(_BISECTIONS * fits):
        found, fits = choices(middle := math.sqrt(low * high))
        best, low, high = (found, low, middle) if fits else (best, middle, high)
    return best
