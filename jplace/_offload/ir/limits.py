"""What steers the passes, and how they say that it is too little."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jplace._memory import origins
from jplace._offload.ir.allocator import EXACT, Allocator
from jplace._offload.ir.graph import Home, Node, Value
from jplace._offload.timing.hardware import Hardware

# What one launch works on, in tiles. The rest is for the next launch, copies and residents.
TILES_IN_A_LAUNCH = 2.5
KEPT = 0.6  # The most of the room that a loop holds. The rest is for its trips.
# With no host, what does not fit ends in a refusal. It costs so many trips there, and not
# infinitely many, so that the refusal is of the plan that comes nearest.
NO_HOST = 1024


class Limits(NamedTuple):
    """Sizes are in bytes."""

    room: int  # For the whole plan.
    tile: float  # A larger array is cut into tiles. Infinite if all is to run as one program.
    kept: float  # For what stays on the device during a loop, and for results that stay there.
    hardware: Hardware
    allocator: Allocator = EXACT
    platform: str | None = "cpu"  # None if the program is lowered for several.
    tiles_placed: bool = False  # Whether arrays that are on the place already are cut too.
    compiles_loops: bool = True  # Otherwise the host launches each trip, step by step.
    recomputes: bool = False  # Whether values with far users are computed again there.
    # For the loops of a source line, if XLA found one too large: the share of a block to take.
    shares: Mapping[str | None, float] = {}
    depth: int = 0  # Of loops around the graph.
    spreads: bool = False  # Whether the graph will be split among several devices.
    has_host: bool = True  # False inside a caller's program, where all stays on the device.
    stores_large: bool = True  # With no host, whether a large value may wait for a later loop.
    # Whether a gradient's scans are cut along the batch, in place of keeping fewer of their states.
    cuts_batches: bool = False

    @property
    def is_whole(self) -> bool:
        return self.tile == math.inf

    def for_one_program(self) -> "Limits":
        together = self.allocator._replace(is_together=True)
        return self._replace(tile=math.inf, kept=math.inf, allocator=together)

    def share_of(self, node: Node) -> float:
        return self.shares.get(origins.label(*node.stack), 1) if self.shares else 1

    def is_large(self, value: Value) -> bool:
        return value.nbytes > self.tile and (self.tiles_placed or value.home is not Home.DEVICE)

    def bytes_to_hold(self, value: Value) -> int:
        return self.allocator.padded(value.device_bytes)

    def can_hold(self, value: Value) -> bool:
        """Whether it may be on the device whole, with room left for what uses it."""
        return value.nbytes <= self.tile or self.bytes_to_hold(value) <= self.most_to_hold

    def cost_of_spilling(self, value: Value) -> float:
        """As a multiple of a trip to the host."""
        has_room = self.can_hold(value) if self.stores_large else not self.is_large(value)
        return 1 if self.has_host or has_room else NO_HOST

    @property
    def most_to_hold(self) -> float:
        return self.kept * 2 / 3

    def beside(self, held_bytes: int) -> "Limits":
        """For the body of a loop that holds that much."""
        room = self.room - held_bytes
        inner = self._replace(depth=self.depth + 1, spreads=False, cuts_batches=False)
        return inner._replace(room=room, kept=min(self.kept, KEPT * room))


class TooSmallError(Exception):
    """A node cannot run within the room."""

    def __init__(self, node: Node | None, needed: int) -> None:
        super().__init__(needed)
        self.node = node
        self.needed = needed
