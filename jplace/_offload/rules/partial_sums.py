"""A loop that sums over an axis in its body, as a scan's gradient does over the batch.

A tile of the axis then gives *partial sums*. They add up to the loop's outputs if the body only
passes them through linear ops, and if only one tile gets the other terms that it adds to them.
"""

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import lax

from jplace._offload.ir.graph import Graph, Loop, Node, Value
from jplace._offload.rules.index import Index

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Lowering

LinearOf: TypeAlias = Callable[[Node], Sequence[slice]]  # As in `Rule.linear`.


def is_sum(linear_of: LinearOf, node: Node, index: Index) -> bool:
    """Whether the node adds up what each tile of that index gives."""
    is_folded = bool(index.state) and not (index.outputs or index.carries)
    is_cut = not any(index.shifts(node, n) for n in index.inputs)
    return is_folded and is_cut and _is_float(node.outputs[0]) and bool(linear_of(node))


class PartialSums(NamedTuple):
    outputs: frozenset[int] = frozenset()
    # The other terms that are added to them, each as a node and its operand's position.
    terms: frozenset[tuple[Node, int]] = frozenset()


def find(
    linear_of: LinearOf, loop: Loop, body: Graph, cut: Collection[Node], sums: Collection[Node]
) -> PartialSums | None:
    """None if the body needs a whole sum.

    Args:
      cut: the nodes that the axis runs through, the `sums` among them.
    """
    outputs: set[int] = set()
    while True:
        partial = {body.inputs[loop.carries[n]] for n in outputs if n in loop.carries}
        for node in body.nodes:
            if node in sums or not partial.isdisjoint(node.inputs):
                partial.update(node.outputs)
        if (more := {n for n, x in enumerate(body.result_values()) if x in partial}) == outputs:
            break
        outputs = more
    terms: set[tuple[Node, int]] = set()
    for node in body.nodes:
        if own := {n for n, value in enumerate(node.inputs) if value in partial}:
            linear = [slice(1)] if node.op.name == "convert_element_type" else linear_of(node)
            groups = (set(range(len(node.inputs))[each]) for each in linear)
            group = next((each for each in groups if own <= each), None)
            if group is None or node in cut or not _is_float(node.outputs[0]):
                return None
            terms.update((node, n) for n in group - own)
    return PartialSums(frozenset(outputs), frozenset(terms))


def _is_float(value: Value) -> bool:
    return bool(jnp.issubdtype(value.dtype, jnp.inexact))


def once(to: "Lowering", value: Value, start: Value) -> Value:
    """The value in the tile that starts the axis, and zeros in the others."""

    def masked(array: Any, start: Any) -> list[Any]:
        return [lax.select(start == 0, array, jnp.zeros_like(array))]

    return to.call(masked, value, start)[0]
