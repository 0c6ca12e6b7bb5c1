"""Where arrays come from and go to, and what is kept between calls."""

import functools
import gc
import os
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax import lax
from numpy.lib.stride_tricks import sliding_window_view

import jplace
from tests.offload.support import assert_close, frozen, layers, live_bytes, mlp, normal, within
from tests.processes import script
from tests.support import KIB, MIB, TIMEOUT, Gate, library, notes

WEIGHTS, X = layers(), normal(4, 64) * 2
TOTAL, BUDGET = 128 * KIB, 96 * KIB
both_budgets = pytest.mark.parametrize("budget", [BUDGET, 8 * MIB], ids=["streamed", "whole"])


def expected(weights=WEIGHTS, x=X):
    return jax.jit(mlp)(jplace.to_numpy(weights), x)


def read_only(array):
    array.flags.writeable = False
    return array


VIEWS = {
    "itself": lambda w: w,
    "read-only": lambda w: read_only(w.view()),
    "window": lambda w: sliding_window_view(w.ravel(), 64)[::64],
    "memoryview": lambda w: np.asarray(memoryview(w).toreadonly()),
    "dlpack": lambda w: read_only(np.from_dlpack(w)),
    "interface": lambda w: read_only(
        np.asarray(types.SimpleNamespace(__array_interface__=w.__array_interface__))
    ),
}


@pytest.fixture(params=["numpy", "read-only", "mapped", "cpu", "gpu_pinned", "other"])
def weights(request, tmp_path, other):
    if request.param == "mapped":
        safetensors.numpy.save_file(dict(zip("abcdefgh", WEIGHTS, strict=True)), tmp_path / "w")
        return [w for _, w in sorted(jplace.open_safetensors(tmp_path / "w").items())]
    if request.param in ("numpy", "read-only"):
        return [w.copy() for w in WEIGHTS] if request.param == "numpy" else WEIGHTS
    return jplace.copy(WEIGHTS, other if request.param == "other" else request.param)


@pytest.mark.parametrize("given_as", ["argument", "closure", "partial"])
def test_weights_stream_from_anywhere(weights, given_as, gpu):
    function, args = {
        "argument": (mlp, (weights, X)),
        "closure": (lambda x: mlp(weights, x), (X,)),
        "partial": (functools.partial(mlp, weights), (X,)),
    }[given_as]
    if given_as != "argument" and jplace.place_of(weights) == jplace.GPUPinnedPlace():
        with pytest.raises(ValueError, match="pinned array, pass it as an argument"):
            jplace.offload(function, gpu, budget=BUDGET)(*args)
        return
    oracle = expected()
    with within(BUDGET), jplace.offload(function, gpu, budget=BUDGET) as offloaded:
        for _ in range(2):
            assert_close(found := offloaded(*args), oracle)
    assert jplace.place_of(found) == gpu


def test_weights_inside_an_object_or_an_inner_jit_stream_too():
    class Model:
        weights = WEIGHTS

        def __call__(self, x):
            return mlp(self.weights, x)

    for function in (Model(), jax.jit(lambda x: mlp(WEIGHTS, x))):
        oracle = expected()
        with within(BUDGET):
            assert_close(jplace.offload(function, budget=BUDGET)(X), oracle)


def test_arrays_on_the_place_are_outside_the_budget(gpu, uploads):
    placed, x = jplace.put((WEIGHTS, X), gpu)
    oracle = expected()
    uploads.clear()
    with within(16 * KIB):
        assert_close(jplace.offload(mlp, gpu, budget="16KiB")(placed, x), oracle)
    assert not uploads


@both_budgets
def test_a_steady_call_copies_what_its_plan_says(budget, uploads):
    offloaded = jplace.offload(mlp, budget=budget)
    plan = offloaded.plan(WEIGHTS, X)
    assert not uploads
    offloaded(WEIGHTS, X)
    assert sum(uploads) >= TOTAL
    uploads.clear()
    offloaded(WEIGHTS, X)
    assert sum(uploads) == plan.to_device_bytes
    assert (plan.to_device_bytes == X.nbytes) == (budget > TOTAL)


