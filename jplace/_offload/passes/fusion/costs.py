"""What a choice costs, as the bytes that the bus would move in the same time."""

import math
from collections.abc import Callable, Mapping

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Node, Value
from jplace._offload.ir.limits import Limits
from jplace._offload.rules.table import Trait, has, is_repeatable
from jplace._offload.timing import work

# A value that the device can hold may yet be spilled, but computing it again is often in vain.
_HELD_SHARE, _HELD_FLOPS_WEIGHT = 1.25, 16
# Each repeated node lengthens the compilation. Past the free ones, it costs a share of the room,
# or of the operands if those are larger.
_FREE_NODES, _SHARE_OF_A_NODE = 32, 1 / 16
_NODES_OF_A_JOIN = 16  # Its parts, such as the edge that a roll wraps, take loops of their own.


def of_device_traffic(nbytes: float, limits: Limits) -> float:
    """Of reading or writing that much of the device's memory."""
    hardware = limits.hardware
    return nbytes / hardware.memory_bytes_per_second * hardware.to_device_bytes_per_second


def of_arithmetic(node: Node, limits: Limits) -> float:
    hardware = limits.hardware
    return work.arithmetic_seconds(node, hardware) * hardware.to_device_bytes_per_second


def of_launching(node: Node, limits: Limits) -> float:
    """Of a loop's kernels, beside their work."""
    hardware = limits.hardware
    seconds = work.work_of([node], node.outputs, hardware).kernels * hardware.launch_seconds
    return seconds * hardware.to_device_bytes_per_second


def of_storing(value: Value, limits: Limits) -> float:
    """Until one later use."""
    share = _HELD_SHARE if limits.can_hold(value) else 2
    return value.nbytes * share * limits.cost_of_spilling(value)


def of_recomputing(
    value: Value,
    makers: Mapping[Value, Node],
    of_leaf: Callable[[Value], float | None],
    limits: Limits,
) -> float:
    """It stops counting once storing is cheaper.

    Args:
      of_leaf: what it costs to have an operand at hand; None for one to compute again too.
    """
    most, weight = of_storing(value, limits), _HELD_FLOPS_WEIGHT if limits.can_hold(value) else 1
    computing, operands, count = of_device_traffic(value.nbytes, limits), 0.0, 0
    cost, todo, seen = computing, [makers[value]], set[Value]()
    while todo and cost <= most:
        node = todo.pop()
        if node.op.loop is not None and not (limits.cuts_batches and is_repeatable(node)):
            return math.inf
        count += _NODES_OF_A_JOIN if ops.joined_parts(node) else 1
        computing += of_arithmetic(node, limits) * (1 if has(node, Trait.CHEAP) else weight)
        for operand in dict.fromkeys(x for x in node.inputs if x not in seen):
            seen.add(operand)
            if (leaf := of_leaf(operand)) is None:
                todo.append(makers[operand])
            operands += leaf or 0
        compiling = max(0, count - _FREE_NODES) * _SHARE_OF_A_NODE * max(limits.room, operands)
        cost = computing + operands + compiling
    return cost
