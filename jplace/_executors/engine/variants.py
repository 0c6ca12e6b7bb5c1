"""The three engines, which differ only in where a ready operation runs."""

import heapq
import inspect
from collections.abc import Callable

from jplace._backend.jax import thread_state
from jplace._base.errors import SettingsError
from jplace._base.sizes import parse_count
from jplace._executors.engine.engine import Engine
from jplace._executors.engine.operation import Operation
from jplace._executors.lanes import JobQueue
from jplace._executors.pool import DeviceContextPool
from jplace._place.current import current_place, is_accelerator
from jplace._place.place import Place
from jplace._settings.state import value_of
from jplace._settings.table import parse_engine_type

_MOST_WORKERS = 256


def _workers(count: int, what: str) -> int:
    return parse_count(count, what, most=_MOST_WORKERS)


class _InlineQueue(JobQueue):
    """A queue without workers: the calling thread runs it, one operation at a time."""

    def __init__(self) -> None:
        super().__init__()
        self._is_running = False
        # Stays set through an interrupt, so that the next caller resumes the operation.
        self._current: Operation | None = None

    def run(self) -> None:
        # The loop also runs what other threads queued while this one was running an operation.
        while (op := self._run_next()) is not None:
            op.scheduler.pass_on_interrupt(op)

    def _run_next(self) -> Operation | None:
        # No call comes between the test and the assignments, so no other thread can run there.
        if self._is_running or not (self._current or self._heap):
            return None
        op: Operation = self._current or self._heap[0][2]  # type: ignore[assignment]
        try:
            self._is_running = True
            if self._current is None:
                self._current = op
                heapq.heappop(self._heap)
            with thread_state.applied(op.state):
                op.run_or_resume()
            self._current = None
        finally:
            op.scheduler.inside.operation = None
            self._is_running = False
        return op


class NaiveEngine(Engine):
    """No threads: an operation runs on the thread that makes it ready. For debugging.

    Args:
      max_pending: a push from outside waits while this many are pending. None is unbounded.

    Raises:
      SettingsError: for a count that is no whole number above 0.
    """

    def __init__(self, *, max_pending: int | None = 1024) -> None:
        self._queue = _InlineQueue()
        super().__init__(max_pending)

    def _inline_runner(self) -> Callable[[], None]:
        return self._queue.run

    def _lane_for(self, place: Place, role: str) -> JobQueue:
        return self._queue


class ThreadedEnginePooled(Engine):
    """One set of workers for all devices, one for copies and one for prioritized operations.

    Args:
      max_pending: a push from outside waits while this many are pending. None is unbounded.
      workers, copy_workers, priority_workers: the threads of each set.

    Raises:
      SettingsError: for a count that is no whole number above 0.
    """

    def __init__(
        self,
        *,
        max_pending: int | None = 1024,
        workers: int = 16,
        copy_workers: int = 1,
        priority_workers: int = 2,
    ) -> None:
        self._workers = {
            "compute": _workers(workers, "workers"),
            "copy": _workers(copy_workers, "copy_workers"),
            "priority": _workers(priority_workers, "priority_workers"),
        }
        super().__init__(max_pending)

    def _lane_for(self, place: Place, role: str) -> JobQueue:
        return self._lane(role, self._workers[role])


class ThreadedEnginePerDevice(Engine):
    """A compute, a copy and a priority lane for each device of the shared context pool.

    A lane's threads start with its first operation.

    Args:
      max_pending: a push from outside waits while this many are pending. None is unbounded.
      cpu_workers, gpu_workers: the threads of a CPU's compute lane, and of any accelerator's.
      copy_workers, priority_workers: those of each device's other two lanes.

    Raises:
      SettingsError: for a count that is no whole number above 0.
    """

    def __init__(
        self,
        *,
        max_pending: int | None = 1024,
        cpu_workers: int = 1,
        gpu_workers: int = 2,
        copy_workers: int = 2,
        priority_workers: int = 2,
    ) -> None:
        self._cpu_workers = _workers(cpu_workers, "cpu_workers")
        self._workers = {
            "compute": _workers(gpu_workers, "gpu_workers"),
            "copy": _workers(copy_workers, "copy_workers"),
            "priority": _workers(priority_workers, "priority_workers"),
        }
        super().__init__(max_pending)
        self._pool = DeviceContextPool.instance()

    def _lane_for(self, place: Place, role: str) -> JobQueue:
        self._pool._require(place)
        on_cpu = role == "compute" and not is_accelerator(place)
        return self._lane(f"{place} {role}", self._cpu_workers if on_cpu else self._workers[role])

    def _tidying_place(self) -> Place:
        place = current_place()
        return place if self._pool._serves(place) else self._pool._places[0]


_ENGINES: dict[str, Callable[..., Engine]] = {
    "naive": NaiveEngine,
    "pooled": ThreadedEnginePooled,
    "per_device": ThreadedEnginePerDevice,
}


def create_engine(
    kind: str | None = None, max_pending: int | None = 1024, **workers: int
) -> Engine:
    """Makes a dependency engine.

    Args:
      kind: "naive", "pooled" or "per_device". None is the `engine_type` setting.
      max_pending: a push from outside waits while this many are pending. None is unbounded.
      **workers: the worker counts that the engine's class takes.

    Returns:
      An `Engine`. Use it in a `with`, or close it.

    Raises:
      SettingsError: for an unknown kind, or a bad count.

    Example:
      >>> with jplace.create_engine() as engine:
      ...     doubled = engine.compute(jnp.multiply, np.ones(2), 2, place="gpu:0")
      ...     print(engine.wait_for_var(engine.compute(jnp.sum, doubled, place="cpu")))
      4.0
    """
    name = value_of("engine_type") if kind is None else parse_engine_type(kind, "kind")
    make = _ENGINES[name]
    known = [each for each in inspect.signature(make).parameters if each.endswith("workers")]
    if unknown := workers.keys() - known:
        raise SettingsError(
            f"The {name} engine takes no {min(unknown)}. It takes {known or 'no worker counts'}."
        )
    return make(max_pending=max_pending, **workers)
