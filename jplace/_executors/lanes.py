"""Worker threads with a priority queue. Streams, prefetchers and engines all run on these."""

import functools
import heapq
import queue
import time
import weakref

from jplace._base.lifetime.threads import Worker


class Job:
    """One piece of work. No method may raise."""

    __slots__ = ()

    def run(self) -> None:
        raise NotImplementedError

    def cancel(self) -> None:
        """Called instead of `run`, or during it to ask for an early end; maybe more than once."""

    def is_waiting(self) -> bool:
        """Whether the running job only waits for others, so that an exit need not wait for it."""
        return False


class JobQueue:
    """Gives out higher priorities first, then lower `order`s. Safe from any thread."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Job]] = []

    def put(self, job: Job, order: int, priority: float = 0) -> None:
        heapq.heappush(self._heap, (-priority, order, job))


class Lane(JobQueue):
    """A queue with threads of its own. Its owner puts nothing in it after `stop`."""

    def __init__(self, name: str, workers: int = 1) -> None:
        super().__init__()
        self.name = name
        self.started = self.stopped = False
        self.finished = 0
        self._abandoned = False
        # True for each job. Anything else stops the workers.
        self._tokens: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._running: list[Job | None] = [None] * workers
        names = [f"{name} {n + 1}" for n in range(workers)] if workers > 1 else [name]
        self._workers = list(map(Worker, names))

    def start(self) -> None:
        """Safe to repeat. Store the lane first, so that it can be stopped after an interrupt."""
        for n, worker in enumerate(() if self.started else self._workers):
            worker.start(self, functools.partial(self._work, n))
        self.started = True

    def stop_with(self, owner: object) -> None:
        """Ends the threads, after what is queued, once `owner` has been collected."""
        self._owner = weakref.ref(owner, self._tokens.put)

    def put(self, job: Job, order: int, priority: float = 0) -> None:
        try:
            heapq.heappush(self._heap, (-priority, order, job))
        finally:  # A token too many does no harm.
            self._tokens.put(True)

    def _work(self, n: int) -> None:
        running, next_token = self._running, self._tokens.get
        while next_token() is True:
            running[n] = _TAKING
            job = running[n] = self._take()
            if job is not None:
                job.cancel() if self._abandoned else job.run()
            self.finished += 1
            job = running[n] = None  # An idle worker must not keep device memory alive.
        self._tokens.put(False)  # For the next worker.

    def _take(self) -> Job | None:
        try:
            return heapq.heappop(self._heap)[2]
        except IndexError:
            return None

    def stop(self, *, cancel: bool = False) -> None:
        """Ends the threads once the queue is empty; `cancel` empties it. Does not wait."""
        self._abandoned |= cancel
        self.stopped = True
        self._tokens.put(False)
        # Jobs stay queued until all are cancelled, so a worker finishes this after an interrupt.
        if cancel:
            for job in (*(job for *_, job in sorted(self._heap)), *filter(None, self._running)):
                job.cancel()
            self._heap.clear()

    def join(self, timeout: float | None = None) -> bool:
        """Waits for the threads to end, and says whether they have."""
        deadline = None if timeout is None else time.monotonic() + timeout
        left = (None if deadline is None else deadline - time.monotonic() for _ in self._workers)
        return all(list(map(Worker.join, self._workers, left)))

    def is_own_thread(self) -> bool:
        return any(map(Worker.is_current, self._workers))

    def has_work(self) -> bool:
        queued = bool(self._heap)  # Read first: a job leaves the queue only after _TAKING is set.
        running = [job for job in self._running if job is not None]
        if self._abandoned or (running and all(job.is_waiting() for job in running)):
            return False
        return bool(running) or queued


_TAKING = Job()
