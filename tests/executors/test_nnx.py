"""Flax NNX modules, which are changed in place. `ThreadPoolExecutor` says what is right."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jplace
from jplace.testing import assert_on
from tests.support import TIMEOUT, Gate, library, slow_after
from tests.ways_in import WAYS

nnx, optax = library("flax.nnx"), library("optax")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
X = np.linspace(-1, 1, 32, dtype=np.float32).reshape(8, 4)


class Model(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.layers = nnx.data([nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)])
        self.layers[1].kernel = self.layers[0].kernel
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.scale = jnp.ones(4)
        self.history = []

    def __call__(self, x):
        return self.layers[1](self.dropout(self.norm(self.layers[0](x)))) * self.scale


def trainee():
    model = Model()
    return model, nnx.Optimizer(model, optax.sgd(0.05, momentum=0.9), wrt=nnx.Param)


def step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: ((model(x) - 1) ** 2).mean())(model)
    optimizer.update(model, gradients)
    return loss


def values(*modules):
    return jax.tree.leaves(jplace.to_numpy(nnx.state(modules)))


@pytest.fixture
def context(other):
    with jplace.DeviceContext(other) as context:
        yield context


@pytest.mark.parametrize(
    "fn",
    slow_after(
        1, {"donating": nnx.jit(step, donate_argnums=(0, 1)), "jit": nnx.jit(step), "plain": step}
    ),
)
@pytest.mark.parametrize("place", ["gpu", "other"])
def test_training_through_submit_matches_a_thread_pool(fn, place, request):
    place = request.getfixturevalue(place)

    def train(executor):
        (model, optimizer), gate = trainee(), Gate()
        kernel = model.layers[0].kernel
        with executor:
            executor.submit(gate)  # All are queued before the first has run.
            losses = [executor.submit(fn, model, optimizer, X) for _ in range(5)]
            gate.open()
        assert model.layers[0].kernel is model.layers[1].kernel is kernel
        return model, optimizer, [float(loss.result()) for loss in losses]

    *expected, expected_losses = train(ThreadPoolExecutor(1))
    *found, losses = train(jplace.DeviceContext(place))
    assert losses == pytest.approx(expected_losses, rel=1e-4) and found[1].step[...] == 5
    for ours, theirs in zip(values(*found), values(*expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)
    assert_on(found, place)
    assert np.isfinite(fn(*found, X))


def test_every_kind_of_change_reaches_the_caller(context):
    def change(models):
        model = models["a"]
        model.eval()
        model.sow(nnx.Intermediate, "seen", model.scale + 1)
        model.scale = model.scale * 2
        model.history.append("ran")
        model.layers.append(head := nnx.Linear(4, 4, rngs=nnx.Rngs(1)))
        head.bias = model.layers[0].bias
        del model.norm
        return {"model": model, "layer": model.layers[0]}

    model = Model()
    history, layer = model.history, model.layers[0]
    result = context.submit(change, models={"a": model}).result()
    assert result["model"] is model and result["layer"] is layer is model.layers[0]
    assert model.dropout.deterministic and not hasattr(model, "norm")
    assert model.history is history and history == ["ran"]
    assert (model.scale.tolist(), model.seen.get_value()[0].tolist()) == ([2] * 4, [2] * 4)
    assert model.layers[2].bias is layer.bias


def test_updates_before_a_failure_stand(context):
    model, optimizer = trainee()
    future = context.submit(lambda *both: [step(*both, X), 1 / 0], model, optimizer)
    pytest.raises(ZeroDivisionError, future.result)
    assert optimizer.step[...] == 1


@pytest.mark.parametrize("wrap", [lambda f: f, nnx.jit], ids=["plain", "jit"])
def test_a_job_that_only_reads_leaves_the_module_alone(wrap, context, other):
    model = jplace.put(Model(), "cpu")
    model.eval()
    model.layers[0].bias[...] = model.layers[0].bias[...].at[0].set(np.nan)
    before = jax.tree.leaves(model)
    assert_on(context.submit(wrap(lambda model, x: model(x)), model, X).result(), other)
    assert all(new is old for new, old in zip(jax.tree.leaves(model), before, strict=True))


def test_a_job_does_not_undo_what_the_caller_changed_meanwhile(context):
    def update(model):
        nnx.jit(lambda model: model.layers[0].bias.set_value(jnp.full(4, 1.0)))(model)
        gate()

    model, gate = Model(), Gate()
    future = context.submit(update, model)
    gate.wait_until_entered()
    model.layers[1].bias[...] = jnp.full(4, 2.0)
    gate.open()
    future.result(TIMEOUT)
    assert [float(layer.bias[0]) for layer in model.layers] == [1, 2]


def test_an_update_that_is_overwritten_is_not_lost_in_silence(context):
    def draw(rngs):
        rngs()
        gate()

    rngs, gate = nnx.Rngs(0), Gate()
    with pytest.warns(RuntimeWarning, match="NNX RngCount .* is lost"):
        future = context.submit(draw, rngs)
        gate.wait_until_entered()
        rngs()
        gate.open()
        future.result(TIMEOUT)


def test_the_caller_may_read_a_model_that_a_job_trains(context):
    (model, optimizer), gate = trainee(), Gate()
    future = context.submit(lambda *both: [step(*both, X), gate()], model, optimizer)
    gate.wait_until_entered()
    nnx.jit(lambda model: model.layers[0](X))(model)
    gate.open()
    future.result(TIMEOUT)
    step(*(expected := trainee()), X)
    for ours, theirs in zip(values(model, optimizer), values(*expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-5)


def test_jobs_on_several_devices_share_a_model(gpu, other):
    model, pool = Model(), jplace.DeviceContextPool([gpu, other])
    model.eval()
    predict = nnx.jit(lambda model, x: model(x))
    futures = [pool.get([gpu, other][n % 2]).submit(predict, model, X) for n in range(20)]
    pool.shutdown()
    for future in futures:
        np.testing.assert_allclose(future.result(), model(X), rtol=1e-2, atol=1e-2)


def test_a_bare_variable_and_a_module_that_holds_itself(context):
    count, looped = nnx.Variable(jnp.zeros(())), Model()
    context.submit(lambda count: count.set_value(count[...] + 1), count).result()
    looped.parent = looped
    context.submit(lambda model: model.eval(), looped).result()
    assert count[...] == 1 and looped.dropout.deterministic


@pytest.mark.parametrize("way", slow_after(2, WAYS))
def test_a_moved_model_keeps_its_ties_and_trains(way, other):
    original = trainee()
    model, optimizer = way(original, other)
    assert_on([model, optimizer], other)
    assert model.layers[0].kernel is model.layers[1].kernel
    with jplace.place_guard(other):
        losses = [float(nnx.jit(step)(model, optimizer, X)) for _ in range(2)]
    assert original[1].step[...] == 0
    assert losses == pytest.approx([float(step(*original, X)) for _ in range(2)], rel=1e-2)


def test_a_module_that_is_no_pytree_moves(other):
    class Loose(nnx.Module, pytree=False):
        def __init__(self):
            self.layers = [nnx.Linear(4, 4, rngs=nnx.Rngs(0))]

    assert_on(jplace.put(Loose(), other).layers[0](X), other)


def test_a_state_of_specs_is_a_target_for_its_model():
    model = Model()
    specs = jax.tree.map(lambda x: jax.P(None, "x") if x.ndim > 1 else jax.P(), nnx.state(model))
    with jax.set_mesh(jax.sharding.Mesh(jax.devices("cpu"), "x")):
        assert jplace.put(model, specs).layers[1].kernel[...].sharding.spec == jax.P(None, "x")


def test_an_engine_and_a_store_keep_what_is_handed_back(other):
    def trained(both):
        step(*both, X)
        return both

    with jplace.create_engine() as engine, jplace.OffloadStore(other, "1MiB") as store:
        var, store["both"] = engine.new_variable(trainee()), trainee()
        for _ in range(2):
            engine.compute(trained, var, place=other, out=var)
            with store.resident("both") as both:
                store["both"] = trained(both)
        for _, optimizer in (engine.wait_for_var(var), store["both"]):
            assert jplace.to_numpy(optimizer).step[...] == 2


def test_a_job_does_not_read_a_module_that_an_offloaded_call_is_updating(context, threads):
    gate, read = Gate(), threading.Event()

    class Watched(nnx.Variable):
        def update_from_state(self, state):
            gate()  # The first of two variables has its new value by now.
            super().update_from_state(state)

    class Pair(nnx.Module):
        def __init__(self):
            self.first, self.second = nnx.Variable(jnp.zeros(())), Watched(jnp.zeros(()))

    def count(pair):
        pair.first[...] += 1
        pair.second[...] += 1

    def values(pair):
        read.set()
        return float(pair.first[...]), float(pair.second[...])

    call = threads.submit(jplace.offload(count, budget="1MiB"), pair := Pair())
    gate.wait_until_entered()
    job = context.submit(values, pair)
    is_early = read.wait(0.3)  # Only a job that does not wait for the update gets here.
    gate.open()
    call.result(TIMEOUT)
    assert job.result(TIMEOUT) == (1, 1) and not is_early
