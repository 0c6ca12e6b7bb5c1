"""The default engine's cost for each empty operation, beside a thread pool and Dask."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import jplace
from benchmarks.pairs import interleave, is_installed, report

COUNT = 10_000
Workload = list[tuple[int, list[int]]]


def nothing(*_: object) -> None:
    pass


def chain(count: int) -> None:
    with jplace.create_engine() as engine:
        writes = [engine.new_variable()]
        for _ in range(count):
            engine.push(nothing, writes=writes)


def thread_pool(count: int) -> None:
    with ThreadPoolExecutor(1) as pool:
        for _ in range(count):
            pool.submit(nothing)


def random_workload(count: int) -> Workload:
    """MXNet's: each job writes one of 100 cells, and reads 2 to 19 of them."""
    rng = random.Random(0)
    return [
        (rng.randrange(100), rng.choices(range(100), k=rng.randint(2, 19))) for _ in range(count)
    ]


def on_engine(jobs: Workload) -> None:
    with jplace.create_engine() as engine:
        cells = [engine.new_variable() for _ in range(100)]
        for write, reads in jobs:
            engine.push(nothing, reads=[cells[n] for n in reads], writes=[cells[write]])


def on_dask(jobs: Workload) -> None:
    """Dask's values never change, so a job depends only on the last writers of its cells."""
    import dask.threaded

    latest = [f"cell{n}" for n in range(100)]
    graph: dict[str, object] = dict.fromkeys(latest)
    for n, (write, reads) in enumerate(jobs):
        graph[f"job{n}"] = (nothing, *{latest[cell] for cell in (write, *reads)})
        latest[write] = f"job{n}"
    dask.threaded.get(graph, latest)


def main() -> None:
    partial = functools.partial
    a, b = interleave(partial(chain, COUNT), partial(thread_pool, COUNT), rounds=21)
    work = "an empty task, in a chain of 10,000 writes to one var"
    report(work, a, "`ThreadPoolExecutor(1)`", b, at_least=1, per=COUNT)

    jobs, more_jobs = random_workload(COUNT), random_workload(10 * COUNT)
    if is_installed("dask", "the row beside Dask"):
        a, b = interleave(partial(on_engine, jobs), partial(on_dask, jobs), rounds=5)
        work = "an empty task, among 10,000 of MXNet's random workload"
        report(work, a, "`dask.threaded.get`", b, at_least=6, per=COUNT)

    for name, few, many in (
        ("in a chain of 100,000", partial(chain, COUNT), partial(chain, 10 * COUNT)),
        ("among 100,000 random ones", partial(on_engine, jobs), partial(on_engine, more_jobs)),
    ):
        a, b = interleave(many, few, rounds=7)
        each = [seconds / 10 for seconds in a]
        report(f"an empty task, {name}", each, "one of 10,000", b, at_most=1.3, per=COUNT)


if __name__ == "__main__":
    main()
