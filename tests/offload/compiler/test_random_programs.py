"""Seeded random programs under random budgets, against `jax.jit`."""

import os

import jax
import numpy as np
import pytest

import jplace
from jplace._base.sizes import parse_size
from jplace._offload.passes import unroll
from tests.conftest import GPU_CLIENT
from tests.offload.compiler.programs import RandomGraph, RandomProgram, intermediates, to_offload
from tests.offload.support import assert_close, frozen, planning_only, suggested_budget, within
from tools.cuda_standin import controls

USUAL_SEEDS = range(4, 11) if controls.ACTIVE else range(20)  # The stand-in compiles slowly.
QUICK_SEEDS = {4, 5, 8} if controls.ACTIVE else {0, 1, 2, 4, 5, 14}
SEEDS = [pytest.param(n, marks=() if n in QUICK_SEEDS else pytest.mark.slow) for n in USUAL_SEEDS]
if "OFFLOAD_SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["OFFLOAD_SEEDS"].split(":")))
# Of the usual seeds, those whose budget may be refused. The set may shrink, but not grow.
# A real card's is not known yet.
REFUSED = {9} if controls.ACTIVE else set(USUAL_SEEDS) if GPU_CLIENT else {18}
PADDING = 2 if GPU_CLIENT else 1  # An array may take twice its size of XLA's pool.


def batches(count, size, quick):
    """Of seeds. OFFLOAD_SEEDS chooses others."""
    if "OFFLOAD_SEEDS" in os.environ:
        return [pytest.param([seed], id=str(seed)) for seed in SEEDS]
    return [
        pytest.param(
            range(n, n + size), id=str(n), marks=pytest.mark.slow if n >= quick * size else ()
        )
        for n in range(0, count, size)
    ]


def placed(array, rng):
    place = rng.choice(["numpy", "read-only", "cpu", "gpu_pinned", "gpu:0"], p=[0.2] * 5)
    if place in ("numpy", "read-only"):
        return array.copy() if place == "numpy" else frozen(array)
    return jplace.copy(array, str(place))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_agrees_with_jit_within_its_budget(seed, uploads):
    rng = np.random.default_rng(seed)
    program = RandomProgram(rng)
    function, donated = to_offload(program, rng)
    expected = jplace.to_numpy(jax.jit(function)(program.weights, program.x))
    total = sum(array.nbytes for array in (*program.weights, program.x))
    budget = int(total * 2 ** rng.uniform(-2.5, 2))
    print(program.names, budget, total, program.has_gradient, donated)
    jaxpr = jax.make_jaxpr(function)(program.weights, program.x).jaxpr
    values = list(intermediates(jaxpr))
    scanned = (x.aval for eqn in jaxpr.eqns if eqn.primitive.name == "scan" for x in eqn.outvars)
    stacked = sum(x.size * x.dtype.itemsize for x in scanned)
    largest = PADDING * max(*(n for n, _ in values), *(w.nbytes for w in program.weights))
    computed = sum(nbytes * count for nbytes, count in values)

    def calls(budget):
        weights, x = [placed(w, rng) for w in program.weights], placed(program.x, rng)
        with within(budget), jplace.offload(function, budget=budget, donate_argnums=donated) as f:
            to_host = f.plan(weights, x).to_host_bytes
            for _ in range(1 if donated else 2):
                uploads.clear()
                # Half-precision results may be a rounding apart.
                is_narrow = program.has_gradient and "block_cast_and_transposed" in program.names
                assert_close(f(weights, x), expected, 2e-3 if is_narrow else 3e-4)
        # The arguments and what scans give travel once each way. So does each computed value if the
        # budget holds no more than the largest array, and a smaller share of them as it holds more.
        assert sum(uploads) + to_host <= 2 * (total + stacked + computed * min(1, largest / budget))

    state = rng.bit_generator.state
    try:
        calls(budget)
    except jplace.OutOfMemoryError as error:
        assert seed in REFUSED or seed not in USUAL_SEEDS, error
        enough = parse_size(suggested_budget(error), "budget")
        assert budget < largest and enough <= 4 * largest, error
        rng.bit_generator.state = state  # The same placement again.
        calls(enough)


def random_graph(seed, scales):
    rng = np.random.default_rng(seed)
    graph = RandomGraph(rng, int(rng.choice(scales)))
    print(graph.names, graph.shape, graph.has_gradient)
    return graph, 4 * graph.shape[0] * graph.shape[1]


@pytest.mark.parametrize("batch", batches(60, 5, quick=0 if controls.ACTIVE else 1))
def test_random_graphs_pass_the_verifier_and_move_a_bounded_share(batch):
    for seed in batch:
        graph, nbytes = random_graph(seed, [30, 300, 3000])
        types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in graph.types]
        with planning_only():
            plan = jplace.offload(graph, budget=int(nbytes * 2 ** graph.rng.uniform(-5, 1))).plan(
                *types
            )
        # A step stores a matrix or two at most. The gradient of a loop keeps several for each trip.
        weights = [9 if graph.has_gradient and name in graph.LOOPS else 1 for name in graph.names]
        most = len(types) + 4 * sum(weights) * (1 + graph.has_gradient)
        assert plan.to_device_bytes + plan.to_host_bytes <= most * nbytes, seed


@pytest.mark.parametrize("batch", batches(8, 1, quick=0 if controls.ACTIVE else 1))
def test_a_random_graph_agrees_with_jit_within_its_budget(batch, monkeypatch):
    for seed in batch:
        graph, nbytes = random_graph(seed, [3])
        if seed % 2:  # As loops of very many trips run.
            monkeypatch.setattr(unroll, "_MOST_TRIPS", 1)
        arrays, budget = graph.arguments(), PADDING * int(nbytes * 2 ** graph.rng.uniform(-1, 1))
        expected = jplace.to_numpy(jax.jit(graph)(*arrays))
        with within(budget), jplace.offload(graph, budget=budget) as offloaded:
            assert_close(offloaded(*arrays), expected, 1e-3)