@both_budgets
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_a_numpy_weight_edited_in_place_is_seen(budget, view):
    originals = [w.copy() for w in WEIGHTS]
    given = list(map(view, originals))
    offloaded = jplace.offload(mlp, budget=budget)
    for _ in range(3):
        assert_close(offloaded(given, X), expected(originals))
        for w in originals:
            w[:32] *= -1


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("owner", ["bytes", "window", "cpu", "gpu:0"])
def test_views_of_what_cannot_change_stay_resident(owner, dtype, uploads):
    w = frozen(WEIGHTS[0].astype(dtype))
    if owner == "bytes":
        w = np.frombuffer(w.tobytes(), dtype).reshape(w.shape)
    else:
        w = VIEWS[owner](w) if owner == "window" else np.asarray(jplace.put(w, owner))
    with jplace.offload(jnp.sum, budget=MIB) as offloaded:
        offloaded(w)
        uploads.clear()
        offloaded(w)
    assert not uploads


@both_budgets
def test_other_weights_of_the_same_shapes_replace_the_resident_ones(budget):
    sets = [WEIGHTS, layers(), WEIGHTS]
    oracles = jplace.to_numpy(list(map(expected, sets)))
    with within(budget), jplace.offload(mlp, budget=budget) as offloaded:
        for weights, oracle in zip(sets, oracles, strict=True):
            assert_close(offloaded(weights, X), oracle)


@pytest.mark.parametrize("budget", [BUDGET, 176 * KIB], ids=["streamed", "whole"])
def test_some_weights_may_be_replaced_or_change_places(budget):
    rng, weights = np.random.default_rng(0), list(WEIGHTS)
    with within(budget), jplace.offload(mlp, budget=budget) as offloaded:
        for _ in range(12):
            a, b, c = rng.permutation(len(weights))[:3]
            weights[a], weights[b], weights[c] = weights[b], weights[a], layers(1)[0]
            assert_close(offloaded(weights, X), jplace.to_numpy(jax.jit(mlp)(weights, X)), 1e-3)


def test_several_shapes_share_one_budget():
    xs = [normal(rows, 64) for rows in (1, 40, 4, 40, 1)]
    oracles = jplace.to_numpy([expected(x=x) for x in xs])
    with within(BUDGET), jplace.offload(mlp, budget=BUDGET) as offloaded:
        for x, oracle in zip(xs, oracles, strict=True):
            assert_close(offloaded(WEIGHTS, x), oracle)


@pytest.mark.parametrize("ending", ["close", "drop the function", "drop the weights"])
def test_resident_weights_are_freed(ending, gpu):
    before, weights = live_bytes(gpu.device), layers()
    offloaded = jplace.offload(mlp, gpu, budget=BUDGET)
    offloaded(weights, X)
    assert live_bytes(gpu.device) - before >= 16 * KIB
    if ending == "close":
        offloaded.close()
        with pytest.raises(jplace.EngineError, match="closed"):
            offloaded(weights, X)
    elif ending == "drop the function":
        del offloaded
    else:
        del weights
    gc.collect()
    assert live_bytes(gpu.device) - before < KIB


def executables(gpu):
    gc.collect()
    return len(gpu.device.client.live_executables())


@pytest.mark.slow
def test_only_the_last_32_signatures_keep_their_plans_and_executables(gpu):
    class Static:
        pass

    before, statics = executables(gpu), []
    with jplace.offload(lambda x, _: x + 1, budget=MIB, static_argnums=1) as offloaded:
        for n in range(1, 49):
            offloaded(np.ones(n, np.float32), static := Static())
            statics.append(weakref.ref(static))
        assert 32 <= executables(gpu) - before <= 36  # A few are for copies and fences.
        assert sum(each() is not None for each in statics) == 32


@pytest.mark.parametrize("ending", ["close", "drop"])
def test_executables_go_with_the_function(ending, gpu):
    def function(weights, x, n):
        y = lax.fori_loop(0, n, lambda _, x: mlp(weights, x), x)
        return y, jnp.full(len(x), 2.0) * n  # A weak type takes a program of its own.

    def run(rows):
        offloaded = jplace.offload(function, budget=BUDGET)
        offloaded(WEIGHTS, normal(rows, 64), 1)
        return offloaded

    run(1).close()
    before, offloaded = executables(gpu), run(2)
    assert executables(gpu) > before + 1
    if ending == "close":
        offloaded.close()
    else:
        del offloaded
    assert executables(gpu) == before


