"""Decides how many of its devices a call uses, and whether its state stays on them."""

import collections
from collections.abc import Collection, Mapping

from jplace._offload.ir.allocator import rounded
from jplace._offload.ir.graph import Graph, Home, Value
from jplace._offload.passes.devices.assign import assign
from jplace._offload.passes.devices.split import Split, split

_ROOMY = 0.5  # Of the first devices' room. With fewer weights than that, the others stay unused.
_FULL = 0.9  # The most of a device's room that state may take.
_SLIGHT = 1 / 16  # Of the largest room. A device with less would shrink the tiles of all.


def sources(graph: Graph) -> set[Value]:
    """The arguments and constants that it uses."""
    read = {x.root for node in graph.nodes for x in node.inputs}.union(graph.result_values())
    return read.difference(*(node.outputs for node in graph.nodes))


def _weight_bytes(graph: Graph, state: Collection[Value]) -> int:
    return sum(x.nbytes for x in sources(graph) if x.home is Home.STABLE or x in state)


def rooms_to_use(
    graph: Graph, placed: Mapping[Value, int], rooms: Mapping[int, int], state: Collection[Value]
) -> dict[int, int]:
    found, nbytes = dict[int, int](), _weight_bytes(graph, state)
    for device, room in working(rooms, placed).items():
        if not found or nbytes > _ROOMY * sum(found.values()):
            found[device] = room
    return {n: room for n, room in rooms.items() if n in (0, *found) or n in placed.values()}


def working(rooms: Mapping[int, int], placed: Mapping[Value, int]) -> dict[int, int]:
    """The devices that compute. One with hardly any room only gives arguments and takes results."""
    held: collections.Counter[int] = collections.Counter()
    for value, device in placed.items():
        held[device] += value.nbytes
    least = _SLIGHT * max(rooms.values())
    return {n: room for n, room in rooms.items() if room + held[n] >= least}


def state_devices(
    graph: Graph, placed: Mapping[Value, int], rooms: Mapping[int, int], state: Collection[Value]
) -> dict[Value, int] | None:
    """Where each array of the state should stay between calls. None unless all the weights fit."""
    if len(rooms) < 2 or not state or _weight_bytes(graph, state) > _FULL * sum(rooms.values()):
        return None
    computing = working(rooms, placed)
    devices = assign(graph, placed, computing, state)
    found = {value: devices.get(value, min(computing)) for value in state}
    taken: collections.Counter[int] = collections.Counter()
    for value, device in found.items():
        taken[device] += rounded(value.nbytes)
    return found if all(taken[n] <= _FULL * room for n, room in rooms.items()) else None


def over(graph: Graph, rooms: Mapping[int, int], placed: Mapping[Value, int]) -> Split:
    """For a graph that has its loops."""
    if len(rooms) == 1:
        return Split({0: graph}, [(0, n) for n in range(len(graph.results))])
    return split(graph, assign(graph, placed, working(rooms, placed)))
