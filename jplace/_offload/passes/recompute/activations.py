"""Keeps some of the values that wait through a program's fullest point, and makes the rest again.

The nodes before that point are cut into stretches, at narrow places. A stretch runs again, from
what was kept, when its first late user is due. In a gradient the stretches are about layers.
"""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

import numpy as np

from jplace._offload.ir.graph import Graph, Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.recompute.choice import Stretch, choose_all
from jplace._offload.passes.recompute.ties import compared, ties
from jplace._offload.rules.table import Trait, has, is_repeatable

# Of what a loop may hold, for a stretch's values and weights. Longer stretches keep fewer values
# between them, and leave those less room.
_SHARE_OF_A_STRETCH = 0.75
_SHARE_OF_A_LARGE_VALUE = 0.25  # Of a tile: loops cut it, and only a few tiles are alive at once.
# For a value that feeds only cheap nodes, as in an optimizer. `order` ends most such waits.
_WEIGHT_OF_AN_UPDATE = 1 / 16


def recompute_activations(graph: Graph, limits: Limits) -> Graph:
    """The same graph, if what waits fits the device."""
    uses = _Uses(graph)
    nodes, remats = list[Node](), itertools.count(1 + max(uses.remats, default=0))
    for start, turn, stop in _phases(uses):
        chosen = (phase := _Phase(uses, start, turn, stop, limits)).choose()
        numbers = {node: n for each, n in zip(chosen, remats, strict=False) for node in each}
        nodes += graph.nodes[start:turn]
        nodes += _with_repeats(graph.nodes[turn:stop], numbers, phase.fixed, uses)
    if len(nodes) == len(graph.nodes):
        return graph
    return dataclasses.replace(graph, nodes=nodes).pruned()


class _Uses:
    """
    Attributes:
      derived: the cheap functions of the inputs, such as casts of weights, that have at least
        half those inputs' bytes. They are never worth keeping.
    """

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self.positions = {node: n for n, node in enumerate(graph.nodes)}
        self.makers = {value: node for node in graph.nodes for value in node.outputs}
        self.remats = {node.remat for node in graph.nodes}
        self.read_at: dict[Value, list[int]] = collections.defaultdict(list)
        self.derived: dict[Value, int] = {}  # With the bytes that they are made of.
        for n, node in enumerate(graph.nodes):
            for value in node.inputs:
                self.read_at[value].append(n)
            if has(node, Trait.CHEAP) and is_repeatable(node) and len(node.outputs) == 1:
                self._derive(node.outputs[0], set(node.inputs))

    def _derive(self, output: Value, operands: set[Value]) -> None:
        computed = (x for x in operands if x in self.makers and x not in self.derived)
        nbytes = sum(self.derived.get(value, value.nbytes) for value in operands)
        if not any(x.home is Home.TEMPORARY for x in computed) and nbytes <= 2 * output.nbytes:
            self.derived[output] = nbytes

    def computed(self, start: int, stop: int) -> Iterator[tuple[int, Value]]:
        """The values that those nodes leave on the device for others, with their positions."""
        for n, node in enumerate(self.nodes[start:stop], start):
            for value in node.outputs:
                if (
                    value.home is Home.TEMPORARY
                    and value not in self.derived
                    and self.read_at[value]
                ):
                    yield n, value


def _profile(spans: Iterable[tuple[int, int, float]], length: int) -> np.ndarray:
    """Before each position, the sum of what was made earlier and is read there or later."""
    changes = np.zeros(length + 2)
    for made, last_read, amount in spans:
        changes[made + 1] += amount
        changes[last_read + 1] -= amount
    return changes.cumsum()[:-1]


def _phases(uses: _Uses) -> Iterator[tuple[int, int, int]]:
    """Each rise and fall of the number of live values: its start, its turn and its stop.

    By number and not by bytes, which one layer's largest temporaries would decide.
    """
    count, feeding = len(uses.nodes), set[Value]()
    for node in reversed(uses.nodes):
        if not (has(node, Trait.CHEAP | Trait.SHRINKS) and feeding.isdisjoint(node.outputs)):
            feeding.update(node.inputs)
    spans = (
        (n, uses.read_at[value][-1], 1 if value in feeding else _WEIGHT_OF_AN_UPDATE)
        for n, value in uses.computed(0, count)
        if value.shape
    )
    live = _profile(spans, count).tolist()
    start = turn = valley = 0
    for n in range(count):
        has_fallen = 2 * live[valley] < live[turn]
        if has_fallen and live[n] > live[valley] + live[turn] / 2:
            yield start, turn, valley
            start, turn, valley = valley, n, n
        elif live[n] > live[turn]:
            turn = valley = n
        elif live[n] <= live[valley]:
            valley = n
    yield start, turn, count


