"""Runs a program. The host queues kernels one step ahead, and copies as far as the plan says.

Queued work keeps its inputs, so a step's memory is free only once the host has seen it end.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

import jax
import numpy as np

from jplace._backend.jax.arrays import raw
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.graph import Home, Result, Runs, Value, stored_type
from jplace._offload.ir.program import Program, Step
from jplace._offload.progress import Progress
from jplace._offload.runtime import host_ops, host_results, trips
from jplace._offload.runtime.host_arrays import Array, HostArray
from jplace._offload.runtime.mover import Mover
from jplace._transfer import parallel
from jplace._weights.copies import Piece

Launch: TypeAlias = Callable[[Step, list[jax.Array]], Sequence[jax.Array]]


def launch_compiled(step: Step, arrays: list[jax.Array]) -> Sequence[jax.Array]:
    return step.executable.run(*arrays)  # type: ignore[no-any-return]


@dataclasses.dataclass
class CallState:
    """What the runs of one call on one device share."""

    mover: Mover
    constant: Callable[[Value], Array]
    # Ends a donated host input's life, and gives its buffer if that may be overwritten.
    reclaim: Callable[[Value], np.ndarray | None]
    progress: Progress
    launch: Launch = launch_compiled
    # What one device's program has sent to another's, by the exchange's key.
    sent: dict[Hashable, HostArray] = dataclasses.field(default_factory=dict)


class Run:
    def __init__(
        self,
        program: Program,
        inputs: Iterable[tuple[Value, Array]],
        call: CallState,
        resident: Mapping[Value, jax.Array],
        destinations: Mapping[int, np.ndarray] = {},
    ) -> None:
        """
        Args:
          resident: the inputs that an earlier run has left on the device.
          destinations: the buffers for some of the results on the host, by number.
        """
        self._program, self._call, self._mover = program, call, call.mover
        self._residents = set(program.residents)
        self._device = dict(resident)
        self._host: dict[Value, HostArray] = {}
        self._results = dict(destinations)
        self._running: Step | None = None
        # The steps whose downloads and writes are still to be finished.
        self._leaving: collections.deque[tuple[Step, dict[Value, jax.Array]]] = collections.deque()
        # Values that were already on the device, and must not be dropped.
        self._placed = set(resident)
        self._sent_ahead: set[Value] = set()
        self._counted: dict[Value, int] = {}  # In the meter.
        self.give(inputs)

    def give(self, inputs: Iterable[tuple[Value, Array]]) -> None:
        for value, array in inputs:
            self._set(value, array)

    def _set(self, value: Value, array: Array) -> None:
        if isinstance(array, HostArray):
            self._host[value] = array
        else:
            self._device[value] = array
            if value.home is Home.EITHER:
                self._placed.add(value)

    def on_host(self, value: Value) -> HostArray:
        if (root := value.root) not in self._host:
            if root.home is Home.LITERAL:
                return HostArray(root.constant)
            array = self._device[root] if root in self._device else self._call.constant(root)
            if not isinstance(array, HostArray):  # The caller's, so nothing has downloaded it.
                return self._mover.finish_download(raw(array), is_kept=True)
            self._host[root] = array
        return self._host[root].view(value.path)

    def _on_device(self, value: Value) -> jax.Array:
        if value not in self._device:
            self._device[value] = self._call.constant(value)  # type: ignore[assignment]
        return self._device[value]

    def results(self) -> list[Array]:
        self._queue(self._call.progress.track("Running", self._program.steps))
        self.finish()
        return self.collect()

    def in_turns(self) -> Iterator[Hashable]:
        """Runs all steps. While another device has yet to send a value, it yields its key."""
        for step in self._call.progress.track("Running", self._program.steps):
            op = step.nodes[0].op if step.nodes else None
            while op is not None and op.name == ops.RECEIVE and op.key not in self._call.sent:
                yield op.key
            self._queue([step])
        self.finish()

    def send_ahead(self, inputs: Container[Value]) -> None:
        """Queues the first step's copies of those inputs, before the others are given."""
        self._load(ahead := [x for x in self._program.steps[0].loads if x.root in inputs])
        self._sent_ahead.update(ahead)

    def queue(self) -> dict[int, jax.Array]:
        """Leaves the last step running. Returns the results on the device, which may be pending."""
        self._queue(self._program.steps[:-1])
        results = self._program.graph.results
        found = {n: self._on_device(x.value) for n, x in enumerate(results) if x.on_device}
        for number, array in found.items():
            self._free_donor(results[number], array)
        return found

    def _queue(self, steps: Iterable[Step]) -> None:
        for step in steps:
            if not step.overlaps:
                self._retire()
            self._land(step.lag)
            self._load(
                [x for x in step.loads if x not in self._sent_ahead]
                if self._sent_ahead
                else step.loads
            )
            self._sent_ahead.clear()
            self._leaving.append((step, self._start(step)))
            self._retire()
            self._running = step

    def _load(self, values: list[Value]) -> None:
        if not values:
            return
        holdings = self._mover.holdings
        streamed, staying, chosen = (list[tuple[Value, HostArray]]() for _ in range(3))
        for value in values:
            if value in self._placed:
                continue
            array, copy = self.on_host(value), None
            if value in self._residents:
                copy, missing = holdings.resident(value, array.piece), staying
            elif value.is_private or value in self._program.overwritten:
                missing = streamed
            elif array.repeats is None:
                copy, missing = holdings.shared(array.piece), streamed
            else:
                missing = chosen
            if copy is None:
                missing.append((value, array))
            else:
                self._device[value] = copy
        copies = self._mover.upload(staying, pins=False)
        for (value, array), copy in zip(staying, copies, strict=True):
            self._device[value] = array.copies.resident[array.path] = copy
        for (value, _), copy in zip(streamed, self._mover.upload(streamed), strict=True):
            self._device[value] = copy
        self._count(value for value, _ in streamed)
        if chosen:
            self._load_chosen(chosen)

    def _load_chosen(self, arrays: list[tuple[Value, HostArray]]) -> None:
        holdings = self._mover.holdings
        missing: dict[Piece, list[tuple[Value, HostArray]]] = collections.defaultdict(list)
        for value, array in arrays:
            copy = None
            if array.piece not in missing:
                copy = holdings.choose(array.piece, value.device_bytes, array.repeats or 0)
            if copy is None:
                missing[array.piece].append((value, array))
            else:
                self._device[value] = copy
        copies = self._mover.upload([same[0] for same in missing.values()])
        for (piece, same), copy in zip(missing.items(), copies, strict=True):
            value, array = same[0]
            later_uses = max(0, (array.repeats or 0) + 1 - len(same))
            holdings.chosen.offer(piece, copy, value.device_bytes, later_uses)
            self._device.update((each, copy) for each, _ in same)
            self._count([] if piece in holdings.chosen.kept else [value])

    def _count(self, values: Iterable[Value]) -> None:
        for value in values:
            self._counted[value] = value.device_bytes
            self._mover.meter.in_use_bytes += value.device_bytes

    def _discount(self, values: Iterable[Value]) -> None:
        self._mover.meter.in_use_bytes -= sum(self._counted.pop(value, 0) for value in values)

    def _start(self, step: Step) -> dict[Value, jax.Array]:
        """Returns the downloads that it has begun."""
        self._discount(step.donated.values())
        self._count(step.device_outputs)
        meter, chosen = self._mover.meter, self._mover.holdings.chosen
        temporary_bytes = step.executable.temporary_bytes if step.executable else 0
        meter.peak_bytes = max(
            meter.peak_bytes, meter.in_use_bytes + chosen.nbytes + temporary_bytes
        )
        if step.runs is Runs.ON_DEVICE:
            self._mover.before_kernel()
            outputs = self._call.launch(step, list(map(self._on_device, step.inputs)))
            self._device.update(zip(step.outputs, outputs, strict=True))
        elif step.runs is Runs.BY_TRIPS:
            for value, array in zip(step.outputs, self._run_loop(step), strict=True):
                self._set(value, array)
        else:
            for node in step.nodes:
                made = host_ops.run(node, list(map(self.on_host, node.inputs)), self._call.sent)
                self._host.update(zip(node.outputs, made, strict=True))
        leaving = step.downloads()
        started = self._mover.start_download([self._device[value] for value in leaving])
        return dict(zip(leaving, started, strict=True))

    def finish(self) -> None:
        """Waits for the step that is running, and for all downloads."""
        self._retire()
        self._land(0)
        self._discount(list(self._counted))

    def _retire(self) -> None:
        """Waits for the step that is running. A download keeps its own array."""
        if (step := self._running) is None:
            return
        self._running = None
        if step.runs is Runs.ON_DEVICE:
            self._wait_for(step)
        for value in step.drops:
            if value not in self._placed:
                del self._device[value]
        self._discount(step.drops)

    def _land(self, lag: int) -> None:
        """Finishes the downloads of all but the last `lag` steps."""
        while len(self._leaving) > lag:
            self._write(*self._leaving.popleft())

    def _write(self, step: Step, downloads: Mapping[Value, jax.Array]) -> None:
        arrived = {
            value: self._mover.finish_download(array, is_kept=value in step.spills)
            for value, array in downloads.items()
        }
        self._host.update((value, arrived[value]) for value in step.spills)
        parallel.copy_all(
            [
                (self._result(n)[boxes.index(box)], (arrived.get(x) or self.on_host(x)).numpy())
                for x, n, box in step.writes
            ]
        )
        for value in step.forgets:
            self._host.pop(value, None)

    def _wait_for(self, step: Step) -> None:
        """Waits for `step`; for all queued kernels if its outputs were donated to the next step."""
        outputs = (self._device[value] for value in step.outputs)
        if (output := next((x for x in outputs if not x.is_deleted()), None)) is not None:
            output.block_until_ready()
        else:
            self._mover.wait_for_kernels()
        if step.has_effects:
            jax.effects_barrier()

    def _result(self, number: int) -> np.ndarray:
        if number not in self._results:
            result = self._program.graph.results[number]
            donor = result.donor if result.donor in self._program.reusable else None
            data = None if donor is None else self._call.reclaim(donor)
            if data is None:
                data = host_results.aligned(*stored_type(result.value.shape, result.value.dtype))
            self._results[number] = data
        return self._results[number]

    def collect(self) -> list[Array]:
        """Once it has finished."""
        found: list[Array] = []
        results = self._program.graph.results
        for number, result in enumerate(results):
            if result.on_device:
                found.append(self._on_device(result.parts[0][1]).block_until_ready())
            elif number in self._results:
                found.append(HostArray(self._results[number]))
            else:  # The result is its donated input, unchanged.
                found.append(self.on_host(result.parts[0][1]))
        # Free the donated device inputs, and upload the results that could not overwrite theirs.
        returning = []
        for number, result in enumerate(results):
            if result.donor is not None and result.donor.home is Home.DEVICE:
                self._free_donor(result, found[number])
                if not result.on_device:
                    returning.append(number)
        self._device.clear()
        sent = self._mover.upload([(results[n].value, found[n]) for n in returning])  # type: ignore[misc]
        for number, array in zip(returning, jax.block_until_ready(sent), strict=True):
            found[number] = array
        return found

    def _free_donor(self, result: Result, array: Array) -> None:
        if result.donor is not None and (old := self._device[result.donor]) is not array:
            old.delete()

    def _run_loop(self, step: Step) -> list[Array]:
        (node,) = step.nodes
        operands = [
            self._on_device(value) if inner.home is Home.DEVICE else self.on_host(value)
            for value, inner in zip(node.inputs, step.bodies[0].graph.inputs, strict=False)
        ]
        stacks = {value: self._result(n) for value, n in step.destinations.items()}
        start = functools.partial(Run, call=self._call, resident={})
        return trips.Trips(step, operands, stacks, start, self._mover).run()
