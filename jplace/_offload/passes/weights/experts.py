"""Turns a gather of matrices from a table, and a ragged product, into slices of one matrix each.

The host then sends just those. A product of the gathered matrices is computed *pick* by pick, one
for each index, so that they are never joined. Many picks are sorted, and a loop takes each matrix
that they chose through its picks in blocks.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.evaluate import evaluate, loop_op
from jplace._offload.ir.graph import Graph, Home, Node, Result, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.lower import Lowering
from jplace._offload.passes.weights.tables import is_from_host
from jplace._offload.rules import loops, picks, products
from jplace._offload.rules.index import accumulator
from jplace._offload.rules.table import Trait, has, indices_of

_MOST_UNROLLED = 16  # Picks. Each lengthens the program, but needs no launch of its own.
_MOST_NODES = 32  # Between a table and its gather, or between that and the product.
_LARGEST_BLOCK = 512  # Picks. A card's products gain little from more rows.

_Axes = tuple[int | None, ...]  # Of one array, for each axis of the picks.


def choose_experts(graph: Graph, limits: Limits) -> Graph:
    makers = {value: node for node in graph.nodes for value in node.outputs}
    tables = (picks.table_of(node, limits) for node in graph.nodes if not has(node, Trait.SLICES))
    if not any(table is not None and is_from_host(table, makers) for table in tables):
        return graph
    to = _Chooser(limits)
    return to.graph(graph.inputs, graph.giving(to.inline(graph, graph.inputs)))


class _Product(NamedTuple):
    """A product of gathered matrices, for one pick.

    Attributes:
      chain: computes its operand on that `side` from the gathers' outputs and from other values.
      operands: the chain's inputs, and then the product's other operand.
      axes: where each of those has the picks' axes.
      output_axes: the same for the output, which lacks those that it sums over.
    """

    node: Node
    side: int
    chain: Graph
    operands: Sequence[Value]
    axes: Sequence[_Axes]
    output_axes: _Axes


class _Chooser(Lowering):
    def __init__(self, limits: Limits) -> None:
        super().__init__(limits.platform)
        self._limits = limits
        self._gathers: dict[Value, Node] = {}  # By their outputs in the new graph.
        self._numbers: dict[Hashable, int] = {}
        self._number_of = functools.cache(self._numbered)

    def visit(self, node: Node) -> Sequence[Value]:
        is_chosen = self._is_chosen(node)
        if picks.is_gather(node):
            outputs = self._joined(node) if is_chosen else self.append(node)
            self._gathers[outputs[0]] = node
            return outputs
        if is_chosen and has(node, Trait.PRODUCT) and self._fits(node):
            plain = self.sibling()
            plain.stack, own = node.stack, [value.like() for value in node.inputs]
            made = plain.call(functools.partial(products.ragged_by_gather, node), *own)
            return self.inline(plain.graph(own, made), node.inputs)
        for side in (1, 0) if products.is_dot(node) else ():
            if (by_picks := self._by_picks(node, side)) is not None:
                return by_picks
        return self.append(node)

    def _is_chosen(self, node: Node) -> bool:
        table = picks.table_of(node, self._limits)
        return table is not None and is_from_host(table, self.makers)

    def _fits(self, ragged: Node) -> bool:
        """Otherwise a loop over its rows comes first, and its body comes here."""
        return all(map(self._limits.can_hold, (ragged.inputs[0], *ragged.outputs)))

    def _joined(self, gather: Node) -> list[Value]:
        """For users other than a product."""
        batch = gather.inputs[1].shape[:-1]
        if math.prod(batch) > _MOST_UNROLLED:
            return self.append(gather)

        def joined(table: Any, indices: Any) -> list[Any]:
            rows = indices.reshape(-1, indices.shape[-1])
            parts = jnp.stack([picks.one_pick(gather, table, row) for row in rows])
            return [_assembled(parts, batch, picks.batch_axes(gather))]

        return self.call(joined, *gather.inputs)

    def _numbered(self, value: Value) -> int:
        """Equal for equal indices, which JAX computes anew for each gather."""
        key: Hashable = value
        if value.home is Home.LITERAL:
            key = value.dtype, value.constant.tobytes()
        elif (maker := self.makers.get(value)) and has(maker, Trait.CHEAP) and self._is_near(value):
            key = maker.op.key, maker.outputs.index(value), *map(self._number_of, maker.inputs)
        return self._numbers.setdefault(key, len(self._numbers))

    def _is_near(self, value: Value) -> bool:
        """Keeps a long chain of cheap nodes from exhausting Python's stack."""
        return len(self._cheap_makers([value])) < _MOST_NODES

    def _cheap_makers(self, values: Sequence[Value]) -> list[Node]:
        """The nearest that those values need, in an order in which they can run."""
        found: dict[Node, None] = {}
        entered = set[Node]()

        def add(value: Value) -> None:
            maker = None if value in self._gathers else self.makers.get(value)
            is_new = maker not in entered and len(entered) < _MOST_NODES
            if maker and is_new and has(maker, Trait.CHEAP):
                entered.add(maker)
                for operand in maker.inputs:
                    add(operand)
                found[maker] = None

        for value in values:
            add(value)
        return list(found)

    def _by_picks(self, node: Node, side: int) -> list[Value] | None:
        nodes = self._cheap_makers([operand := node.inputs[side]])
        read = (operand, *(value for each in nodes for value in each.inputs))
        gathers = {x: self._gathers[x] for x in read if x in self._gathers}
        chosen = [value for value, gather in gathers.items() if self._is_chosen(gather)]
        if not chosen:
            return None
        indices = gathers[chosen[0]].inputs[1]
        number = self._number_of(indices)
        gathers = {x: g for x, g in gathers.items() if self._number_of(g.inputs[1]) == number}
        product = _for_one_pick(node, side, _chain(nodes, gathers, operand), gathers, chosen[0])
        if product is None or not all(value in gathers for value in chosen):
            return None
        count, row = math.prod(indices.shape[:-1]), picks.row_of(gathers[chosen[0]])
        tables = self._tables([gathers[value].inputs[0] for value in chosen])
        rows = gathers[chosen[0]].inputs[0].size // row.size
        # Unsorted, up to half the picks must wait on the device for a later one that repeats them.
        waiting = count // 2 * sum(value.nbytes for value in tables.inputs) // rows
        is_sorted = count > _MOST_UNROLLED or waiting > picks.FOR_REPEATS * self._limits.room
        is_sorted = is_sorted and self._is_worth_a_loop(product, gathers, count, row)
        if count > _MOST_UNROLLED and not is_sorted:
            return None
        others = [value for value in product.operands if value not in chosen]
        trips = min(count, rows)
        picker = _Picker(product, gathers, chosen, tables, trips if is_sorted else None)
        outputs = self.call(picker.compute, indices, *tables.inputs, *others)
        if is_sorted:
            self._note_trips(trips)
        return outputs

    def _is_worth_a_loop(
        self, product: _Product, gathers: dict[Value, Node], count: int, row: Value
    ) -> bool:
        """Not if the rows are the smaller operand, as a batch from a data set is."""
        other, axes = product.operands[-1], product.axes[-1]
        size = other.size // math.prod(other.shape[n] for n in axes if n is not None)
        held = (x for x in product.operands if not (x in gathers and self._is_chosen(gathers[x])))
        output = product.node.outputs[0]
        kept = math.prod(output.shape[n] for n in product.output_axes if n is not None)
        parts = Value((count, output.size // kept), _part_dtype(product))
        return size < row.size and all(map(self._limits.can_hold, (*held, parts)))

    def _tables(self, tables: list[Value]) -> Graph:
        """With their makers, which must be inside the loop for the host to slice their operands."""
        nodes = [x for x in self._cheap_makers(tables) if is_from_host(x.outputs[0], self.makers)]
        return _graph_of(nodes, tables)

    def _note_trips(self, trips: int) -> None:
        n = next(n for n in reversed(range(len(self.nodes))) if self.nodes[n].op.loop)
        op = loop_op(dataclasses.replace(self.nodes[n].loop, most_trips=trips))
        self.nodes[n] = dataclasses.replace(self.nodes[n], op=op)


def _graph_of(nodes: Sequence[Node], results: Sequence[Value]) -> Graph:
    graph = Graph((), nodes, list(map(Result, results))).pruned()
    made = {value for node in graph.nodes for value in node.outputs}
    read = (*(value for node in graph.nodes for value in node.inputs), *results)
    inputs = (x for x in dict.fromkeys(read) if x not in made and x.home is not Home.LITERAL)
    return dataclasses.replace(graph, inputs=list(inputs))


def _chain(nodes: Sequence[Node], gathers: dict[Value, Node], operand: Value) -> Graph:
    """The nodes that depend on the gathers, and the patterns that those read."""
    dependent, kept = set(gathers), []
    for node in nodes:
        if not dependent.isdisjoint(node.inputs):
            dependent.update(node.outputs)
            kept.append(node)
        elif node.inputs and has(node, Trait.REPEATS):
            kept.append(node)
    return _graph_of(kept, [operand])


def _for_one_pick(
    node: Node, side: int, chain: Graph, gathers: dict[Value, Node], first: Value
) -> _Product | None:
    """None if some node mixes the picks."""
    operands = [*chain.inputs, node.inputs[1 - side]]
    found: list[list[int | None]] = []
    for n, axis in enumerate(picks.batch_axes(gathers[first])):
        if first.shape[axis] == 1:
            found.append([None] * (len(operands) + 1))
            continue
        start = chain.inputs[operands.index(first)]
        if (cut := loops.one_step(indices_of, chain, start, axis, Lowering("cpu"))) is None:
            return None
        chain, (*axes, own) = cut
        spanning = (x for x in products.dot(node) if side in x.inputs)
        index = next((x for x in spanning if x.inputs[side].axis == own), None)
        pairs = zip(operands, axes, strict=False)
        if not index or any(picks.batch_axes(gathers[x])[n] != a for x, a in pairs if x in gathers):
            return None
        spans = index.inputs.get(1 - side), index.outputs.get(0)
        found.append([*axes, *(span and span.axis for span in spans)])
    *by_operand, output = zip(*found, strict=True) if found else [()] * (len(operands) + 1)
    return _Product(node, side, chain, operands, by_operand, output)


def _part_dtype(product: _Product) -> Any:
    (output,) = product.node.outputs
    pairs = zip(product.output_axes, *product.axes, strict=True)
    is_summed = any(own is None and any(x is not None for x in axes) for own, *axes in pairs)
    return (accumulator(output) if is_summed else output).dtype


def _assembled(parts: Any, batch: boxes.Shape, axes: _Axes) -> Any:
    """From a part for each pick, with axes of length 1 for the picks'. Sums over those it lacks."""
    kept = [axis for axis in axes if axis is not None]
    parts = lax.squeeze(parts, [1 + axis for axis in kept])
    parts = parts.reshape(*batch, *parts.shape[1:])
    if summed := [n for n, axis in enumerate(axes) if axis is None]:
        parts = parts.sum(summed, dtype=parts.dtype)
    return jnp.moveaxis(parts, list(range(len(kept))), kept)


@dataclasses.dataclass
class _Picker:
    """The product in JAX. `tables` gives the operands of the gathers whose outputs are `chosen`."""

    product: _Product
    gathers: dict[Value, Node]
    chosen: list[Value]
    tables: Graph
    trips: int | None  # The most that a loop over sorted picks takes. None unrolls them.

    def compute(self, indices: Any, *arrays: Any) -> list[Any]:
        product, self._batch = self.product, indices.shape[:-1]
        self._leaves = arrays[: len(self.tables.inputs)]
        others = iter(arrays[len(self._leaves) :])
        self._operands: list[Any] = [
            None if x in self.chosen else next(others) for x in product.operands
        ]
        rows = indices.reshape(-1, indices.shape[-1])
        if self.trips is None:
            parts = jnp.stack([self._of_row(row, n)(n) for n, row in enumerate(rows)])
        else:
            parts = self._by_rows(rows, self.trips)
        (output,) = product.node.outputs
        return [_assembled(parts, self._batch, product.output_axes).astype(output.dtype)]

    def _part(self, position: int, pick: Any) -> Any:
        array, axes = self._operands[position], self.product.axes[position]
        unravel: Any = np.unravel_index if isinstance(pick, int) else jnp.unravel_index
        for axis, start in zip(axes, unravel(pick, self._batch) if axes else (), strict=True):
            if axis is not None and isinstance(pick, int):
                array = lax.index_in_dim(array, int(start), axis)
            elif axis is not None:
                array = lax.dynamic_index_in_dim(array, start, axis, allow_negative_indices=False)
        return array

    def _of_row(self, row: Any, first: Any) -> Callable[[Any], Any]:
        """Gives the product for any pick whose index is `row`, as that of the pick `first` is."""
        (node, side, chain, operands, *_), tables = self.product, self.tables
        made = evaluate(tables.nodes, tables.inputs, tables.result_values(), self._leaves)
        same = {}
        for value, table in zip(self.chosen, made, strict=True):
            same[operands.index(value)] = picks.one_pick(self.gathers[value], table, row)
        for n, value in enumerate(operands):
            if value in self.gathers and n not in same and n + 1 < len(operands):
                same[n] = self._part(n, first)
        op = node.op
        if (dtype := _part_dtype(self.product)) != node.outputs[0].dtype:
            op = ops.with_params(op, preferred_element_type=dtype)

        def of_pick(pick: Any) -> Any:
            *given, other = (
                same[n] if n in same else self._part(n, pick) for n in range(len(operands))
            )
            (own,) = evaluate(chain.nodes, chain.inputs, chain.result_values(), given)
            if self.trips is None:
                # On a GPU, XLA would fuse the vectors' maker with the products' multiplications,
                # and store those, each as large as its matrix.
                other = lax.optimization_barrier(other)
            return op.apply(*((other, own) if side else (own, other)))[0]

        return of_pick

    def _by_rows(self, rows: Any, trips: int) -> Any:
        count = len(rows)
        block = min(_LARGEST_BLOCK, 1 << (-(-count // trips) - 1).bit_length())
        *columns, order = lax.sort([*rows.T, lax.iota(np.int32, count)], num_keys=rows.shape[1])
        rows = jnp.stack(columns, 1)

        def with_next_row(state: tuple[Any, Any]) -> tuple[Any, Any]:
            start, parts = state
            row = lax.dynamic_index_in_dim(rows, start, keepdims=False)
            stop = start + (rows == row).all(1).sum(dtype=np.int32)
            of_pick = self._of_row(row, order[start])

            def with_next_block(state: tuple[Any, Any]) -> tuple[Any, Any]:
                at = state[0] + lax.iota(np.int32, block)
                own = order[jnp.minimum(at, stop - 1)]
                found = jax.vmap(of_pick)(own)
                places = jnp.where(at < stop, own, count)
                return state[0] + block, state[1].at[places].set(found, mode="drop")

            return stop, lax.while_loop(lambda x: x[0] < stop, with_next_block, (start, parts))[1]

        part = jax.eval_shape(lambda: self._of_row(rows[0], 0)(0))
        first = np.int32(0), jnp.zeros((count, *part.shape), part.dtype)
        return lax.while_loop(lambda state: state[0] < count, with_next_row, first)[1]
