import contextlib
import itertools
import random
import threading

import jax
import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

import jplace
from jplace import OffloadStore, OutOfMemoryError
from jplace.testing import assert_no_leak, assert_on
from tests.processes import script
from tests.support import KIB, MIB, TIMEOUT, Gate, floats, room_for, slow


@pytest.fixture
def make(gpu):
    """Makes a store of `count` entries of 1 KiB, each filled with its name."""
    with contextlib.ExitStack() as stack:

        def make(count, room, **options):
            store = stack.enter_context(OffloadStore(gpu, room * KIB, **options))
            store.update({n: floats(KIB, n) for n in range(count)})
            return store

        yield make


def use(store, *names):
    with store.resident(*names) as value:
        return jplace.to_numpy(value, copy=True)


def test_it_is_a_mapping_that_moves_nothing(make, gpu):
    with assert_no_leak(gpu):
        store = make(3, 2)
        source = {"w": floats(KIB // 2), "n": 3, "label": "text"}
        store["layer"] = source
        source["w"][:] = 0
        del store[0]
        assert (list(store), len(store), 1 in store, store.get(0)) == (
            [1, 2, "layer"],
            3,
            True,
            None,
        )
        assert_on(store["layer"], "gpu_pinned")
        assert np.asarray(store["layer"]["w"]).all() and store["layer"]["label"] == "text"
    assert list(vars(store.stats()).values()) == [0, 0, 2 * KIB + KIB // 2 + 4, 0, 0, 0, 0]
    assert store == store != make(0, 1) != make(0, 1) and store in {store}
    assert jax.tree.leaves(store) == [store]


def test_the_three_tiers(make, gpu, tmp_path):
    np.save(tmp_path / "disk.npy", floats(KIB, 7))
    store = make(3, 3, host_budget="2KiB")
    store["disk"] = [np.load(tmp_path / "disk.npy", mmap_mode="r")[:64]]
    store["writable"] = writable = np.load(tmp_path / "disk.npy", mmap_mode="c")
    writable[:] = 0
    store["mixed"] = (jplace.put(jax.random.key(1), gpu), 2.0)
    assert [str(jplace.place_of(store[n])) for n in range(3)] == ["gpu_pinned", "gpu_pinned", "cpu"]
    assert isinstance(store["disk"][0], np.memmap) and not store[2].flags.writeable
    assert store.stats().host_bytes == 4 * KIB + 12
    assert [use(store, n)[0] for n in (0, 2, "writable")] + [use(store, "disk")[0][0]] == [
        0,
        2,
        7,
        7,
    ]
    with store.resident("mixed") as (key, two):
        assert key == jax.random.key(1) and two.weak_type
    store[1] = floats(KIB)
    del store[0]
    store[3] = floats(KIB)
    assert_on([store[1], store[3]], "gpu_pinned")
    with jplace.memory_limit("gpu_pinned", 0):
        assert_on(make(1, 1)[0], "cpu")


def test_resident_and_its_statistics(make, gpu):
    store = make(3, 2)
    with store.resident(0, 1, 0) as (a, b, again):
        assert_on([a, b], gpu)
        assert (a[0], b[0], again is a) == (0, 1, True)
    assert [use(store, n)[0] for n in (1, 2)] == [1, 2]
    assert list(vars(store.stats()).values()) == [2 * KIB, 2 * KIB, 3 * KIB, 3 * KIB, 1, 3, 1]
    assert (a[0], b[0]) == (0, 1)  # Evicted, but not deleted.


def test_bad_input_changes_nothing(make, gpu):
    store = make(3, 2)
    store["layer"] = floats(2 * KIB)
    use(store, 0, 1)
    before = store.stats(), list(store)
    for budget in (0, "lots", None):
        with pytest.raises(ValueError, match="budget="):
            OffloadStore(gpu, budget)
    with pytest.raises(jplace.PlaceError):
        OffloadStore("gpu_pinned", 1)

    def loader():
        yield "new", floats(KIB)
        raise OSError("halfway")

    for error, message, call in (
        (
            OutOfMemoryError,
            "'big' takes 3.0 KiB.*Split",
            lambda: store.update(ok=1, big=floats(3 * KIB)),
        ),
        (jplace.TransferError, "wrap", lambda: store.update({0: np.array(2**40)})),
        (OSError, "halfway", lambda: store.update(loader())),
        (KeyError, "Did you mean 'layer'", lambda: use(store, 2, "layr")),
        (KeyError, "no entry 9", lambda: store.stream([0, 9])),
        (TypeError, "list of names", lambda: store.stream("layer")),
        (OutOfMemoryError, "never fit", lambda: use(store, 0, 1, 2)),
        (OutOfMemoryError, "2 with 'layer'.*neighbours", store.stream),
        (jplace.TransferError, "under jit", jax.jit(lambda: use(store, 2))),
        (jplace.TransferError, "under jit", jax.jit(store.stream)),
    ):
        with pytest.raises(error, match=message):
            call()
    assert (store.stats(), list(store)) == before
    with store.resident(0), pytest.raises(OutOfMemoryError, match="own leases"):
        use(store, "layer")
    assert store.stats().evictions == 0


def test_gradients_pass_through_a_stream(make):
    store = make(4, 2)
    assert jax.grad(lambda x: sum((x * w).mean() for w in store.stream()))(1.0) == 6


def test_a_stream_loads_ahead_and_gives_its_lease_back(make, gpu, transfers):
    store, loads = make(4, 2), threading.Semaphore(0)
    transfers.before = loads.release
    stream = store.stream([3, 1, 1, 0])
    assert next(stream)[0] == 3
    assert loads.acquire(timeout=TIMEOUT) and loads.acquire(timeout=TIMEOUT)
    assert [next(stream)[0], next(stream)[0]] == [1, 1]
    stream.close()
    assert [x[0] for x in use(store, 2, 3)] == [2, 3]
    assert list(store.stream([])) == []


def test_a_stream_may_be_closed_by_another_thread(make, threads):
    store = make(2, 2)
    stream = store.stream()
    pending = slow(next(stream))
    threads.submit(stream.close).result(TIMEOUT)
    assert pending.is_ready()


@pytest.mark.parametrize("streamed", [True, False])
def test_nine_of_ten_layers_move_at_most_four_a_pass(make, streamed):
    store = make(10, 9)
    for turn in range(25):
        before = store.stats().transferred_bytes
        values = store.stream() if streamed else (use(store, n) for n in store)
        assert [w[0] for w in values] == list(range(10))
        assert store.stats().transferred_bytes - before <= (4 if turn else 10) * KIB
    assert store.stats().peak_resident_bytes == 9 * KIB


def test_eviction_follows_a_new_working_set_and_keeps_a_hot_entry(make):
    store = make(30, 4)
    for n in [0, 1, 2, 3] * 3 + [4, 5, 6] * 3:
        use(store, n)
    misses = store.stats().misses
    for n in [4, 5, 6] * 3 + [n for cold in range(10, 30) for n in (4, cold)]:
        use(store, n)
    assert store.stats().misses - misses <= 21


def test_bytes_are_reused_only_after_the_work_that_uses_them(make, threads):
    store = make(2, 1)
    with store.resident(0) as w:
        slow(w).block_until_ready()
        pending = slow(slow(slow(w)))
    assert threads.submit(lambda: (use(store, 1)[0], pending.is_ready())).result() == (1, True)


def test_the_process_grows_by_the_budget_not_the_model():
    script(
        """
        import psutil
        from tests.support import slow
        jplace.configure(virtual_gpus=1)
        size = 16 << 20
        store = jplace.OffloadStore("gpu:0", budget=4 * size)
        store.update((n, np.full(size // 4, n, np.float32)) for n in range(40))
        step = jax.jit(lambda x, w: slow(x) + w.max())
        x = step(jplace.put(np.float32(0)), jplace.copy(store[0])).block_until_ready()
        jplace.synchronize(), jplace.empty_cache()
        rss = lambda: psutil.Process().memory_info().rss
        before, most = rss(), 0
        for w in store.stream():
            x = step(x, w)
            most = max(most, rss() - before)
        assert x == sum(range(40))
        assert 3 * size < most < 6 * size, most / size
        """
    )


def test_threads_share_one_transfer(make, threads, transfers):
    store = make(1, 1)
    transfers.before = gate = Gate()
    first = threads.submit(use, store, 0)
    gate.wait_until_entered()
    others = [threads.submit(use, store, 0) for _ in range(3)]
    assert store.stats().resident_bytes == KIB  # In flight.
    gate.open()
    assert [each.result(TIMEOUT)[0] for each in (first, *others)] == [0] * 4
    assert (store.stats().transferred_bytes, store.stats().hits) == (KIB, 3)


def test_deleting_during_a_transfer_returns_its_budget(make, threads, transfers, gpu):
    store = make(2, 1)
    transfers.before = gate = Gate()
    fetching = threads.submit(lambda: (use(store, 1), jplace.synchronize(gpu))[0])
    gate.wait_until_entered()
    del store[1]
    gate.open()
    assert fetching.result(TIMEOUT)[0] == 1
    assert store.stats().resident_bytes == 0


def test_a_request_waits_for_another_threads_lease(make, threads):
    store = make(2, 1)
    with store.resident(0):
        waiting = threads.submit(use, store, 1)
        with pytest.raises(TimeoutError):
            waiting.result(0.05)
    assert waiting.result(TIMEOUT)[0] == 1
    with store.resident(0) as w:
        waiting = threads.submit(use, store, 1)
        store.close()
        assert isinstance(waiting.exception(TIMEOUT), jplace.EngineError) and w[0] == 0


def test_two_threads_that_block_each_other_do_not_hang(make, threads):
    store, barrier = make(4, 2), threading.Barrier(2, timeout=TIMEOUT)

    def nested(n):
        with store.resident(n):
            barrier.wait()
            return use(store, n + 2)

    errors = [f.exception(TIMEOUT) for f in [threads.submit(nested, n) for n in range(2)]]
    assert {type(error) for error in errors} == {OutOfMemoryError, type(None)}


def test_a_failed_transfer_loses_nothing(make, gpu):
    store = make(3, 3)
    with room_for(gpu, KIB), pytest.raises(OutOfMemoryError, match="memory_limit"):
        use(store, 0, 1, 2)
    assert store.stats().resident_bytes == KIB
    assert [x[0] for x in use(store, 0, 1, 2)] == [0, 1, 2]


@pytest.mark.parametrize("place", ["gpu:0", "cpu"])
def test_a_donated_entry_loads_again(place):
    with OffloadStore(place, "1MiB") as store:
        store["w"] = jplace.put(floats(MIB), place)
        for _ in range(2):
            with store.resident("w") as w:
                assert jax.jit(lambda x: x + 1, donate_argnums=0)(w)[0] == 2
            assert w.is_deleted()


def test_replacing_a_leased_entry_leaves_the_lease_valid(make, gpu):
    with assert_no_leak(gpu):
        store = make(1, 2)
        with store.resident(0) as old:
            store[0] = floats(KIB, 5)
            assert (old[0], use(store, 0)[0], store.stats().resident_bytes) == (0, 5, 2 * KIB)
        del old
        store.close()
    assert (len(store), store.stats().resident_bytes, store.stats().host_bytes) == (0, 0, 0)
    with pytest.raises(jplace.EngineError, match="closed"):
        store[0] = 1


NAMES = st.integers(0, 5)


@settings(max_examples=40, stateful_step_count=40)
class StoreMachine(stateful.RuleBasedStateMachine):
    BUDGET = 6 * KIB

    def __init__(self):
        super().__init__()
        self.store = OffloadStore("gpu:0", self.BUDGET, host_budget="5KiB")
        self.model, self.leases, self.values = {}, [], itertools.count()

    @stateful.rule(name=NAMES, kib=st.integers(0, 3))
    def assign(self, name, kib):
        self.store[name] = self.model[name] = floats(kib * KIB, next(self.values))

    @stateful.rule(name=NAMES)
    def remove(self, name):
        assert (self.store.pop(name, None) is None) == (self.model.pop(name, None) is None)

    @stateful.rule(name=NAMES)
    def lease(self, name):
        if name in self.model:
            lease = self.store.resident(name)
            fits = self.leased_bytes_with(self.model[name]) <= self.BUDGET
            with contextlib.nullcontext() if fits else pytest.raises(OutOfMemoryError):
                self.leases.append((lease, lease.__enter__(), self.model[name]))

    def leased_bytes_with(self, *more):
        held = [expected for *_, expected in self.leases]
        return sum({id(array): array.nbytes for array in (*held, *more)}.values())

    @stateful.precondition(lambda self: self.leases)
    @stateful.rule(position=st.integers(0, 9))
    def release(self, position):
        self.leases.pop(position % len(self.leases))[0].__exit__(None, None, None)

    @stateful.precondition(lambda self: not self.leases)
    @stateful.rule(names=st.lists(NAMES), taken=st.integers(0, 6), donate=st.booleans())
    def stream(self, names, taken, donate):
        names = [name for name in names if name in self.model]
        with contextlib.closing(self.store.stream(names)) as stream:
            for name, value in zip(names[:taken], stream, strict=False):
                np.testing.assert_array_equal(value, self.model[name])
                if donate:
                    value.delete()

    @stateful.invariant()
    def agrees_with_the_model(self):
        stats = self.store.stats()
        assert (
            self.leased_bytes_with()
            <= stats.resident_bytes
            <= stats.peak_resident_bytes
            <= self.BUDGET
        )
        assert stats.host_bytes == sum(array.nbytes for array in self.model.values())
        assert list(self.store) == list(self.model)
        pairs = [(self.store[name], array) for name, array in self.model.items()]
        for found, expected in pairs + [lease[1:] for lease in self.leases]:
            assert np.array_equal(found, expected)

    def teardown(self):
        while self.leases:
            self.release(0)
        self.store.close()
        assert self.store.stats().resident_bytes == 0


TestStoreMachine = StoreMachine.TestCase


def test_threads_with_failing_transfers(make, threads, transfers):
    store, failures = make(12, 5), random.Random(0)

    def maybe_fail():
        assert store.stats().resident_bytes <= store.budget
        if failures.random() < 0.2:
            raise OSError("injected")

    def worker(seed):
        rng, served = random.Random(seed), 0
        for _ in range(150):
            names = rng.sample(range(12), 3)
            # Streams that block each other may be refused; nothing else may go wrong.
            with contextlib.suppress(OSError, OutOfMemoryError):
                if rng.random() < 0.2:
                    store[names[0]] = floats(KIB, names[0])
                values = store.stream(names) if rng.random() < 0.5 else use(store, *names)
                assert [set(np.asarray(w)) for w in values] == [{n} for n in names]
                served += 1
            values = None
        return served

    transfers.before = maybe_fail
    assert min(threads.map(worker, range(6), timeout=4 * TIMEOUT)) > 20
    transfers.before = lambda: None
    assert store.stats().peak_resident_bytes <= store.budget
    assert [w[0] for w in use(store, *range(5))] + [w[0] for w in store.stream()] == [
        *range(5),
        *range(12),
    ]


def test_a_stream_counts_its_threads_own_leases_before_it_starts(make):
    store = make(3, 2)
    with store.resident(0), pytest.raises(OutOfMemoryError, match="own leases"):
        store.stream([1, 2])


def test_it_works_with_jit_disabled(make):
    with jax.disable_jit():
        assert [w[0] for w in make(3, 2).stream()] == [0, 1, 2]


def test_a_deleted_host_copy_is_named(make):
    store = make(1, 1)
    store[0].delete()
    with pytest.raises(jplace.TransferError, match="host copy of 0"):
        use(store, 0)


def test_all_stores_share_one_pinned_budget(make, monkeypatch):
    monkeypatch.setattr("jplace._memory.pinned.array_budget", lambda: 4 * KIB)
    first, second = make(3, 1), make(3, 1, host_budget="1GiB")
    tiers = [str(jplace.place_of(value)) for value in (*first.values(), *second.values())]
    assert tiers == ["gpu_pinned"] * 4 + ["cpu"] * 2
    first.close()
    second[2] = floats(KIB)
    assert_on(second[2], "gpu_pinned")


def test_evict_drops_idle_copies_and_returns_their_bytes(make, gpu):
    store = make(4, 4)
    with assert_no_leak(gpu):
        use(store, 0, 1, 2)
        pytest.raises(KeyError, store.evict, 0, "typo")
        pytest.raises(TypeError, store.evict, [0]).match(r"evict\(\*names\)")
        assert store.evict(0, 0, 3) == KIB
        with store.resident(1):
            assert (store.evict(1), store.evict()) == (0, KIB)
        assert (store.evict(), store.evict()) == (KIB, 0)
    assert (store.stats().resident_bytes, store.stats().evictions) == (0, 3)
    assert [x[0] for x in use(store, 0, 1, 2)] == [0, 1, 2]
    store.close()
    pytest.raises(jplace.EngineError, store.evict)


def test_evict_waits_for_the_work_that_uses_a_copy():
    with OffloadStore("cpu:1", "1MiB") as store:
        store["w"] = floats(KIB)
        with store.resident("w") as w:
            result = slow(slow(w))
        assert store.evict() == KIB and result.is_ready()


def test_a_store_gives_way_when_the_device_is_full(gpu):
    with OffloadStore(gpu, "1GiB") as store, room_for(gpu, 9 * MIB):
        store.update({n: floats(2 * MIB, n) for n in range(6)} | {"large": floats(8 * MIB)})
        assert [use(store, n)[0] for n in range(5)] == [0, 1, 2, 3, 4]
        assert (store.stats().resident_bytes, store.stats().evictions) == (8 * MIB, 1)
        assert [jplace.to_numpy(x)[0] for x in store.stream([*range(6)] * 2)] == [*range(6)] * 2
        assert use(store, "large").all()
        with store.resident(0) as held:
            with pytest.raises(OutOfMemoryError, match="memory_limit") as caught:
                use(store, "large")
            assert "Ways out" in caught.value.__notes__[0] and not held.any()


def test_two_stores_take_turns_on_one_card(gpu):
    with OffloadStore(gpu, "8MiB") as a, OffloadStore(gpu, "8MiB") as b, room_for(gpu, 12 * MIB):
        a["w"], b["w"] = floats(8 * MIB, 1), floats(8 * MIB, 2)
        for idle, busy, value in [(b, a, 1), (a, b, 2)] * 2:
            assert use(busy, "w")[0] == value and not idle.stats().resident_bytes
        with a.resident("w") as held:
            pytest.raises(OutOfMemoryError, use, b, "w").match("memory_limit")
            assert held[0] == 1
        del held
        error = pytest.raises(OutOfMemoryError, jplace.put, floats(8 * MIB), gpu)
        error.match(r"8.0 MiB idle .* store.evict\(\)")


def test_a_budget_that_is_assigned_applies_or_raises(make):
    store = make(4, 4)
    use(store, 0, 1, 2, 3)
    with store.resident(0, 1):
        for bad, error, text in (
            ("1KiB", OutOfMemoryError, "open leases take 2.0 KiB"),
            (100, OutOfMemoryError, "alone takes 1.0 KiB"),
            ("much", jplace.SettingsError, "budget"),
        ):
            pytest.raises(error, setattr, store, "budget", bad).match(text)
            assert store.budget == store.stats().resident_bytes == 4 * KIB
        store.budget = "2KiB"
        assert store.budget == store.stats().resident_bytes == 2 * KIB
    pytest.raises(OutOfMemoryError, use, store, 0, 1, 2)
    store.budget = 3 * KIB
    assert [x[0] for x in use(store, 1, 2, 3)] == [1, 2, 3]


def test_a_new_budget_reaches_a_waiting_thread_and_an_update_under_way(make, threads):
    store = make(2, 1)
    with store.resident(0):
        waiting = threads.submit(use, store, 1)
        store.budget = 2 * KIB
        assert waiting.result(TIMEOUT)[0] == 1

    def values():
        yield "wide", floats(2 * KIB)
        store.budget = KIB

    pytest.raises(OutOfMemoryError, store.update, values())
    assert list(store) == [0, 1]


@pytest.mark.parametrize("how", ["a lower budget", "a full device"])
def test_room_is_taken_only_once_the_work_on_it_has_ended(how):
    with OffloadStore("cpu:1", 2 * KIB) as store, room_for("cpu:1", 2 * KIB):
        store.update(a=floats(KIB), b=floats(KIB))
        use(store, "b")
        with store.resident("a") as a:
            result = slow(slow(a))
        del a
        if how == "a lower budget":
            store.budget = KIB
        else:
            store["b"], store.budget = floats(2 * KIB), 3 * KIB
            with store.resident("b"):
                pass
        assert result.is_ready() and store.stats().resident_bytes <= store.budget


def test_a_lower_budget_waits_for_a_load_ahead(threads, transfers):
    with OffloadStore("cpu:1", 2 * KIB) as store:
        store.update(a=floats(KIB), b=floats(KIB))
        use(store, "a")
        transfers.before = gate = Gate()
        with contextlib.closing(store.stream()) as stream:
            next(stream)
            gate.wait_until_entered()
            lowering = threads.submit(setattr, store, "budget", KIB)
            pytest.raises(TimeoutError, lowering.result, 0.05)
            assert store.budget == 2 * KIB
            gate.open()
            lowering.result(TIMEOUT)
            assert store.budget == store.stats().resident_bytes == KIB


@pytest.mark.parametrize(("names", "dropped"), [((), 2 * KIB), (("b",), KIB)])
def test_evict_drops_what_an_ended_stream_is_still_loading(threads, transfers, names, dropped):
    with OffloadStore("cpu:1", 2 * KIB) as store:
        store.update(a=floats(KIB), b=floats(KIB))
        use(store, "a")
        transfers.before = gate = Gate()
        for _ in store.stream():
            gate.wait_until_entered()
            break
        evicting = threads.submit(store.evict, *names)
        with contextlib.suppress(TimeoutError):
            evicting.result(0.05)
        gate.open()
        assert evicting.result(TIMEOUT) == dropped
        assert store.stats().resident_bytes == 2 * KIB - dropped


def test_the_lease_of_a_thread_that_has_gone_is_reported(make, threads):
    store = make(2, 1)
    holder = threading.Thread(target=(block := store.resident(0)).__enter__)
    holder.start(), holder.join()
    with pytest.raises(OutOfMemoryError, match="or gone"):
        threads.submit(use, store, 1).result(TIMEOUT)
    block.__exit__(None, None, None)
    assert use(store, 1)[0] == 1


def test_a_failed_update_gives_back_its_pinned_share(make):
    store = make(0, 2, host_budget="2KiB")
    with pytest.raises(OutOfMemoryError):
        store.update(a=floats(KIB), b=floats(KIB), too_large=floats(3 * KIB))
    store.update(c=floats(KIB), d=floats(KIB))
    assert_on(dict(store), "gpu_pinned")


def test_what_could_not_be_pinned_takes_no_pinned_share(make):
    store = make(0, 2, host_budget="1KiB")
    with room_for("gpu_pinned", KIB // 2):
        store.update(large=floats(KIB), small=floats(KIB // 2))
    assert_on(store["small"], "gpu_pinned")


def test_close_waits_for_the_work_that_uses_a_copy():
    with OffloadStore("cpu", KIB) as store:
        store[0] = floats(KIB)
        with store.resident(0) as weights:
            pending = slow(weights)
    assert pending.is_ready() and store.stats().resident_bytes == 0


def test_popitem_takes_the_first(make):
    store = make(2, 1)
    assert [(name, np.asarray(x)[0]) for name, x in (store.popitem(), store.popitem())] == [
        (0, 0),
        (1, 1),
    ]
    pytest.raises(KeyError, store.popitem)
    assert store.stats().host_bytes == 0
