"""Goes through a graph, and makes a loop wherever a value that must exist needs a large one."""

import collections
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jplace._offload.ir.graph import Graph, Home, Node, Runs, Value, device_bytes_of
from jplace._offload.ir.limits import Limits, TooSmallError
from jplace._offload.passes.fusion import costs
from jplace._offload.passes.fusion.block import Blocking, choose_block
from jplace._offload.passes.fusion.hold import Bound, Holder, Operands
from jplace._offload.passes.fusion.layout import held_of
from jplace._offload.passes.fusion.pending import Pending, Role, needs_loop
from jplace._offload.passes.fusion.region import Region
from jplace._offload.passes.fusion.wrap import wrap
from jplace._offload.passes.lower import Lowering
from jplace._offload.passes.unroll import unrolled
from jplace._offload.rules.index import Index
from jplace._offload.rules.table import rule_of

_MOST_SHIFTS = 256


def fuse(graph: Graph, limits: Limits, bound: Bound) -> Graph:
    """Raises `TooSmallError` for a node that cannot be cut, and does not fit whole."""
    if not any(needs_loop(node, limits, graph.overwrites) for node in graph.nodes):
        return graph
    sweep = _Sweep(graph, limits, bound)
    for node in graph.nodes:
        sweep.visit(node)
    results = graph.giving(map(sweep.pending.actual, graph.result_values()))
    return sweep.to.graph(graph.inputs, results)


