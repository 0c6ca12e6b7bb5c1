"""Launches a loop's trips from the host, each as a run of a body's program."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jplace._offload.ir import boxes, ops
from jplace._offload.ir.boxes import Box
from jplace._offload.ir.graph import Rows, Slice, Value, stored_type
from jplace._offload.ir.program import Program, Step
from jplace._offload.runtime import host_results
from jplace._offload.runtime.host_arrays import Array, HostArray
from jplace._offload.runtime.mover import Mover


class Trips:
    """
    Args:
      stacks: the buffers for those stacked outputs that are results.
      start: makes the `Run` of a body, from its inputs and the destinations of its results.
    """

    def __init__(
        self,
        step: Step,
        operands: Sequence[Array],
        stacks: Mapping[Value, np.ndarray],
        start: Callable[..., Any],
        mover: Mover,
    ) -> None:
        (self._node,), self._step = step.nodes, step
        self._loop, self._operands = self._node.loop, list(operands)
        self._start, self._mover = start, mover
        self._stacks = {
            n: stacks[x] if x in stacks else host_results.aligned(*stored_type(x.shape, x.dtype))
            for n, x in enumerate(self._node.outputs)
            if n in self._loop.stacks
        }

    def run(self) -> list[Array]:
        loop, bodies = self._loop, self._step.bodies
        if loop.picks:
            self._operands = [x.chosen() if isinstance(x, HostArray) else x for x in self._operands]
            return self._one(bodies[int(self._read(self._operands[0]))], 0)
        if loop.trips is None:
            trips = itertools.takewhile(self._goes_on, itertools.count())
            self._with_residents(self._in_turn, bodies[0], trips)
        else:
            launch = self._overlapping if self._step.is_pipelined else self._in_turn
            for number, same in itertools.groupby(loop.order(), loop.body_number):
                self._with_residents(launch, bodies[number], same)
        found: dict[int, Array] = {n: self._operands[at] for n, at in loop.carries.items()}
        found |= {n: HostArray(stack) for n, stack in self._stacks.items()}
        return [found[n] for n in range(len(found))]

    def _with_residents(
        self, launch: Callable[..., None], body: Program, trips: Iterator[int]
    ) -> None:
        self._mover.meter.in_use_bytes += body.resident_bytes
        launch(body, trips)
        self._mover.holdings.release(body.residents)
        self._mover.meter.in_use_bytes -= body.resident_bytes

    def _goes_on(self, _: int) -> bool:
        return bool(self._read(self._operands[self._loop.carries[0]]).any())

    def _read(self, array: Array) -> np.ndarray:
        if not isinstance(array, HostArray):
            array = self._mover.finish_download(array, is_kept=True)
        return array.numpy()

    def _one(self, body: Program, trip: int) -> list[Array]:
        run = self._sliced(body, trip)
        run.give(self._others(body))
        outputs: list[Array] = run.results()
        return outputs

    def _in_turn(self, body: Program, trips: Iterator[int]) -> None:
        for trip in trips:
            self._carry(self._one(body, trip))

    def _overlapping(self, body: Program, trips: Iterator[int]) -> None:
        """A copy waits for the kernels before it, so the next trip's are queued first."""
        slices = {body.graph.inputs[n] for n in self._loop.slices}
        ending, current = None, self._sliced(body, next(trips))
        current.send_ahead(slices)
        while current is not None:
            trip = next(trips, None)
            following = None if trip is None else self._sliced(body, trip)
            if following is not None:
                following.send_ahead(slices)
            current.give(self._others(body))
            self._carry(current.queue())
            if ending is not None:
                ending.finish()
            ending, current = current, following
        assert ending is not None
        ending.finish()

    def _carry(self, outputs: Mapping[int, Array] | Sequence[Array]) -> None:
        for n, position in self._loop.carries.items():
            self._operands[position] = outputs[n]

    def _others(self, body: Program) -> Iterator[tuple[Value, Array]]:
        for n, operand in enumerate(self._operands):
            if n not in self._loop.slices:
                yield body.graph.inputs[n], operand

    def _sliced(self, body: Program, trip: int) -> Any:
        """The trip's run, with its slices and its number."""
        *inputs, number = body.graph.inputs
        given = [(number, HostArray(np.asarray(trip, number.dtype)))]
        for n, rows in self._loop.slices.items():
            array, whole = self._operands[n], self._node.inputs[n].shape[rows.axis]
            assert isinstance(array, HostArray)
            start, stop = (box := _box(inputs[n], rows, trip))[rows.axis]
            if start >= 0 and stop <= whole:
                given.append((inputs[n], array.view((Slice(box),))))
            else:
                edge = ops.nearest_rows(rows.axis, start, stop - start, array.numpy())
                given.append((inputs[n], HostArray(edge)))
        destinations = {
            n: self._stacks[n][boxes.index(_box(body.graph.results[n].value, rows, trip))]
            for n, rows in self._loop.stacks.items()
        }
        return self._start(body, given, destinations=destinations)


def _box(part: Value, rows: Rows, trip: int) -> Box:
    start = rows.start(trip)
    return boxes.along(part.shape, rows.axis, start, start + part.shape[rows.axis])
