"""In one program, XLA would merge a recomputation with the first computation, or run it early."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax

from jplace._offload.ir import ops
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Home, Value
from jplace._offload.ir.limits import Limits


def keep_repeats_apart(graph: Graph, limits: Limits) -> Graph:
    """Each recomputation takes its operands through a barrier, with the latest other value."""
    to, remats = Builder(), {x: node.remat for node in graph.nodes for x in node.outputs}
    hidden: dict[tuple[int, Value], Value] = {}
    latest: list[Value] = []

    def hide(value: Value) -> Value:
        if limits.platform == "cpu" and latest and _is_computed_float(value):
            return to.one(_AFTER, [value, *latest], value.shape)
        operands = [value, *latest]
        return to.add(ops.barrier(), operands, (x.like(x.home) for x in operands))[0]

    for node in graph.nodes:
        if not node.remat or node.op.loop or ops.is_barrier(node):
            to.append(node)
            latest = list(filter(_is_computed_float, node.outputs))[:1] or latest
            continue
        to.stack = node.stack
        for value in node.inputs:
            is_outer = value.home is not Home.LITERAL and remats.get(value) != node.remat
            if is_outer and value.nbytes and (node.remat, value) not in hidden:
                hidden[node.remat, value] = hide(value)
        to.append(node.on(hidden.get((node.remat, x), x) for x in node.inputs))
    return dataclasses.replace(graph, nodes=to.nodes)


def _is_computed_float(value: Value) -> bool:
    is_float = bool(jnp.issubdtype(value.dtype, jnp.floating))
    return is_float and value.home is Home.TEMPORARY and value.size > 1


def _after(array: Any, other: Any) -> Any:
    """`array`, by a test that XLA does not know to hold. JAX 0.10's CPU compiler drops barriers."""
    one = other[(0,) * other.ndim]
    return lax.select((one == one) | (one != one), array, lax.full_like(array, 0))


_AFTER = ops.function_op("after", _after)
