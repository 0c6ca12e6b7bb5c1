"""Collects the nodes of a new graph."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from jplace._backend.jax.frames import Stack
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Box, Shape
from jplace._offload.ir.graph import Graph, Home, Node, Op, Reshape, Result, Runs, Slice, Value

# A window on more parts of a join, or on joins nested deeper, is read from the joined array.
_MOST_PARTS = 4
_DEEPEST_JOIN = 4


class Builder:
    """Each node takes the `stack`, `remat` and `launch` that are set at the time.

    Args:
      tile: the most bytes of a window on a join's parts that are concatenated on the device.
    """

    makes_views = True  # Of host arrays, in place of slicing them on the device.

    def __init__(self, tile: float = 0) -> None:
        self.nodes: list[Node] = []
        self.overwrites: dict[Value, Value] = {}
        self.makers: dict[Value, Node] = {}
        self.stack: tuple[Stack, ...] = ()
        self.remat = self.launch = 0
        self.tile = tile
        self._views: dict[Hashable, Value] = {}

    def graph(self, inputs: Sequence[Value], results: Iterable[Result | Value]) -> Graph:
        found = [each if isinstance(each, Result) else Result(each) for each in results]
        return Graph(inputs, self.nodes, found, self.overwrites).pruned()

    def append(self, node: Node) -> list[Value]:
        self.nodes.append(node)
        self.makers.update(dict.fromkeys(node.outputs, node))
        return list(node.outputs)

    def add(self, op: Op, inputs: Iterable[Value], outputs: Iterable[Value]) -> list[Value]:
        node = Node(op, tuple(inputs), tuple(outputs), self.stack, self.remat, self.launch)
        return self.append(node)

    def one(self, op: Op, inputs: Sequence[Value], shape: Shape, dtype: Any = None) -> Value:
        """Adds a node with one output, of its first input's dtype unless told."""
        home = Home.HOST if op.runs is Runs.ON_HOST else Home.TEMPORARY
        output = Value(shape, inputs[0].dtype if dtype is None else dtype, home)
        return self.add(op, inputs, [output])[0]

    def inline(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        """Adds a copy of the graph's nodes, each through `visit`. Returns its results' values."""
        known = dict(zip(graph.inputs, operands, strict=True))

        def read(value: Value) -> Value:
            if value.base is not None and value not in known:
                found = known.get(value.base, value.base)
                for step in value.path:
                    if isinstance(step, Slice):
                        found = self.window(found, step.box)
                    else:
                        assert isinstance(step, Reshape)  # Packing comes after all inlining.
                        found = self.reshaped(found, step.shape)
                known[value] = self.private(found) if value.is_private else found
            return known.get(value, value)

        outer = self.stack, self.remat
        for node in graph.nodes:
            self.stack, self.remat = node.stack, node.remat or outer[1]
            inputs, outputs = tuple(map(read, node.inputs)), []
            for value in node.outputs:
                if value in graph.overwrites:
                    old = read(graph.overwrites[value])
                    outputs.append(
                        value.like(old.home if old.home is Home.DEVICE else Home.TEMPORARY)
                    )
                    self.overwrites[outputs[-1]] = old
                else:
                    outputs.append(value.like(value.home))
            copy = Node(node.op, inputs, tuple(outputs), self.stack, self.remat, self.launch)
            known.update(zip(node.outputs, self.visit(copy), strict=True))
        self.stack, self.remat = outer
        return list(map(read, graph.result_values()))

    def visit(self, node: Node) -> Sequence[Value]:
        """A pass overrides this, to add other nodes in place of one."""
        return self.append(node)

    def view(self, value: Value, step: Slice | Reshape) -> Value:
        """Of a host array. Equal views are one value, and so share a copy on the device."""
        path = (*value.path, step)
        if value.path and type(last := value.path[-1]) is type(step):
            if isinstance(step, Slice) and isinstance(last, Slice):
                step = Slice(boxes.absolute(step.box, last.box))
            path = (*value.path[:-1], step)
        if path == (Reshape(value.root.shape),):
            return value.root
        shape = boxes.shape_of(step.box) if isinstance(step, Slice) else step.shape
        view = Value(shape, value.dtype, value.root.home, base=value.root, path=path)
        return self._views.setdefault((value.root, path), view)

    def downloaded(self, value: Value) -> Value:
        """As a host array."""
        if not value.is_on_host and (value, None) not in self._views:
            self._views[value, None] = self.one(
                ops.host_op("download", np.array), [value], value.shape
            )
        return self._views.get((value, None), value)

    def private(self, value: Value) -> Value:
        """The same data, in a device buffer that nothing else uses."""
        if value.home is Home.LITERAL:
            value = Value(value.shape, value.dtype, Home.HOST, value.constant)
        if not value.is_on_host:
            return self.one(ops.COPY, [value], value.shape)
        return Value(value.shape, value.dtype, Home.HOST, None, value.root, value.path, True)

    def window(self, value: Value, box: Box, depth: int = 0) -> Value:
        if (shape := boxes.shape_of(box)) == value.shape:
            return value
        if not (value.is_on_host and self.makes_views):
            if max(value.shape) >= ops.LONG_AXIS:
                return self.one(ops.far_window(box), [value], shape)
            return self.one(ops.window(shape, box), [value, *ops.starts_of(box)], shape)
        join = self.makers.get(value)
        parts = [
            (part, boxes.relative(common, place))
            for place, part in (ops.lasting_parts(join) if join and depth < _DEEPEST_JOIN else ())
            if (common := boxes.overlap(place, box)) is not None
        ]
        if join is None or not 0 < len(parts) <= _MOST_PARTS:
            return self.view(value, Slice(box))
        # So a part that is still on the device needs no trip to the host.
        windows = [self.window(*each, depth + 1) for each in parts]
        is_small = sum(each.nbytes for each in windows) <= self.tile
        return self.concatenate(windows, join.op.params["joined_axis"], on_host=not is_small)

    def reshape(self, value: Value, shape: Shape) -> Value:
        """A whole host array is reshaped on the device, where its other users share its copy."""
        if shape == value.shape:
            return value
        if value.base is not None:
            return self.view(value, Reshape(shape))
        return self.one(ops.reshape(shape), [value], shape)

    def reshaped(self, value: Value, shape: Shape) -> Value:
        """As a view, of any host array."""
        if value.is_on_host and shape != value.shape:
            return self.view(value, Reshape(shape))
        return self.reshape(value, shape)

    def transposed(self, value: Value, order: Shape) -> Value:
        if order == tuple(range(len(order))):
            return value
        return self.one(ops.transpose(order), [value], tuple(value.shape[axis] for axis in order))

    def concatenate(self, values: Sequence[Value], axis: int, *, on_host: bool = False) -> Value:
        if len(values) == 1:
            return values[0]
        shape = boxes.resized(values[0].shape, axis, sum(value.shape[axis] for value in values))
        return self.one((ops.join if on_host else ops.concatenate)(axis), values, shape)

    def spread(self, value: Value, shape: Shape, axes: Shape = ()) -> Value:
        """Broadcasts. `axes` are the places of the value's own axes in `shape`."""
        return self.one(ops.broadcast(shape, axes), [value], shape)

    def zeros(self, like: Value) -> Value:
        return self.one(ops.zeros(like.shape, like.dtype), [], like.shape, like.dtype)

    def converted(self, value: Value, dtype: Any) -> Value:
        if value.dtype == dtype:
            return value
        return self.one(ops.convert(dtype), [value], value.shape, dtype)

    def updated(self, value: Value, part: Value, starts: Sequence[Value]) -> Value:
        return self.one(ops.UPDATE, [value, part, *starts], value.shape)

    def affine(self, number: Value, factor: int, offset: int = 0, dtype: Any = np.int32) -> Value:
        """`number * factor + offset`."""
        number = self.converted(number, np.dtype(dtype))
        for op, operand, identity in ((ops.MULTIPLY, factor, 1), (ops.ADD, offset, 0)):
            if operand != identity:
                wrapped = np.asarray(operand).astype(dtype)
                number = self.one(op, [number, ops.literal(wrapped, dtype)], ())
        return number
