import itertools
import queue
import threading

import jax
import numpy as np
import pytest

import jplace
from jplace.testing import assert_no_leak, assert_on
from tests.support import KIB, MIB, TIMEOUT, Gate, at_offset, floats, library


def prefetch_threads():
    return [t for t in threading.enumerate() if t.name == "jplace prefetch"]


@pytest.mark.parametrize("nbytes", [KIB, MIB])
def test_a_loader_may_reuse_its_buffer(other, nbytes):
    def loader():
        buffer = at_offset(floats(nbytes), 0)
        for n in range(6):
            buffer[:] = n
            yield {"x": buffer, "name": f"batch {n}"}

    batches = list(jplace.prefetch(loader(), other, size=3))
    assert_on(batches, other)
    assert [(set(b["x"].tolist()), b["name"]) for b in batches] == [
        ({n}, f"batch {n}") for n in range(6)
    ]
    assert not prefetch_threads()


def test_it_loads_size_items_ahead_and_no_more():
    asked = queue.SimpleQueue()
    with jplace.prefetch((asked.put(n) for n in itertools.count()), size=3) as items:
        assert iter(items) is items
        assert [asked.get(timeout=TIMEOUT) for _ in range(3)] == [0, 1, 2]
        assert next(items) is None
        assert asked.get(timeout=TIMEOUT) == 3
        pytest.raises(queue.Empty, asked.get, timeout=0.2)  # Closing at once would hide one more.
    assert asked.empty()
    assert list(items) == []


@pytest.mark.parametrize(
    ("third", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: 2**40, jplace.TransferError)]
)
def test_an_error_comes_at_its_item(third, error):
    items = jplace.prefetch((third() if n == 2 else n for n in range(5)), size=4)
    assert [next(items), next(items)] == [0, 1]
    with pytest.raises(error):
        next(items)
    assert list(items) == []
    assert not prefetch_threads()


def test_break_stops_the_thread_and_frees_what_was_loaded(gpu):
    with assert_no_leak(gpu):
        for batch in jplace.prefetch(itertools.repeat(floats(KIB)), gpu):
            del batch
            assert prefetch_threads()
            break
        assert not prefetch_threads()


def test_close_wakes_a_consumer_while_the_loader_is_stuck(threads, monkeypatch):
    monkeypatch.setattr("jplace._executors.prefetch._JOIN_S", 0.01)
    gate = Gate()
    items = jplace.prefetch(map(gate, range(3)))
    gate.wait_until_entered()
    consumer = threads.submit(list, items)
    items.close()
    assert consumer.result(TIMEOUT) == []
    gate.open()


def test_targets_and_settings_are_those_of_the_call(other):
    split = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    assert next(jplace.prefetch([np.ones(4)], split)).sharding == split
    assert_on(next(jplace.prefetch([np.ones(4)], jplace.PreferredMemory("pinned"))), "gpu_pinned")
    with jplace.place_guard(other), jax.enable_x64(True):
        items = jplace.prefetch([np.array(2**40)])
    (item,) = items
    assert (jplace.place_of(item), item.item()) == (other, 2**40)


def test_bad_arguments_raise_at_once():
    with pytest.raises(ValueError, match="size=0"):
        jplace.prefetch([], size=0)
    with pytest.raises(TypeError, match="iterable"):
        jplace.prefetch(list)
    with pytest.raises(jplace.PlaceError):
        jplace.prefetch([], "gpu:99")


def test_a_loader_may_donate_its_jax_array(gpu):
    def loader():
        x = jplace.put(0.0, gpu)
        for _ in range(3):
            yield (x := jax.jit(lambda x: x + 1, donate_argnums=0)(x))

    assert list(jplace.prefetch(loader(), gpu)) == [1, 2, 3]


def test_it_has_the_loaders_length_and_is_always_true():
    class Streaming:
        def __len__(self):
            raise NotImplementedError

        def __iter__(self):
            return iter("ab")

    with jplace.prefetch(range(3)) as items, jplace.prefetch([]) as none:
        assert (len(items), next(items), len(items), len(none)) == (3, 0, 3, 0)
        assert items and none
    for loader in (iter("ab"), Streaming()):
        items = jplace.prefetch(loader)
        assert items and not hasattr(items, "__len__") and not hasattr(items, "get_state")
        assert list(items) == ["a", "b"]


class Counter:
    """Its state is one dict, which it goes on changing."""

    def __init__(self, fails_at=None):
        self.state, self.fails_at, self.asked = {"next": 0}, fails_at, queue.SimpleQueue()

    def __iter__(self):
        return self

    def __next__(self):
        self.state["next"] += 1
        self.asked.put(None)
        return 2**40 if self.state["next"] == self.fails_at else self.state["next"]

    def get_state(self):
        return self.state


def test_the_state_is_that_after_the_last_item_taken():
    loader = Counter(fails_at=3)
    items = jplace.prefetch(loader, size=3)
    for _ in range(3):
        loader.asked.get(timeout=TIMEOUT)
    assert items.get_state() == {"next": 0}
    assert [(next(items), items.get_state()) for _ in range(2)] == [
        (n, {"next": n}) for n in (1, 2)
    ]
    pytest.raises(jplace.TransferError, next, items)
    assert items.get_state() == {"next": 2}


def test_a_state_that_cannot_be_had_fails_only_whoever_asks():
    loader = Counter()
    loader.get_state = lambda: 1 / 0
    with jplace.prefetch(loader) as items:
        assert next(items) == 1
        pytest.raises(ZeroDivisionError, items.get_state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("taken", [0, 3, 5])
@pytest.mark.parametrize("api", ["Dataset", "DataLoader"])
def test_grain_resumes_with_no_batch_lost_or_repeated(api, taken, gpu):
    grain = library("grain")
    if api == "Dataset":
        loader = grain.MapDataset.range(10).shuffle(seed=0).batch(2)
    else:
        sampler = grain.samplers.IndexSampler(10, shuffle=True, num_epochs=1, seed=0)
        source, batch = grain.sources.RangeDataSource(0, 10, 1), grain.transforms.Batch(2)
        loader = grain.DataLoader(data_source=source, sampler=sampler, operations=[batch])
    with jplace.prefetch(loader, gpu, size=3) as items:
        assert api == "DataLoader" or len(items) == 5
        found = list(itertools.islice(items, taken))
    resumed = iter(loader)
    resumed.set_state(items.get_state())
    found += jplace.prefetch(resumed, gpu)
    assert [x.tolist() for x in found] == [x.tolist() for x in loader]