class _Sweep:
    def __init__(self, graph: Graph, limits: Limits, bound: Bound) -> None:
        self.to, self.pending = Lowering(limits.platform), Pending(graph, limits)
        self._graph, self._limits, self._bound = graph, limits, bound
        uses = collections.Counter(x for node in graph.nodes for x in node.inputs)
        uses.update(graph.result_values())
        self._shared = {*graph.inputs, *(value for value, count in uses.items() if count > 1)}

    def visit(self, node: Node) -> None:
        if node in self.pending.done or (self._moves_host_data(node) and self._add_on_host(node)):
            return
        if self.pending.roles[node] is Role.DEFERRED:
            return
        todo = [node]
        while todo:
            if todo[-1] in self.pending.done:
                todo.pop()
            else:
                todo += (self.pending.makers[x] for x in reversed(self._attempt(todo[-1])))

    def _attempt(self, node: Node) -> list[Value]:
        """Adds the node, or returns the deferred values that must be stored first."""
        pending, limits = self.pending, self._limits
        if needs := self._endangered(node):
            return needs
        missing = [x.root for x in dict.fromkeys(node.inputs) if not pending.is_ready(x)]
        if not needs_loop(node, limits, self._graph.overwrites):
            return missing or self._add_whole(node)
        if self._moves_host_data(node) and self._add_on_host(node):
            return []
        if (blocking := self._cheapest(node)) is not None:
            needs, held = blocking.layout.region.needs(), blocking.layout.held
            pending.on_device.update(x for x in needs if x in held and limits.can_hold(x))
            return needs or self._add_region(blocking)
        if not limits.has_host and node.op.loop is None:  # Before its operands take the blame.
            self._require_room(node)
        if missing:
            return missing
        if node.op.loop is not None:
            return self._add_users_loop(node)
        is_too_large = not all(map(limits.can_hold, (*node.inputs, *node.outputs)))
        return [] if is_too_large and self._add_on_host(node) else self._add_whole(node)

    def _moves_host_data(self, node: Node) -> bool:
        """Whether the node only rearranges large values that have been stored on the host."""
        pending = self.pending
        if rule_of(node).on_host is None or pending.roles[node] is Role.FIXED:
            return False
        large = [pending.actual(value) for value in node.inputs if self._limits.is_large(value)]
        is_stored = all(map(pending.is_ready, node.inputs)) and all(x.is_on_host for x in large)
        return bool(large) and is_stored and node.outputs[0] not in pending.on_device

    def _add_on_host(self, node: Node) -> bool:
        """Says whether the host can do the node's work."""
        if (on_host := rule_of(node).on_host) is None or not self._limits.has_host:
            return False
        self._begin(node, node.inputs)
        if (made := on_host(self.to, node.on(map(self.pending.actual, node.inputs)))) is not None:
            self.pending.finish([node], {node.outputs[0]: made})
            self._shared.add(node.outputs[0])  # It may be a part of a join.
        return made is not None

    def _endangered(self, node: Node) -> list[Value]:
        """The deferred values that are needed after the node has overwritten what they read."""
        pending = self.pending
        olds = [self._graph.overwrites[x] for x in node.outputs if x in self._graph.overwrites]
        own, todo = {node}, [node]
        while olds and todo:
            makers = (pending.makers[x.root] for x in todo.pop().inputs if not pending.is_ready(x))
            todo += (new := [maker for maker in makers if maker not in own])
            own.update(new)
        readers, found = set[Node](), []
        while olds:
            for user in pending.users[olds.pop()]:
                if user is not node and user not in readers:
                    readers.add(user)
                    for value in filter(pending.is_wanted, user.outputs):
                        if own.issuperset(pending.users[value]):
                            olds.append(value)
                        else:
                            found.append(value)
        return found

    def _cheapest(self, node: Node) -> Blocking | None:
        found: Iterable[Blocking]
        found = (x for index in self.pending.indices(node) for x in self._blockings(node, index))
        if node.op.loop is not None:
            found = filter(functools.partial(self._beats_leaving_uncut, node), found)
        return min(found, key=lambda each: (each.cost, each.trips), default=None)

    def _blockings(self, node: Node, index: Index) -> Iterator[Blocking]:
        """If the whole chain gives no loop or a wasteful one, also those that store part of it."""
        limits = self._limits
        cut = (*(node.inputs[n] for n in index.inputs), *(node.outputs[n] for n in index.outputs))
        is_scanned = node.op.loop is not None and index.direction
        if not (any(map(limits.is_large, cut)) or index.inner_bytes > limits.tile or is_scanned):
            return
        most_shifts, repeats = _MOST_SHIFTS, True
        while True:
            region = Region(self.pending, node, index, most_shifts, repeats=repeats)
            if (blocking := choose_block(region)) is not None:
                yield blocking
            is_wasteful = blocking is None or blocking.layout.resent or blocking.layout.repeated
            if blocking is None and region.shifts > 1:
                most_shifts = region.shifts // 2
            elif repeats and is_wasteful and len(region.cuts) > 1:
                repeats = False
            else:
                return

    def _beats_leaving_uncut(self, node: Node, blocking: Blocking) -> bool:
        """A user's loop can also stay as it is, with loops inside its body."""
        index = blocking.layout.region.seed.index
        own = node.on(map(self.pending.actual, node.inputs))
        assert index is not None
        operands = Operands.of(own)
        held = held_of(operands, self.pending)
        is_held = held.issuperset(itertools.chain(*operands))
        if (index.direction and not is_held) or not held.issuperset(operands.carried):
            return True
        uncut = {x for n, x in enumerate(own.inputs) if n not in index.inputs}
        if not (index.direction or blocking.layout.held >= uncut.intersection(operands.whole)):
            return False  # Each tile would send those weights in each of the user's trips.
        if not is_held:
            return True
        limits, region = self._limits, blocking.layout.region
        stored = {*region.outputs, *region.operands()}
        spared = [
            x for x in (*node.inputs, *node.outputs) if limits.is_large(x) and x not in stored
        ]
        gain = sum(costs.of_storing(value, limits) for value in spared)
        if index.inner_bytes > limits.tile:
            if not (limits.has_host or index.direction):  # Loops in its body may not be enough.
                return True
            gain += costs.of_device_traffic(
                node.loop.largest_bytes * (node.loop.trips or 1), limits
            )
        return gain > 0 and blocking.cost <= gain

    def _begin(self, node: Node, inputs: Iterable[Value]) -> None:
        """Adds the plain nodes that those inputs still need."""
        pending, needed = self.pending, set[Node]()
        todo = list(inputs)
        while todo:
            value = todo.pop().root
            maker = None if value in pending.found else pending.makers.get(value)
            if maker is not None and maker not in needed:
                needed.add(maker)
                todo += maker.inputs
        for maker in sorted(needed, key=pending.positions.__getitem__):
            self._append(maker)
        self.to.stack, self.to.remat = node.stack, node.remat
        for value in node.outputs:
            if value in self._graph.overwrites:
                self.to.overwrites[value] = self._graph.overwrites[value]

    def _append(self, node: Node) -> None:
        self.to.append(node.on(map(self.pending.actual, node.inputs)))
        self.pending.finish([node], {value: value for value in node.outputs})

    def _require_room(self, node: Node) -> None:
        values = [x for x in {*node.inputs, *node.outputs} if x not in self._graph.overwrites]
        needed = self._limits.allocator.total([value.device_bytes for value in values])
        if needed > self._limits.room and node.op.runs is Runs.ON_DEVICE:
            raise TooSmallError(node, needed)

    def _add_whole(self, node: Node) -> list[Value]:
        self._require_room(node)
        self._begin(node, node.inputs)
        self._append(node)
        return []

    def _add_users_loop(self, node: Node) -> list[Value]:
        self._begin(node, node.inputs)
        own = node.on(map(self.pending.actual, node.inputs))
        # A branch that is not taken should send none of its weights.
        most = min(2 * self._limits.tile, self._limits.kept) if node.loop.picks else None
        held = held_of(Operands.of(own), self.pending, most)
        outputs = self._add_loop(own, held, node.inputs, None, node)
        self.pending.finish([node], dict(zip(node.outputs, outputs, strict=True)))
        return []

    def _add_region(self, blocking: Blocking) -> list[Value]:
        region = blocking.layout.region
        given = region.operands()
        self._begin(region.seed.node, given)
        node, positions = wrap(self.to, blocking)
        outputs = self._add_loop(node, blocking.layout.held, given, blocking.tile, region.seed.node)
        made = {x: self.to.converted(outputs[n], x.dtype) for x, n in positions.items()}
        self.pending.finish((cut.node for cut in region.cuts), made)
        assert region.seed.node in self.pending.done
        return []

    def _add_loop(
        self, node: Node, held: set[Value], given: Sequence[Value], tile: float | None, seed: Node
    ) -> Sequence[Value]:
        limits, homes = self._limits, [value.home for value in node.outputs]
        if not limits.has_host and (needed := device_bytes_of(held)) >= limits.room:
            raise TooSmallError(seed, needed)
        shared = {self.pending.actual(value) for value in given if value in self._shared}
        once = (value for value, count in collections.Counter(node.inputs).items() if count == 1)
        exclusive = {x for x in once if x.home is Home.TEMPORARY and x not in shared}
        node = Holder(self.to, node, held, exclusive, limits, tile, self._bound).add()
        if not (limits.has_host or limits.depth):  # Results stay outside the budget.
            node = node.on(node.inputs, map(Value.like, node.outputs, homes))
        if node.loop.trips == 1 and not node.loop.picks:
            return unrolled(self.to, node)
        return self.to.append(node)
