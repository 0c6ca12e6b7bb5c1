"""JAX shards, and `offload` bounds each shard's temporaries."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax import P, lax
from jax.sharding import AxisType, Mesh

from tests.backend.test_distributed import LOOPBACK, START, free_address
from tests.offload.staged.support import (
    X,
    Y,
    check,
    check_eagerly,
    loss,
    offloading,
    pairs,
    softmin,
)
from tests.offload.support import assert_close
from tests.processes import script
from tests.support import slow_after


def mesh_of(kind):
    return Mesh(jax.devices("cpu")[:2], ("rows",), axis_types=(kind,))


def sharded(kind):
    mesh = mesh_of(kind)
    return jax.device_put(
        (X, Y), (jax.NamedSharding(mesh, P("rows")), jax.NamedSharding(mesh, P()))
    )


def mapped(function, kind=AxisType.Auto, **options):
    options |= {"mesh": mesh_of(kind), "in_specs": (P("rows"), P()), "out_specs": P()}
    return jax.shard_map(function, **options)


def with_collectives(x, y):
    """A softmax down the columns, which the shards share."""
    weights = jnp.exp(-pairs(x, y) / 9 + lax.axis_index("rows"))
    weights /= lax.psum(weights.sum(0), "rows")
    others = lax.ppermute(x, "rows", [(0, 1), (1, 0)])
    ahead = lax.scan(lambda c, _: (c + loss(c, y), None), others, length=2)[0]
    return lax.pmean((weights**2).sum() + ahead.mean() + lax.all_gather(x, "rows").var(), "rows")


def around(wrap, x, y, **options):
    function = mapped(lambda x, y: lax.pmean(wrap(loss)(x, y), "rows"), **options)
    return jax.value_and_grad(function, (0, 1))(x, y)


def inside(wrap, x, y, **options):
    return mapped(lambda x, y: lax.psum(jax.grad(wrap(loss), 1)(x, y), "rows"), **options)(x, y)


def collective(wrap, x, y, **options):
    return jax.value_and_grad(mapped(wrap(with_collectives), **options), (0, 1))(x, y)


@pytest.mark.parametrize(
    ("caller", "check_vma"),
    slow_after(2, [(f, vma) for vma in (True, False) for f in (around, collective, inside)]),
)
def test_shard_map(caller, check_vma):
    check(functools.partial(caller, check_vma=check_vma), *sharded(AxisType.Auto))


@pytest.mark.slow
def test_shard_map_with_no_jit_around():
    check_eagerly(around, *sharded(AxisType.Auto))


@pytest.mark.slow
def test_shard_map_on_explicit_axes():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        check(functools.partial(around, kind=AxisType.Explicit), *sharded(AxisType.Explicit))


@pytest.mark.parametrize(
    ("kind", "is_current"),
    slow_after(1, [(x, y) for x in (AxisType.Explicit, AxisType.Auto) for y in (True, False)]),
)
def test_sharded_arguments(kind, is_current):
    def caller(wrap, x, y):
        return wrap(softmin)(x, y), jax.grad(wrap(loss), (0, 1))(x, y)

    args = sharded(kind)
    with jax.set_mesh(mesh_of(kind) if is_current else None):
        check(caller, *args)


@pytest.mark.slow
def test_pmap():
    def gradients(wrap):
        function = wrap(lambda x, y: lax.pmean(loss(x, y), "rows"))
        return jax.pmap(jax.grad(function), "rows", in_axes=(0, None), backend="cpu")

    x = X.reshape(2, -1, 3)
    assert_close(gradients(offloading())(x, Y), gradients(lambda f: f)(x, Y))


TWO_PROCESSES = """
        jplace.configure(cpu_devices=2)
        connect(2)
        from tests.offload.staged.support import BUDGET, X, Y, loss, temporaries
        mesh = jax.sharding.Mesh(jax.devices(), "rows")
        offloaded = jplace.offload(loss, budget=BUDGET // 2)

        @jax.shard_map(mesh=mesh, in_specs=(jax.P("rows"), jax.P()), out_specs=jax.P())
        def total(x, y):
            return jax.lax.pmean(offloaded(x, y), "rows")

        x, y = jplace.put([X, Y], [jax.NamedSharding(mesh, p) for p in (jax.P("rows"), jax.P())])
        compiled = jax.jit(jax.grad(total, (0, 1))).lower(x, y).compile()
        assert temporaries(compiled) <= 3 * BUDGET // 2 < 4 * len(X) * len(Y) // mesh.size
        for found, expected in zip(compiled(x, y), jax.jit(jax.grad(loss, (0, 1)))(X, Y)):
            for shard in found.addressable_shards:
                np.testing.assert_allclose(shard.data, expected[shard.index], atol=1e-6)
        jax.distributed.shutdown()
"""


@pytest.mark.slow
def test_shard_map_over_two_processes():
    source, address = LOOPBACK + START + TWO_PROCESSES, free_address()
    with ThreadPoolExecutor(2) as pool:
        runs = [
            pool.submit(script, source, rank, address, real=True, JAX_PLATFORMS="cpu")
            for rank in (0, 1)
        ]
    assert [run.result().returncode for run in runs] == [0, 0]
