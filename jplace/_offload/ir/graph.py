"""The data model of all passes: values, the nodes that compute them, loops, and graphs.

Nothing here changes once it is made: a pass gives a new graph.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np

from jplace._backend.jax.arrays import is_key
from jplace._backend.jax.frames import Stack
from jplace._offload.ir import text
from jplace._offload.ir.allocator import rounded
from jplace._offload.ir.boxes import Box, Shape, whole


class Home(enum.Enum):
    """Where a value is when the plan is not using it."""

    TEMPORARY = enum.auto()  # Computed on the device, within the budget.
    HOST = enum.auto()
    STABLE = enum.auto()  # On the host, and the same in the next run, so it may stay resident.
    DEVICE = enum.auto()  # On the place and outside the room: the caller's, or an outer loop's.
    EITHER = enum.auto()  # A small argument, which may be the last call's result.
    LITERAL = enum.auto()  # A scalar that is compiled in.

    __hash__ = object.__hash__  # Enum's own is Python code, and each call hashes one per array.


class Slice(NamedTuple):
    box: Box


class Reshape(NamedTuple):
    shape: Shape


class Pack(NamedTuple):
    """Values of under eight bits as a flat array of bytes."""

    bits: int


ViewStep: TypeAlias = Slice | Reshape | Pack


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Value:
    """An array. One with a `base` is a view of that host array, reached by `path`."""

    shape: Shape
    dtype: Any
    home: Home = Home.TEMPORARY
    constant: Any = None  # The data of a literal, or of an array that the function closes over.
    base: "Value | None" = None
    path: tuple[ViewStep, ...] = ()
    is_private: bool = False  # A view with a device copy of its own, which may be overwritten.
    nbytes: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "nbytes", math.prod(self.shape) * self.dtype.itemsize)

    def __repr__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    def like(self, home: Home = Home.TEMPORARY) -> "Value":
        """Another value of this type."""
        return Value(self.shape, self.dtype, home)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def root(self) -> "Value":
        return self.base or self

    @property
    def is_on_host(self) -> bool:
        return self.home is Home.HOST or self.home is Home.STABLE

    @property
    def device_bytes(self) -> int:
        """The bytes of the budget that it takes while it is on the device."""
        if self.home is Home.DEVICE or self.home is Home.LITERAL:
            return 0
        return rounded(self.nbytes)

    @property
    def region(self) -> Box:
        """The part of the root that it lies in."""
        first = self.path[0] if self.path else None
        return first.box if isinstance(first, Slice) else whole(self.root.shape)


def device_bytes_of(values: Iterable[Value]) -> int:
    return sum(value.device_bytes for value in values)


def stored_type(shape: Shape, dtype: Any) -> tuple[Shape, np.dtype]:
    """Outside a compiled program, a PRNG key is its raw data."""
    return ((*shape, *_key_shape(dtype)), np.dtype(np.uint32)) if is_key(dtype) else (shape, dtype)


@functools.cache
def _key_shape(dtype: Any) -> Shape:
    shape: Shape = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype)).shape
    return shape


class Rows(NamedTuple):
    """Where in an array each trip of a loop reads or writes. The body's value gives how many rows.

    Rows that are read outside the array hold anything.
    """

    axis: int
    stride: int
    offset: int = 0

    def start(self, trip: int) -> int:
        return trip * self.stride + self.offset


@dataclasses.dataclass(frozen=True, eq=False)
class Loop:
    """Tiles, a scan, a while loop or a branch.

    A body takes the node's inputs and then the trip's number, and gives the node's outputs. An
    input is sliced, carried or else whole. An output is stacked, or else the last trip's.
    """

    bodies: tuple["Graph", ...]  # A second one is for the highest trip, if its rows differ.
    trips: int | None  # None: for as long as any element of the first carried value is true.
    carries: Mapping[int, int] = dataclasses.field(default_factory=dict)  # Input by output.
    slices: Mapping[int, Rows] = dataclasses.field(default_factory=dict)
    stacks: Mapping[int, Rows] = dataclasses.field(default_factory=dict)
    reverse: bool = False
    picks: bool = False  # It has one trip, and its first input is the number of the body.
    unroll: int = 1  # The user's wish to XLA.
    most_trips: int | None = None  # Of a while loop, if that is known.

    def order(self) -> range:
        assert self.trips is not None
        return range(self.trips)[:: -1 if self.reverse else 1]

    def counts(self) -> list[int]:
        """How often each body runs. A while loop counts as its most trips, or else as one."""
        return [(self.trips or self.most_trips or 1) + 1 - len(self.bodies), 1][: len(self.bodies)]

    def body_number(self, trip: int) -> int:
        return len(self.bodies) - 1 if trip + 1 == self.trips else 0

    @functools.cached_property
    def largest_bytes(self) -> int:
        """Of the values that its bodies compute, at any depth."""
        nodes = [node for body in self.bodies for node in body.nodes]
        inner = (node.op.loop.largest_bytes for node in nodes if node.op.loop)
        return max((*inner, *(x.nbytes for node in nodes for x in node.outputs)), default=0)


class Runs(enum.Enum):
    ON_DEVICE = enum.auto()
    ON_HOST = enum.auto()  # Only ever moves data, with NumPy.
    BY_TRIPS = enum.auto()  # A loop whose trips the host launches. Its bodies have own plans.


class Op(NamedTuple):
    """What a node does. Ops with equal keys compute the same."""

    name: str
    apply: Callable[..., Sequence[Any]]
    key: Hashable
    params: Mapping[str, Any]
    runs: Runs = Runs.ON_DEVICE
    has_effects: bool = False
    loop: Loop | None = None


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Node:
    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    stack: tuple[Stack, ...] = ()  # Its own, then those of the calls around it.
    remat: int = 0  # The recomputation of `jax.checkpoint` that it is part of, if not 0.
    launch: int = 0  # If not 0, it runs with the other nodes of that number: an unrolled trip.

    @property
    def loop(self) -> Loop:
        assert self.op.loop is not None
        return self.op.loop

    def on(self, inputs: Iterable[Value], outputs: Iterable[Value] | None = None) -> "Node":
        made = self.outputs if outputs is None else tuple(outputs)
        return Node(self.op, tuple(inputs), made, self.stack, self.remat, self.launch)


@dataclasses.dataclass(frozen=True, eq=False)
class Result:
    """An output. One on the host may be written part by part."""

    value: Value
    on_device: bool = False
    donor: Value | None = None  # The donated input that it replaces.
    prefers_device: bool = False  # It replaces an array on the place.
    pieces: Sequence[tuple[Box, Value]] = ()

    @property
    def parts(self) -> Sequence[tuple[Box, Value]]:
        return self.pieces or [(whole(self.value.shape), self.value)]


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """`nodes` are in an order in which they can run."""

    inputs: Sequence[Value]
    nodes: Sequence[Node]
    results: Sequence[Result]
    # For each value that takes over another's device buffer, that other.
    overwrites: Mapping[Value, Value] = dataclasses.field(default_factory=dict)

    def __repr__(self) -> str:
        return text.of_graph(self)

    def result_values(self) -> list[Value]:
        return [value for result in self.results for _, value in result.parts]

    def pruned(self) -> "Graph":
        """Without the nodes that neither a result nor an effect needs."""
        needed, nodes = {value.root for value in self.result_values()}, []
        for node in reversed(self.nodes):
            if node.op.has_effects or not needed.isdisjoint(node.outputs):
                nodes.append(node)
                needed.update(value.root for value in node.inputs)
        made = (value for node in nodes for value in node.outputs if value in self.overwrites)
        return Graph(self.inputs, nodes[::-1], self.results, {x: self.overwrites[x] for x in made})

    def giving(self, values: Iterable[Value]) -> list[Result]:
        """Its results, with other values."""
        pairs = zip(self.results, values, strict=True)
        return [dataclasses.replace(result, value=value) for result, value in pairs]

    def giving_only(self, values: Iterable[Value]) -> "Graph":
        """With those results, and the nodes that they and the effects need."""
        return dataclasses.replace(self, results=list(map(Result, values))).pruned()

    def renamed(self, new: Mapping[Value, Value]) -> "Graph":
        """With other values in place of some that have no views."""

        def named(values: Iterable[Value]) -> list[Value]:
            return [new.get(value, value) for value in values]

        nodes = [node.on(named(node.inputs), named(node.outputs)) for node in self.nodes]
        overwrites = zip(named(self.overwrites), named(self.overwrites.values()), strict=True)
        results = self.giving(named(self.result_values()))
        return Graph(named(self.inputs), nodes, results, dict(overwrites))