def test_identical_layers_share_an_executable():
    def programs(count):
        def dropout(weights, x, key):
            for n, w in enumerate(weights):
                x = jnp.tanh(x @ w) * jax.random.bernoulli(jax.random.fold_in(key, n), 0.9, x.shape)
            return x

        plan = jplace.offload(dropout, budget=4 * BUDGET).plan(layers(count), X, jax.random.key(0))
        return int(str(plan).splitlines()[3].split()[-1])

    assert programs(32) == programs(64) <= 4


def adam_step(optimizer, optax):
    def step(params, state, x):
        loss, gradients = jax.value_and_grad(lambda w: (mlp(w, x) ** 2).sum())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    return step


@pytest.mark.parametrize("start", ["numpy", "cpu", "gpu_pinned"])
def test_training_keeps_its_state_on_the_host_and_reuses_the_buffers(start, gpu):
    optax = library("optax")
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-4))
    step, theirs = adam_step(optimizer, optax), (WEIGHTS, optimizer.init(WEIGHTS))
    ours = jplace.to_numpy(theirs) if start == "numpy" else jplace.copy(theirs, start)
    losses, jitted = [], jax.jit(step)
    for _ in range(4):
        *theirs, loss = jplace.to_numpy(jitted(*theirs, X))
        losses.append(loss)
    traces, addresses = [], []

    def counted(*args):
        traces.append(1)
        return step(*args)

    with within(2 * BUDGET), jplace.offload(counted, budget=2 * BUDGET, donate_argnums=(0, 1)) as f:
        for loss in losses:
            old, (*ours, found) = ours[0], f(*ours, X)
            assert_close(found, loss)
            assert all(w.is_deleted() for w in old if isinstance(w, jax.Array))
            addresses.append([w.unsafe_buffer_pointer() for w in ours[0]])
    assert_close(ours, theirs)
    assert jplace.place_of(ours[0]) == jplace.CPUPlace() and jplace.place_of(found) == gpu
    assert len(traces) == 1 and all(each == addresses[0] for each in addresses)


def halve(weights):
    return [w / 2 for w in weights]


def test_donation_spares_numpy_arrays_and_results_that_are_still_viewed():
    offloaded = jplace.offload(halve, budget=BUDGET, donate_argnums=0)
    given = [w.copy() for w in WEIGHTS]
    first = offloaded(given)
    views = list(map(np.asarray, first))
    assert_close(offloaded(first), halve(halve(WEIGHTS)), 0)
    assert_close((given, views), (WEIGHTS, halve(WEIGHTS)), 0)


def test_a_donor_is_not_overwritten_while_it_is_still_needed():
    def swap(a, b):
        return b.T + 1, a @ b

    offloaded = jplace.offload(swap, budget=BUDGET, donate_argnums=(0, 1))
    ours = theirs = normal(160, 160), normal(160, 160)
    for _ in range(3):
        ours, theirs = offloaded(*ours), jax.jit(swap)(*theirs)
        assert_close(ours, theirs)


def test_a_long_loop_copies_what_its_plan_says_and_writes_over_its_donor(long_loops, uploads):
    def step(a, b):
        return a / 2 + jnp.roll(b, 3, 0), (a * b).sum(0)

    ours = theirs = normal(403, 64)
    b, addresses = normal(403, 64), []
    with within(BUDGET), jplace.offload(step, budget=BUDGET, donate_argnums=0) as offloaded:
        for _ in range(3):
            theirs, expected = jplace.to_numpy(jax.jit(step)(theirs, b))
            uploads.clear()
            plan, (ours, found) = offloaded.plan(ours, b), offloaded(ours, b)
            assert sum(uploads) == plan.to_device_bytes
            assert_close((ours, found), (theirs, expected))
            addresses.append(ours.unsafe_buffer_pointer())
    assert len(set(addresses)) == 1


def test_results_on_the_host_work_in_ordinary_jax_code(gpu):
    (big,) = jplace.offload(halve, gpu, budget=BUDGET)([normal(200, 64)])
    assert jplace.place_of(big) == jplace.CPUPlace()
    assert jplace.place_of(big @ jplace.put(X.T, gpu)) == gpu


