"""Runs the nodes that need no device."""

import collections
from collections.abc import Hashable, Sequence

from jplace._offload.ir import ops
from jplace._offload.ir.graph import Node, Slice
from jplace._offload.runtime.host_arrays import HostArray


def run(
    node: Node, arrays: Sequence[HostArray], sent: dict[Hashable, HostArray]
) -> list[HostArray]:
    """`sent` has the values that are on their way from one device to another."""
    match node.op.name:
        case ops.SEND:
            sent[node.op.key] = arrays[0]
            return []
        case ops.RECEIVE:
            return [sent.pop(node.op.key)]
        case ops.CHOOSE:
            return _chosen(node, *arrays)
    return list(map(HostArray, node.op.apply(*(array.numpy() for array in arrays))))


def _chosen(node: Node, starts: HostArray, *tables: HostArray) -> list[HostArray]:
    """Views, by which the device's copies are found. A table that may be overwritten is copied."""
    found = zip(tables, ops.chosen_boxes(node.op.params["choices"], starts.numpy()), strict=True)
    views = [table.view((Slice(box),)) for table, box in found]
    counts = collections.Counter(view.piece for view in views)
    return [
        x.chosen(counts[x.piece] - 1) if x.is_argument else HostArray(x.numpy().copy())
        for x in views
    ]
