"""Lets a result take over the device buffer of the donated input that it replaces.

A key-value cache is on the place and outside the budget. It stays so if each update overwrites
the last, which needs every reader of one version to run before the next is made.
"""

import collections
import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Box
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules.table import Trait, has, indices_of


def update_in_place(graph: Graph, limits: Limits) -> Graph:
    """Fills in `overwrites`, and gives each version the home of the donated input."""
    if limits.is_whole:
        return _by_donation(graph)
    if not any(map(_is_placed, (result.donor for result in graph.results))):
        return graph
    graph = _without_joins(graph)
    made_at = {value: n for n, node in enumerate(graph.nodes) for value in node.outputs}
    last_read = {value: n for n, node in enumerate(graph.nodes) for value in node.inputs}
    returned = collections.Counter(graph.result_values())
    placed = [result for result in graph.results if _is_placed(result.donor)]
    unclaimed = {result.donor for result in placed if result.donor not in returned}
    overwrites: dict[Value, Value] = {}
    taken: set[Value] = set()

    def versions(value: Value, donors: Collection[Value | None]) -> list[Value]:
        """From one of those donors up to `value`; empty if there is no such chain."""
        following: dict[Value, Value | None] = {value: None}
        todo = [value]
        while todo:
            if (new := todo.pop()) in donors:
                chain = [new]
                while (after := following[chain[-1]]) is not None:
                    chain.append(after)
                return chain
            if new in made_at and new.home is Home.TEMPORARY and new not in overwrites:
                for old in reversed(_overwritable(graph.nodes[made_at[new]], new)):
                    is_free = last_read[old] == made_at[new] and old not in returned
                    if is_free and old not in following and old not in taken:
                        following[old] = new
                        todo.append(old)
        return []

    for result in placed:
        # A trip must leave a loop's value in its own buffer.
        donors = unclaimed & {result.donor} if limits.depth else unclaimed
        if returned[result.value] == 1 and (chain := versions(result.value, donors)):
            unclaimed.remove(chain[0])
            taken.update(chain[:-1])
            overwrites.update((new, old) for old, new in itertools.pairwise(chain))
    return _with(graph, overwrites, overwrites)


def with_results_outside(graph: Graph) -> Graph:
    """For a call inside its caller's program, whose results are outside the budget.

    So are the values that XLA turns into those where they lie, such as a scatter's zeros.
    """
    outside = set(graph.result_values())
    uses = collections.Counter([*outside, *(x for node in graph.nodes for x in node.inputs)])
    patterns = {x for node in graph.nodes if has(node, Trait.REPEATS) for x in node.outputs}
    for node in reversed(graph.nodes):
        if (loop := node.op.loop) is not None:
            pairs = [(node.outputs[n], node.inputs[old]) for n, old in loop.carries.items()]
        elif has(node, Trait.UPDATES | Trait.ALIASES):
            pairs = list(zip(node.outputs, node.inputs, strict=False))
        else:
            continue
        olds = [old for new, old in pairs if new in outside and uses[old] == 1]
        # A loop that is cut into tiles reads its first state beside the result, and not in it.
        may_be_cut = loop and olds and not all(index.direction for index in indices_of(node))
        outside.update(x for x in olds if x in patterns or not may_be_cut)
    return graph.renamed({x: x.like(Home.DEVICE) for x in outside if x.home is Home.TEMPORARY})


def _is_placed(donor: Value | None) -> bool:
    return donor is not None and donor.home is Home.DEVICE


def _with(graph: Graph, overwrites: Mapping[Value, Value], placed: Collection[Value]) -> Graph:
    graph = dataclasses.replace(graph, overwrites=overwrites)
    return graph.renamed({value: value.like(Home.DEVICE) for value in placed})


def _by_donation(graph: Graph) -> Graph:
    """Within one program XLA sees to the order, and a host array's copy can be donated too."""
    read = {value for node in graph.nodes for value in node.inputs}
    returned = collections.Counter(graph.result_values())
    overwrites = {
        result.value: result.donor
        for result in graph.results
        if result.donor is not None and result.donor in read and result.donor not in returned
        if returned[result.value] == 1 and result.value.home is Home.TEMPORARY
    }
    return _with(graph, overwrites, [new for new, old in overwrites.items() if _is_placed(old)])


def _overwritable(node: Node, output: Value) -> list[Value]:
    """The inputs whose buffer `output` could take."""
    found: Sequence[Value] = ()
    if (loop := node.op.loop) is not None:
        if (n := node.outputs.index(output)) in loop.carries:
            found = [node.inputs[loop.carries[n]]]
        else:
            found = [node.inputs[n] for n in loop.slices] if n in loop.stacks else node.inputs[1:]
        found = [value for value in found if node.inputs.count(value) == 1]
    elif has(node, Trait.ELEMENTWISE | Trait.UPDATES):
        found = node.inputs if has(node, Trait.ELEMENTWISE) else node.inputs[:1]
    return [x for x in found if (x.shape, x.dtype) == (output.shape, output.dtype)]


def _without_joins(graph: Graph) -> Graph:
    """A result that is joined from parts, as a stack of layers' caches is, updates its donor."""
    nodes, values = list(graph.nodes), graph.result_values()
    joins = {node.outputs[0]: node for node in nodes if ops.joined_parts(node)}
    read = {value.root for node in nodes for value in node.inputs}
    returned = collections.Counter(values)
    for n, result in enumerate(graph.results):
        is_only_returned = result.value not in read and returned[result.value] == 1
        if result.value in joins and is_only_returned and result.donor not in returned:  # noqa: SIM102
            if (
                result.donor
                and _is_placed(result.donor)
                and max(result.donor.shape) < ops.LONG_AXIS
            ):
                nodes, values[n] = _as_updates(nodes, joins[result.value], result.donor)
    return Graph(graph.inputs, nodes, graph.giving(values)).pruned()


def _as_updates(nodes: list[Node], join: Node, donor: Value) -> tuple[list[Node], Value]:
    """Writes each part once it is made and nothing reads its region any more."""
    join = next(node for node in nodes if node.outputs == join.outputs)
    nodes = _with_early_reshapes(nodes, join.inputs)
    made_at = {value: n for n, node in enumerate(nodes) for value in node.outputs}
    reads = [
        (n, ops.window_box(node) or boxes.whole(donor.shape))
        for n, node in enumerate(nodes)
        if donor in node.inputs
    ]
    due: dict[int, list[tuple[Value, Box]]] = collections.defaultdict(list)
    for box, part in ops.joined_parts(join):
        readers = [n for n, region in reads if boxes.meet(region, box)]
        due[max([made_at.get(part.root, 0), *readers])].append((part, box))
    to, current = Builder(), donor
    to.stack = join.stack
    for n, node in enumerate(nodes):
        to.append(node.on(current if x is donor else x for x in node.inputs))
        for part, box in due.get(n, ()):
            current = to.updated(current, part, ops.starts_of(box))
    return to.nodes, current


def _with_early_reshapes(nodes: list[Node], parts: Collection[Value]) -> list[Node]:
    """A stack gives its parts their new axis only when the last of them has been made."""
    made_at = {value: n for n, node in enumerate(nodes) for value in node.outputs}

    def time(numbered: tuple[int, Node]) -> int:
        n, node = numbered
        is_new_axis = has(node, Trait.CHEAP) and len(node.inputs) == 1 and node.outputs[0] in parts
        return made_at.get(node.inputs[0], n) if is_new_axis else n

    return [node for _, node in sorted(enumerate(nodes), key=time)]