def decode_with_list(weights, cache, x, at):
    new = []
    for w, rows in zip(weights, cache, strict=True):
        new.append(rows := rows.at[at].set(x @ w))
        x = jnp.tanh(rows.sum(0))
    return x, new


def decode_with_array(weights, cache, x, at):
    for n, w in enumerate(weights):
        cache = cache.at[n, at].set(x @ w)
        x = jnp.tanh(cache[n].sum(0))
    return x, cache


def decode_with_scan(weights, cache, x, at):
    def layer(x, each):
        rows = each[1].at[at].set(x @ each[0])
        return jnp.tanh(rows.sum(0)), rows

    return lax.scan(layer, x, (jnp.stack(weights), cache))


def decode_in_a_loop(weights, cache, x, at):
    def step(n, state):
        return decode_with_list(weights, state[1], state[0], 2 * at + n)

    return lax.fori_loop(0, 2, step, (x, cache))


@both_budgets
@pytest.mark.parametrize(
    "decode", [decode_with_list, decode_with_array, decode_with_scan, decode_in_a_loop]
)
def test_a_key_value_cache_larger_than_the_budget_stays_on_the_device(decode, budget, gpu, uploads):
    empty = np.zeros((8, 64, 64), np.float32)
    empty = list(empty) if decode in (decode_with_list, decode_in_a_loop) else empty
    theirs = X[0], empty
    for at in range(3):
        theirs = jplace.to_numpy(jax.jit(decode)(WEIGHTS, *theirs[::-1], np.int32(at)))
    x, cache = X[0], jplace.copy(empty, gpu)
    budget += budget // 4  # On a GPU, room for one layer's rows with their padding.
    with within(budget), jplace.offload(decode, gpu, budget=budget, donate_argnums=1) as offloaded:
        plan = offloaded.plan(WEIGHTS, cache, x, np.int32(0))
        for at in range(3):
            x, cache = offloaded(WEIGHTS, cache, x, np.int32(at))
            assert jplace.place_of(cache) == gpu
    assert_close((x, cache), theirs, 1e-3)
    assert plan.to_host_bytes < KIB


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("at", [0, 2, 5])
def test_after_a_failure_in_mid_call_all_is_as_before(failure, at, transfers, gpu):
    weights, count = jplace.copy(WEIGHTS, "cpu"), iter(range(1000))

    def fail():
        if next(count) == at:
            raise failure

    offloaded = jplace.offload(mlp, gpu, budget=BUDGET)
    before, transfers.before = live_bytes(gpu.device), fail
    with pytest.raises(failure) as caught:
        offloaded(weights, X)
    assert live_bytes(gpu.device) == before, caught
    assert_close(weights, WEIGHTS, 0)
    assert_close(offloaded(weights, X), expected())


def test_a_failure_in_a_callback_reaches_the_caller(gpu, caplog):
    caplog.set_level("CRITICAL", "jax")  # A captured record of it would hold the call's frames.

    def checked(x):
        if x[0, 0] > 1e3:
            raise ValueError("too large")
        return x

    def function(weights, x):
        y = mlp(weights[:4], x)
        return mlp(weights[4:], jax.pure_callback(checked, jax.typeof(x), y + x) - x)

    offloaded = jplace.offload(function, gpu, budget=BUDGET)
    before = live_bytes(gpu.device)
    with pytest.raises(Exception, match="too large"):
        offloaded(WEIGHTS, X + 1e4)
    assert live_bytes(gpu.device) == before
    assert_close(offloaded(WEIGHTS, X), expected(), 1e-3)


def test_a_failure_says_so_if_donated_arguments_are_lost(transfers):
    offloaded = jplace.offload(halve, budget=BUDGET, donate_argnums=0)
    weights = offloaded(WEIGHTS)

    def fail():
        if any(w.is_deleted() for w in weights):
            raise KeyboardInterrupt

    transfers.before = fail
    with pytest.raises(KeyboardInterrupt) as caught:
        offloaded(weights)
    assert "donated arguments" in notes(caught.value)


