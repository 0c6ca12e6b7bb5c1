"""The minimum cut of a directed graph."""

import collections
import math
from collections.abc import Iterable
from typing import TypeAlias

import numpy as np

from jplace._base.lifetime.threads import import_off_main_thread

Edge: TypeAlias = tuple[object, object, float]
SOURCE, SINK = "source", "sink"
_UNITS = 1 << 28  # SciPy's capacities have 32 bits.


def source_side(edges: Iterable[Edge], most: float) -> set[object]:
    """Of the minimum cut that is nearest the source. Some cut must cost no more than `most`."""
    import_off_main_thread("scipy.sparse.csgraph")
    from scipy import sparse  # Imported here: it would slow `import jplace`.

    numbers: dict[object, int] = collections.defaultdict(lambda: len(numbers))
    source, sink = numbers[SOURCE], numbers[SINK]
    capacities = {
        (numbers[start], numbers[end]): math.ceil(min(cost / most, 2) * _UNITS)
        for start, end, cost in edges
    }
    graph = sparse.csr_array(
        (np.fromiter(capacities.values(), np.int32), np.array(list(capacities), np.int32).T),
        shape=(len(numbers),) * 2,
    )
    spare = graph - sparse.csgraph.maximum_flow(graph, source, sink).flow
    reached = set(sparse.csgraph.breadth_first_order(spare > 0, source, return_predecessors=False))
    return {vertex for vertex, number in numbers.items() if number in reached}
