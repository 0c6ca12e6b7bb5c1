"""The ops that passes make themselves, beside those of JAX's primitives."""

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._backend.jax import jaxprs
from jplace._offload.ir import boxes
from jplace._offload.ir.boxes import Box, Shape
from jplace._offload.ir.graph import Home, Node, Op, Runs, Value
from jplace._transfer import staging

CHOOSE, SEND, RECEIVE = "choose", "send", "receive"
LONG_AXIS = 1 << 31  # From here on, a position needs 64 bits.


def primitive_op(primitive: Any, params: Mapping[str, Any], context: Any, effects: bool) -> Op:
    key = primitive, jaxprs.params_key(primitive.name, params), context
    apply = functools.partial(jaxprs.bind, primitive, params, context)
    return Op(primitive.name, apply, key, params, has_effects=effects)


def with_params(op: Op, **changes: Any) -> Op:
    """For an op that `primitive_op` made."""
    primitive, params, context = op.apply.args  # type: ignore[attr-defined]
    return primitive_op(primitive, {**params, **changes}, context, op.has_effects)


def function_op(name: str, function: Callable[..., Any], *static: Hashable, **params: Any) -> Op:
    """An op with one output: `function(*static, *inputs)`."""
    return Op(name, lambda *inputs: [function(*static, *inputs)], (function, static), params)


def host_op(name: str, function: Callable[..., np.ndarray], *static: Any, **params: Any) -> Op:
    """`function` must not give a view of an argument, which a result may overwrite."""
    return Op(name, lambda *inputs: [function(*static, *inputs)], None, params, Runs.ON_HOST)


class Choice(NamedTuple):
    """A box of a host array, which has one row along each of `axes`, chosen at run time."""

    box: Box
    axes: Shape


def choose(choices: Sequence[Choice]) -> Op:
    """Takes a vector of all the starts, and then an array for each choice."""

    def apply(starts: np.ndarray, *arrays: np.ndarray) -> list[np.ndarray]:
        found = zip(arrays, chosen_boxes(choices, starts), strict=True)
        return [np.array(array[boxes.index(box)]) for array, box in found]

    return Op(CHOOSE, apply, None, {"choices": tuple(choices)}, Runs.ON_HOST)


def chosen_boxes(choices: Sequence[Choice], starts: np.ndarray) -> Iterator[Box]:
    each = iter(starts.tolist())
    for box, axes in choices:
        yield tuple(((at := next(each)), at + 1) if n in axes else x for n, x in enumerate(box))


def exchange() -> tuple[Op, Op]:
    """One device's program sends a value with the first, and another's gets it with the second."""
    send = Op(SEND, _by_the_interpreter, object(), {}, Runs.ON_HOST, has_effects=True)
    return send, send._replace(name=RECEIVE)


def _by_the_interpreter(*_: Any) -> NoReturn:
    raise AssertionError("Only the interpreter can run this op.")


def unpack(shape: Shape, dtype: Any) -> Op:
    return function_op("unpack", _unpack, shape, dtype)


def _unpack(shape: Shape, dtype: Any, packed: Any) -> Any:
    return lax.bitcast_convert_type(packed, dtype).reshape(-1)[: math.prod(shape)].reshape(shape)


def window(shape: Shape, box: Box | None = None) -> Op:
    """A slice. Its starts are operands, so that windows of one size can share a program."""
    return function_op("dynamic_slice", _window, shape, box=box)


def far_window(box: Box) -> Op:
    """For starts that an operand of 32 bits cannot hold."""
    starts, stops = zip(*box, strict=True)
    params = {"start_indices": starts, "limit_indices": stops, "strides": (1,) * len(box)}
    return function_op("slice", _far_window, starts, stops, **params)


def reshape(shape: Shape) -> Op:
    return function_op("reshape", _reshape, shape)


def transpose(order: Shape) -> Op:
    return function_op("transpose", _transpose, order, permutation=order)


def concatenate(axis: int) -> Op:
    return function_op("concatenate", _concatenate, axis, joined_axis=axis)


def join(axis: int) -> Op:
    """A concatenation on the host."""
    return host_op("join", _join, axis, joined_axis=axis)