def test_calls_from_two_threads_take_turns(threads, transfers):
    gate, others = Gate(), layers()
    oracles = jplace.to_numpy([expected(), expected(others)])
    with within(BUDGET), jplace.offload(mlp, budget=BUDGET) as offloaded:

        def call(weights):
            return np.array(offloaded(weights, X))

        transfers.before = gate
        first = threads.submit(call, WEIGHTS)
        gate.wait_until_entered()
        later = [threads.submit(call, (WEIGHTS, others)[n % 2]) for n in range(1, 6)]
        gate.open()
        for n, future in enumerate([first, *later]):
            assert_close(future.result(TIMEOUT), oracles[n % 2])


def test_the_place_is_the_one_that_is_current_at_the_first_call(other):
    offloaded = jplace.offload(mlp, budget=BUDGET)
    with jplace.place_guard(other):
        assert jplace.place_of(offloaded(WEIGHTS, X)) == other
    assert jplace.place_of(offloaded(WEIGHTS, X)) == other


def test_the_default_budget_is_nine_tenths_of_the_room(gpu):
    weights = layers(16, 256)
    with jplace.memory_limit(gpu, jplace.memory_stats(gpu).in_use_bytes + 2 * MIB):
        offloaded = jplace.offload(mlp, gpu)
        found = offloaded(weights, x := normal(2, 256))
    assert "within 1.8 MiB" in repr(offloaded)
    assert_close(found, expected(weights, x))


def test_it_can_be_a_method():
    class Model:
        @jplace.offload(budget=BUDGET, static_argnums=0)
        def forward(self, x):
            """Its own words."""
            return mlp(WEIGHTS, x)

    with Model.forward:  # The class may outlive this test.
        assert_close(Model().forward(X), expected())
    assert Model.forward.__doc__ == "Its own words."


def test_a_plan_from_shapes_prints_and_plots():
    shapes = [jax.ShapeDtypeStruct((16384, 16384), jnp.bfloat16)] * 40
    plan = jplace.offload(mlp, budget="4GiB").plan(shapes, jnp.ones((1, 16384), jnp.bfloat16))
    assert plan.peak_bytes <= 4 << 30
    assert 20 << 30 <= plan.resident_bytes + plan.to_device_bytes < 21 << 30
    assert "4.0 GiB" in str(plan) and "support.py" in str(plan)
    pyplot = library("matplotlib.pyplot")
    ax = plan.plot()
    assert ax.get_ylabel() == "GiB" and ax.lines[0].get_ydata()[0] == 4
    pyplot.close(ax.figure)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_a_long_first_call_shows_progress_on_a_terminal_only():
    source = """
        from jplace._offload import progress
        from tests.offload.support import layers, mlp, normal
        progress._QUIET_S = progress._REFRESH_S = 0
        if sys.argv[1:]:
            os.dup2(os.open(sys.argv[1], os.O_WRONLY), 2)
        offloaded, args = jplace.offload(mlp, budget="96KiB"), (layers(2), normal(4, 64))
        offloaded(*args)
        print("second", file=sys.stderr, flush=True)
        offloaded(*args)
        """
    assert "mlp" not in script(source).stderr
    reader, terminal = os.openpty()
    script(source, os.ttyname(terminal), TERM="xterm")
    shown = b""
    while b"second" not in shown:
        shown += os.read(reader, 1 << 16)
    os.close(reader), os.close(terminal)
    first, _, second = shown.decode().partition("second")
    assert "Compiling mlp" in first and "Running mlp" in first and "mlp" not in second


def test_read_only_weights_of_any_layout():
    transposed = [frozen(w.T).T for w in WEIGHTS]
    assert_close(jplace.offload(mlp, budget="32KiB")(transposed, X), expected())


@pytest.mark.parametrize("place", ["cpu", "gpu:0"])
def test_donated_scalars_are_overwritten_only_after_their_last_use(place):
    def step(counts, weights, x):
        later = [count + 1 for count in counts]
        for w, count in zip(weights, reversed(counts), strict=False):
            x = jnp.tanh(x @ w + sum(later) / 4096) + count
        return later, x + sum(counts)

    weights, counts = layers() * 3, [np.asarray(n / 64, np.float32) for n in range(100)]
    found = jplace.copy(counts, place)
    with jplace.offload(step, budget=48 * KIB, donate_argnums=0) as offloaded:
        for _ in range(3):
            counts, y = jplace.to_numpy(jax.jit(step)(counts, weights, X))
            found, x = offloaded(found, weights, X)
            assert_close((found, x), (counts, y), 1e-5)
