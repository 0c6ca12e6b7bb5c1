"""What is left of a graph while its loops are being made."""

import collections
import enum
from collections.abc import Container, Iterable, Mapping

from jplace._offload.ir.graph import Graph, Home, Node, Runs, Value, device_bytes_of
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.fusion import costs
from jplace._offload.passes.recompute.ties import ties
from jplace._offload.passes.weights.tables import tables_of
from jplace._offload.rules.index import Index
from jplace._offload.rules.table import Trait, has, has_any_tile, indices_of


class Role(enum.Enum):
    PLAIN = enum.auto()  # It needs no loop, and may run as soon as its inputs exist.
    DEFERRED = enum.auto()  # Its outputs are large, and each loop that needs them computes them.
    SINK = enum.auto()  # It makes something that must exist from something large.
    FIXED = enum.auto()  # It has effects or overwrites an array, and so runs in its own turn.


def needs_loop(node: Node, limits: Limits, overwrites: Mapping[Value, Value]) -> bool:
    if node.op.runs is not Runs.ON_DEVICE:
        return False
    is_free = has(node, Trait.TOUCHES_PART) and node.inputs[0].home is Home.DEVICE
    if any(
        map(
            limits.is_large,
            (*node.inputs[is_free:], *(x for x in node.outputs if x not in overwrites)),
        )
    ):
        return True
    if (loop := node.op.loop) is None:
        return False
    return (
        loop.largest_bytes > limits.tile
        or device_bytes_of({*node.inputs, *node.outputs}) > 2 * limits.tile
        or any(node.outputs[n] in overwrites for n in loop.stacks)  # XLA would stack a copy.
        or bool(tables_of(node, limits))
    )


class Pending:
    def __init__(self, graph: Graph, limits: Limits) -> None:
        self.graph, self.limits = graph, limits
        self.positions = {node: n for n, node in enumerate(graph.nodes)}
        self.makers = {value: node for node in graph.nodes for value in node.outputs}
        self.returned = {value.root for value in graph.result_values()}
        self.on_device = {result.value for result in graph.results if result.on_device}
        self.users: dict[Value, dict[Node, None]] = collections.defaultdict(dict)  # Not yet done.
        self.found: dict[Value, Value] = {}  # Each value that has been made, in the new graph.
        self.done: set[Node] = set()
        self._indices: dict[Node, list[Index]] = {}
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value.root][node] = None
        # Those whose source a loop may not leave to be computed again before the comparison.
        self.ties = [tie for tie in ties(graph.nodes) if not tie.is_elementwise]
        self.tables = {value for node in graph.nodes for value in tables_of(node, limits)}
        self.roles = {node: self._role(node) for node in graph.nodes}
        self._computable: set[Value] = set()
        self._lacking = {
            node: len({x.root for x in node.inputs} & self.makers.keys()) for node in graph.nodes
        }
        self._mark(x for node in graph.nodes if self._is_unblocked(node) for x in node.outputs)

    def _role(self, node: Node) -> Role:
        graph, limits = self.graph, self.limits
        if node.op.has_effects or not graph.overwrites.keys().isdisjoint(node.outputs):
            return Role.FIXED
        if not needs_loop(node, limits, graph.overwrites):
            is_fed = any(limits.is_large(x) and x.home is Home.TEMPORARY for x in node.inputs)
            return Role.SINK if is_fed else Role.PLAIN
        wanted = filter(self.is_wanted, node.outputs)
        can_wait = all(limits.is_large(x) and x not in self.returned for x in wanted)
        return Role.DEFERRED if can_wait and self.indices(node) else Role.SINK

    def indices(self, node: Node) -> list[Index]:
        if node not in self._indices:
            # Tiles of a loop would each need all the rows of its tables.
            tables = {n for n, x in enumerate(node.inputs) if node.op.loop and x in self.tables}
            found = indices_of(node, with_sums=self.limits.cuts_batches)
            self._indices[node] = [x for x in found if x.direction or tables.isdisjoint(x.inputs)]
        return self._indices[node]

    def is_wanted(self, value: Value) -> bool:
        return value not in self.found and bool(value in self.returned or self.users[value])

    def is_ready(self, value: Value) -> bool:
        """Whether it exists, or needs only plain nodes."""
        if (root := value.root) in self.found or root not in self.makers:
            return True
        return root in self._computable and self.roles[self.makers[root]] is Role.PLAIN

    def is_computable(self, value: Value) -> bool:
        """Whether it needs no sink that is still to come."""
        return value.root in self._computable

    def is_tileable(self, value: Value) -> bool:
        """Whether any tile of a deferred value needs only tiles of the large values before it."""
        todo, seen = [value], {value}
        while todo:
            output = todo.pop()
            maker = self.makers[output]
            if not has_any_tile(maker, output, self.limits):
                return False
            todo += (new := {x for x in maker.inputs if not self.is_ready(x)} - seen)
            seen |= new
        return True

    def actual(self, value: Value) -> Value:
        return self.found.get(value, value)

    def of_recomputing(self, value: Value, stored: Container[Value] = ()) -> float:
        """The cost of a deferred value, once those are `stored` too."""

        def of_leaf(operand: Value) -> float | None:
            if operand in stored:
                return costs.of_storing(operand, self.limits) / 2
            if (
                not self.is_ready(operand)
                and self.roles[self.makers[operand.root]] is Role.DEFERRED
            ):
                return None
            found = self.actual(operand)
            return found.device_bytes / (1 if found.is_on_host else 2)

        return costs.of_recomputing(value, self.makers, of_leaf, self.limits)

    def finish(self, nodes: Iterable[Node], made: Mapping[Value, Value]) -> None:
        """Notes what those nodes have made, and drops all nodes that are no longer needed."""
        self.found.update(made)
        self._mark(made)
        todo = list(nodes)
        while todo:
            node = todo.pop()
            if node in self.done or any(map(self.is_wanted, node.outputs)):
                continue
            self.done.add(node)
            for value in node.inputs:
                self.users[value.root].pop(node, None)
                maker = self.makers.get(value.root)
                if maker is not None and self.roles[maker] is not Role.FIXED:
                    todo.append(maker)

    def _is_unblocked(self, node: Node) -> bool:
        return not self._lacking[node] and self.roles[node] in (Role.PLAIN, Role.DEFERRED)

    def _mark(self, values: Iterable[Value]) -> None:
        todo = list(values)
        while todo:
            if (value := todo.pop()) not in self._computable:
                self._computable.add(value)
                for user in self.users[value]:
                    self._lacking[user] -= 1
                    if self._is_unblocked(user):
                        todo += user.outputs