class _Phase:
    def __init__(self, uses: _Uses, start: int, turn: int, stop: int, limits: Limits) -> None:
        self._uses, self._start, self._turn, self._limits = uses, start, turn, limits
        late = uses.nodes[turn:stop]
        self._read_late = {value for node in late for value in node.inputs}
        # What late nodes get as it was first computed. A user's `jax.checkpoint` has chosen so.
        self.fixed = {value for node in late if node.remat for value in node.inputs}
        self.fixed |= compared(late) | {x for node in uses.nodes[stop:] for x in node.inputs}
        self._ties = list(ties(uses.nodes[start:turn]))
        self._early = list(uses.computed(start, turn))
        self._waiting = {value for _, value in self._early if value in self._read_late}

    def choose(self) -> list[list[Node]]:
        """The nodes to run again, by stretch."""
        uses, limits = self._uses, self._limits
        if sum(map(self._held_bytes, self._waiting)) <= limits.tile:
            return []
        # The last stretch is still on the device when it is needed.
        bounds = list(itertools.pairwise(self._bounds()))[:-1]
        stretches = [self._stretch(*each) for each in bounds]
        early = uses.nodes[self._start : self._turn]
        weights = {x for node in early for x in node.inputs if x.is_on_host}
        spare = limits.room - limits.kept - sum(x.nbytes for x in weights)
        spare -= sum(self._crossing[stop] for _, stop in bounds)
        chosen = [each.repeated for each in choose_all(stretches, spare, limits)]
        derived = [node for node in early if node.outputs and node.outputs[0] in uses.derived]
        return [*chosen, derived] if any(chosen) else []

    def _held_bytes(self, value: Value) -> float:
        if self._limits.is_large(value):
            return _SHARE_OF_A_LARGE_VALUE * self._limits.tile
        return self._limits.bytes_to_hold(value)

    def _last_early_read(self, value: Value) -> int:
        return max((n for n in self._uses.read_at[value] if n < self._turn), default=-1)

    @functools.cached_property
    def _crossing(self) -> np.ndarray:
        """The bytes that a stretch which starts at each position takes from earlier ones."""
        spans = ((n, max(n, self._last_early_read(x)), x.nbytes) for n, x in self._early)
        return _profile(spans, self._turn)

    def _bounds(self) -> list[int]:
        """The stretches that fit the device and hand on the fewest bytes."""
        uses, start, turn = self._uses, self._start, self._turn
        held, seen = np.zeros(turn + 1), set[Value]()
        for n, node in enumerate(uses.nodes[start:turn], start):
            weights = {x for x in node.inputs if x.is_on_host} - seen
            seen |= weights
            own = (*weights, *self._waiting.intersection(node.outputs))
            held[n + 1] = held[n] + sum(map(self._held_bytes, own))
        firsts = np.searchsorted(held, held - _SHARE_OF_A_STRETCH * self._limits.kept)
        crossing, costs, before = self._crossing, np.zeros(turn + 1), {}
        for n in range(start + 1, turn + 1):
            first = min(max(start, int(firsts[n])), n - 1)
            before[n] = first + int(costs[first:n].argmin())
            costs[n] = costs[before[n]] + crossing[n]
        bounds = [turn]
        while bounds[-1] > start:
            bounds.append(before[bounds[-1]])
        return bounds[::-1]

    def _stretch(self, start: int, stop: int) -> Stretch:
        uses, limits = self._uses, self._limits
        nodes = [x for x in uses.nodes[start:stop] if uses.derived.keys().isdisjoint(x.outputs)]
        made = [value for node in nodes for value in node.outputs]
        at_hand = {
            value
            for value in made
            if value.is_on_host or value in self.fixed or self._last_early_read(value) >= stop
        }

        def to_send(value: Value) -> int:
            is_shared = value in self._read_late and not limits.is_large(value)
            if is_shared or not (value.is_on_host or value in uses.derived):
                return 0
            return uses.derived.get(value, value.nbytes)

        wanted = filter(self._waiting.__contains__, made)
        return Stretch(
            nodes, wanted, limits.hardware, at_hand=at_hand, to_send=to_send, ties=self._ties
        )


def _with_repeats(
    late: Sequence[Node], remats: Mapping[Node, int], fixed: Container[Value], uses: _Uses
) -> Iterator[Node]:
    """Puts a copy of each of those nodes before its first user."""
    copies: dict[Value, Value] = {}

    def is_copied(value: Value, reader: Node) -> bool:
        """A stretch takes what earlier ones have kept, and does not make them run again."""
        if (maker := uses.makers.get(value)) is None or maker not in remats:
            return False
        if reader not in remats:
            return value not in fixed
        return remats[maker] == remats[reader] or value in uses.derived

    def operands(node: Node) -> list[Value]:
        return [copies[value] if is_copied(value, node) else value for value in node.inputs]

    for node in late:
        due, todo = set[Node](), [node]
        while todo:
            reader = todo.pop()
            new = {
                uses.makers[x] for x in reader.inputs if x not in copies and is_copied(x, reader)
            }
            todo += new - due
            due |= new
        for maker in sorted(due, key=uses.positions.__getitem__):
            copies.update((value, value.like()) for value in maker.outputs)
            again = maker.on(operands(maker), map(copies.__getitem__, maker.outputs))
            yield dataclasses.replace(again, remat=remats[maker])
        yield node.on(operands(node))
