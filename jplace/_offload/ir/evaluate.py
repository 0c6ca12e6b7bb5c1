"""What a graph means: its nodes, and its loops, applied to JAX's tracers or arrays."""

import collections
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jplace._backend.jax.arrays import is_key
from jplace._offload.ir.graph import Graph, Loop, Node, Op, Runs, Value

Apply: TypeAlias = Callable[[Node, Sequence[Any]], Sequence[Any]]


def _apply(node: Node, operands: Sequence[Any]) -> Sequence[Any]:
    return node.op.apply(*operands)


def evaluate(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    arrays: Sequence[Any],
    apply: Apply = _apply,
) -> list[Any]:
    """Lets go of each array after its last use."""
    known = dict(zip(inputs, arrays, strict=True))
    uses = collections.Counter([*outputs, *(value for node in nodes for value in node.inputs)])
    for node in nodes:
        operands = [known.get(value, value.constant) for value in node.inputs]
        known.update(zip(node.outputs, apply(node, operands), strict=True))
        uses.subtract(node.inputs)
        for value in (*node.inputs, *node.outputs):
            if not uses[value]:
                known.pop(value, None)
    return [known.get(value, value.constant) for value in outputs]


def evaluate_stored(
    nodes: Sequence[Node],
    inputs: Sequence[Value],
    outputs: Sequence[Value],
    arrays: Sequence[Any],
    apply: Apply = _apply,
) -> list[Any]:
    """Takes and gives keys as their raw data."""
    typed = [
        jax.random.wrap_key_data(array, dtype=value.dtype) if is_key(value.dtype) else array
        for value, array in zip(inputs, arrays, strict=True)
    ]
    found = zip(outputs, evaluate(nodes, inputs, outputs, typed, apply), strict=True)
    return [jax.random.key_data(array) if is_key(x.dtype) else array for x, array in found]


def loop_op(loop: Loop, runs: Runs = Runs.ON_DEVICE) -> Op:
    has_effects = any(node.op.has_effects for body in loop.bodies for node in body.nodes)
    ports = (tuple(each.items()) for each in (loop.carries, loop.slices, loop.stacks))
    key = *map(_key_of, loop.bodies), loop.trips, *ports, loop.reverse, loop.picks, loop.unroll
    apply = functools.partial(run_loop, loop, _apply)
    return Op("loop", apply, _Hashed(key), {}, runs, has_effects, loop)


class _Hashed(tuple[Hashable, ...]):
    """A long key, which is hashed once."""

    @functools.cached_property
    def _hash(self) -> int:
        return tuple.__hash__(self)

    def __hash__(self) -> int:
        return self._hash


def _key_of(body: Graph) -> Hashable:
    numbers = {value: n for n, value in enumerate(body.inputs)}

    def operand(value: Value) -> Hashable:
        if value.root in numbers:
            return numbers[value.root], value.path
        return value.dtype, np.asarray(value.constant).tobytes()

    key: list[Hashable] = [(value.shape, value.dtype) for value in body.inputs]
    for node in body.nodes:
        key.append((node.op.key, *map(operand, node.inputs)))
        numbers.update({value: len(numbers) + n for n, value in enumerate(node.outputs)})
    return *key, *map(operand, body.result_values())


def run_loop(
    loop: Loop, apply: Apply, *arrays: Any, cast: Callable[[Any], Any] = lambda x: x
) -> list[Any]:
    """Within one program. Only a scan has slices and stacks there: single rows, on axis 0.

    Args:
      cast: gives a body's result the type that JAX expects of it.
    """

    def trip(body: Graph, number: Any, carried: Sequence[Any], rows: Sequence[Any] = ()) -> Any:
        given = dict(zip(loop.carries.values(), carried, strict=True))
        given.update((n, lax.expand_dims(x, [0])) for n, x in zip(loop.slices, rows, strict=True))
        operands = [*(given.get(n, array) for n, array in enumerate(arrays)), number]
        results = evaluate(body.nodes, body.inputs, body.result_values(), operands, apply)
        return list(map(cast, results))

    def step(state: Any, rows: Sequence[Any] = ()) -> Any:
        number, carried = state
        outputs = trip(loop.bodies[0], number, carried, rows)
        following = lax.add(number, np.int32(-1 if loop.reverse else 1))
        stacked = [lax.squeeze(outputs[n], [0]) for n in loop.stacks]
        return (following, [outputs[n] for n in loop.carries]), stacked

    def highest_trip(carried: Sequence[Any]) -> list[Any]:
        outputs = trip(loop.bodies[1], np.int32(regular), carried)
        return [outputs[n] for n in loop.carries]

    carried, zero = [arrays[n] for n in loop.carries.values()], np.int32(0)
    stacked: list[Any] = []
    if loop.picks:
        branches = [functools.partial(trip, body, zero) for body in loop.bodies]
        return list(lax.switch(arrays[0], branches, carried))
    if loop.trips is None:
        _, carried = lax.while_loop(
            lambda x: jnp.any(x[1][0]), lambda x: step(x)[0], (zero, carried)
        )
    else:
        regular = loop.trips + 1 - len(loop.bodies)
        carried = highest_trip(carried) if loop.bodies[1:] and loop.reverse else carried
        first, sliced = (
            np.int32(regular - 1) if loop.reverse else zero,
            [arrays[n] for n in loop.slices],
        )
        (_, carried), stacked = lax.scan(
            step, (first, carried), sliced, regular, loop.reverse, loop.unroll
        )
        carried = highest_trip(carried) if loop.bodies[1:] and not loop.reverse else carried
    outputs = dict(zip((*loop.carries, *loop.stacks), (*carried, *stacked), strict=True))
    return [outputs[n] for n in range(len(outputs))]
