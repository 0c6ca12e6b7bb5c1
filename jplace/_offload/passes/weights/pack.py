"""Has the device unpack host values of under eight bits, which NumPy gives a byte each."""

import functools

import jax
import numpy as np

from jplace._backend.jax.copies import is_narrow
from jplace._offload.ir import ops
from jplace._offload.ir.graph import Graph, Node, Pack, Runs, Value
from jplace._offload.passes.order import Group


def with_packed_operands(graph: Graph, groups: list[Group]) -> list[Group]:
    """So they cross the bus, and stay resident, as bytes. Each group unpacks for itself."""
    overwritten, packed = set(graph.overwrites.values()), functools.cache(_packed)

    def is_packable(value: Value) -> bool:
        is_own = value.is_private or value in overwritten
        return value.is_on_host and value.size > 1 and _is_narrow(value.dtype) and not is_own

    def unpacking(group: Group) -> Group:
        nodes: Group = []
        unpacked: dict[Value, Value] = {}
        for node in group:
            if node.op.runs is Runs.ON_DEVICE and any(map(is_packable, node.inputs)):
                for value in filter(is_packable, node.inputs):
                    if value not in unpacked:
                        op, unpacked[value] = ops.unpack(value.shape, value.dtype), value.like()
                        ends = (packed(value),), (unpacked[value],)
                        nodes.append(Node(op, *ends, node.stack, node.remat, node.launch))
                node = node.on(unpacked.get(value, value) for value in node.inputs)
            nodes.append(node)
        return nodes

    return list(map(unpacking, groups))


@functools.cache
def _is_narrow(dtype: np.dtype) -> bool:
    return isinstance(dtype, np.dtype) and is_narrow(dtype) and 8 % _bits(dtype) == 0


def _bits(dtype: np.dtype) -> int:
    return int(jax.dtypes.itemsize_bits(dtype))


def _packed(value: Value) -> Value:
    step = Pack(_bits(value.dtype))
    shape = (-(-value.size * step.bits // 8),)
    return Value(shape, np.dtype(np.uint8), value.home, base=value.root, path=(*value.path, step))
