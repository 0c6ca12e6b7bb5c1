"""Moves into a loop the linear work that shrinks a large sum over its trips.

The gradient of a large value that a scan closes over is such a sum. Each trip then shrinks its own
term, and the sum never exists.
"""

import collections
import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp

from jplace._offload.ir import ops
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Home, Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.passes.recompute.choice import round_trip_seconds
from jplace._offload.passes.trim import trim
from jplace._offload.rules.index import accumulator
from jplace._offload.rules.table import Trait, has, is_repeatable, rule_of
from jplace._offload.timing.work import added_seconds


class _Shrinking(NamedTuple):
    """From a loop's output to values that are not large."""

    nodes: dict[Node, range]  # Each with the operands in which it is linear.
    ends: list[Value]
    factors: list[Node]  # The makers of its other operands, where those come after the loop.


def shrink_sums(graph: Graph, limits: Limits) -> Graph:
    for position, node in enumerate(graph.nodes):
        loop = node.op.loop
        if loop is None or loop.picks:
            continue
        do_all_fit = sum(limits.bytes_to_hold(node.outputs[n]) for n in loop.carries) <= limits.kept
        for n in loop.carries:
            total = node.outputs[n]
            if not limits.is_large(total) or (do_all_fit and limits.can_hold(total)):
                continue
            if _is_sum(node, n) and (found := _shrinking(graph, position, total, limits)):
                return shrink_sums(trim(_moved(graph, position, n, found)), limits)
    return graph


def _is_sum(node: Node, output: int) -> bool:
    """Whether each trip only adds to that carried value."""
    (body,) = node.loop.bodies
    value, results = body.inputs[node.loop.carries[output]], body.result_values()
    uses = collections.Counter([*results, *(x for each in body.nodes for x in each.inputs)])
    for each in body.nodes:
        if value in each.inputs:
            if uses[value] > 1 or not has(each, Trait.ADDS):
                return False
            (value,) = each.outputs
    is_float = jnp.issubdtype(value.dtype, jnp.inexact)
    return is_float and value is results[output] and uses[value] == 1


def _shrinking(graph: Graph, position: int, total: Value, limits: Limits) -> _Shrinking | None:
    """None if a large value on the way has another kind of use, or the copies would be faster."""
    large, found = {total}, _Shrinking({}, [], [])
    waiting, needed = set(graph.nodes[position].outputs), set[Value]()
    later = graph.nodes[position + 1 :]
    for node in later:
        if terms := {n for n, value in enumerate(node.inputs) if value in large}:
            groups = (range(len(node.inputs))[each] for each in rule_of(node).linear)
            if (group := next((each for each in groups if terms <= set(each)), None)) is None:
                return None
            (output,) = node.outputs
            factors = {value for n, value in enumerate(node.inputs) if n not in group}
            if not waiting.isdisjoint(factors) or not jnp.issubdtype(output.dtype, jnp.inexact):
                return None
            found.nodes[node] = group
            needed |= factors
            (large.add if limits.is_large(output) else found.ends.append)(output)
        if not (waiting.isdisjoint(x.root for x in node.inputs) and is_repeatable(node)):
            waiting.update(node.outputs)
    for node in reversed(later):
        if not needed.isdisjoint(node.outputs):
            found.factors.insert(0, node)
            needed.update(node.inputs)
    seconds = sum(added_seconds(node, limits.hardware) for node in found.nodes)
    is_faster = seconds < total.nbytes * round_trip_seconds(limits)
    is_smaller = 0 < 2 * sum(value.nbytes for value in found.ends) < total.nbytes
    return found if is_faster and is_smaller and large.isdisjoint(graph.result_values()) else None


def _moved(graph: Graph, position: int, output: int, shrinking: _Shrinking) -> Graph:
    """The old nodes still shrink the sum's first value, and whatever else they add to it."""
    node, to = graph.nodes[position], Builder()
    to.nodes = [*graph.nodes[:position], *shrinking.factors]
    to.stack, to.remat = node.stack, node.remat
    sums = _add_loop(to, node, output, shrinking)
    known = {node.outputs[output]: node.inputs[node.loop.carries[output]]}
    for each in graph.nodes[position + 1 :]:
        if each not in shrinking.factors:
            to.append(each.on(known.get(value, value) for value in each.inputs))
        for end in filter(sums.__contains__, each.outputs):
            terms = [to.converted(end, sums[end].dtype), sums[end]]
            known[end] = to.converted(to.one(ops.ADD, terms, end.shape), end.dtype)
    return to.graph(graph.inputs, graph.giving(known.get(x, x) for x in graph.result_values()))


def _add_loop(to: Builder, node: Node, output: int, shrinking: _Shrinking) -> dict[Value, Value]:
    """Returns the sum of the trips' terms, for each of the ends."""
    loop, (body,), inner = node.loop, node.loop.bodies, Builder()
    given = (x for each, at in shrinking.nodes.items() for x in _without(each.inputs, at))
    factors = {value: value.like() for value in given if value.home is not Home.LITERAL}
    totals = list(map(accumulator, shrinking.ends))
    *operands, number = body.inputs
    inputs, position = [*operands, *totals, *factors.values(), number], loop.carries[output]
    inner.stack, operands[position] = node.stack, inner.zeros(operands[position])
    results = inner.inline(body, [*operands, number])
    terms = {node.outputs[output]: results[output]}
    for each, group in shrinking.nodes.items():
        inner.stack = each.stack
        own = [
            (terms.get(value) or inner.zeros(value)) if n in group else factors.get(value, value)
            for n, value in enumerate(each.inputs)
        ]
        (terms[each.outputs[0]],) = inner.add(each.op, own, [each.outputs[0].like()])
    for end, total in zip(shrinking.ends, totals, strict=True):
        term = inner.converted(terms[end], total.dtype)
        results.append(inner.one(ops.ADD, [total, term], total.shape))
    carries = {len(node.outputs) + n: len(node.inputs) + n for n in range(len(totals))}
    loop = dataclasses.replace(
        loop, bodies=(inner.graph(inputs, results),), carries={**loop.carries, **carries}
    )
    sums = [total.like() for total in totals]
    to.add(loop_op(loop), [*node.inputs, *map(to.zeros, totals), *factors], [*node.outputs, *sums])
    return dict(zip(shrinking.ends, sums, strict=True))


def _without(values: Sequence[Value], positions: range) -> list[Value]:
    return [value for n, value in enumerate(values) if n not in positions]