def broadcast(shape: Shape, axes: Shape) -> Op:
    return function_op("broadcast_in_dim", _broadcast, shape, axes, broadcast_dimensions=axes)


def zeros(shape: Shape, dtype: Any) -> Op:
    return function_op("zeros", jnp.zeros, shape, dtype)


def convert(dtype: Any) -> Op:
    return function_op("convert_element_type", _convert, dtype)


def barrier(*, is_remats: bool = False) -> Op:
    return Op("optimization_barrier", _barrier, "barrier", {"is_remats": is_remats})


def _window(shape: Shape, array: Any, *starts: Any) -> Any:
    return lax.dynamic_slice(array, starts, shape, allow_negative_indices=False)


def _far_window(starts: Shape, stops: Shape, array: Any) -> Any:
    return lax.slice(array, starts, stops)


def _update(array: Any, part: Any, *starts: Any) -> Any:
    return lax.dynamic_update_slice(array, part, starts, allow_negative_indices=False)


def _reshape(shape: Shape, array: Any) -> Any:
    return lax.reshape(array, shape)


def _transpose(order: Shape, array: Any) -> Any:
    return lax.transpose(array, order)


def _concatenate(axis: int, *arrays: Any) -> Any:
    return lax.concatenate(arrays, axis)


def _join(axis: int, *parts: np.ndarray) -> np.ndarray:
    shape = boxes.resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return np.concatenate(parts, axis, out=staging.empty(shape, parts[0].dtype))


def _broadcast(shape: Shape, axes: Shape, array: Any) -> Any:
    return lax.broadcast_in_dim(array, shape, axes)


def _convert(dtype: Any, array: Any) -> Any:
    return lax.convert_element_type(array, dtype)


def _barrier(*arrays: Any) -> Any:
    return lax.optimization_barrier(arrays)


BOOL = np.dtype(bool)
UPDATE = function_op("dynamic_update_slice", _update)
COPY = function_op("copy", jnp.copy)
SELECT = function_op("select_n", lax.select)
ADD = function_op("add", lax.add)
MULTIPLY = function_op("mul", lax.mul)
OR = function_op("or", lax.bitwise_or)
EQUAL = function_op("eq", lax.eq)


def nearest_rows(axis: int, start: int, length: int, array: np.ndarray) -> np.ndarray:
    """Rows that may lie outside the array."""
    return np.take(array, np.arange(start, start + length), axis, mode="clip")


def literal(number: Any, dtype: Any = np.int32) -> Value:
    return Value((), np.dtype(dtype), Home.LITERAL, np.asarray(number, dtype))


def starts_of(box: Box) -> list[Value]:
    return [literal(start) for start, _ in box]


def fixed_box(shape: Shape, sizes: Shape, starts: Sequence[Value]) -> Box | None:
    """Of a dynamic slice or update whose starts are literals. XLA clamps them."""
    if any(start.home is not Home.LITERAL for start in starts):
        return None
    axes = zip(starts, sizes, shape, strict=True)
    clamped = [min(max(int(start.constant), 0), length - size) for start, size, length in axes]
    return tuple((start, start + size) for start, size in zip(clamped, sizes, strict=True))


def is_barrier(node: Node) -> bool:
    return node.op.apply is _barrier


def window_box(node: Node) -> Box | None:
    """What a node reads, if it is a slice at a fixed place."""
    return node.op.params.get("box")


def lasting_parts(node: Node) -> list[tuple[Box, Value]]:
    """Those of a join on the host, if they can be read later too: none may be overwritten."""
    is_lasting = all(value.home is not Home.DEVICE for value in node.inputs)
    return joined_parts(node) if node.op.runs is Runs.ON_HOST and is_lasting else []


def joined_parts(node: Node) -> list[tuple[Box, Value]]:
    """The inputs with their places in the output, if the node is a concatenation."""
    if (axis := node.op.params.get("joined_axis")) is None:
        return []
    shape, start = node.outputs[0].shape, 0
    return [
        (boxes.along(shape, axis, start, start := start + x.shape[axis]), x) for x in node.inputs
    ]
