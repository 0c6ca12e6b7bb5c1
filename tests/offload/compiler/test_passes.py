"""Each pass alone. A graph is checked by interpreting it, beside the function that it came from."""

import collections
import dataclasses
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from jplace._backend.jax.jit import JitOptions
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.options import Options
from jplace._offload.front.trace import trace
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.allocator import XLA_POOL
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.graph import Graph, Home, Node, Result, Rows, Runs, Value
from jplace._offload.ir.limits import Limits, TooSmallError
from jplace._offload.ir.program import Program, Step, Work, Write
from jplace._offload.ir.verify import InvalidGraphError, verify
from jplace._offload.passes.bound import bound
from jplace._offload.passes.compiler import Compiler
from jplace._offload.passes.in_place import update_in_place
from jplace._offload.passes.lower import lower
from jplace._offload.passes.order import order
from jplace._offload.passes.placement.place import place
from jplace._offload.passes.segment import segment
from jplace._offload.passes.trim import trim
from jplace._offload.passes.unroll import unroll
from jplace._offload.progress import Progress
from jplace._offload.runtime.host_arrays import HostArray
from jplace._offload.runtime.interpreter import CallState, Run
from jplace._offload.runtime.mover import Mover
from jplace._weights.cache import cache_of
from jplace._weights.holdings import Holdings
from tests.offload.support import assert_close, layers, mlp, normal
from tests.support import KIB

LIMITS = Limits(
    room=160 * KIB, tile=16 * KIB, kept=96 * KIB, hardware=jplace.Hardware.of("rtx4090")
)
WEIGHTS, X = layers(4), normal(4, 64)


def graph_of(function, *arrays, homes=()):
    closed, homes = jax.make_jaxpr(function)(*arrays), dict(homes)
    inputs = [Value(x.shape, x.dtype, homes.get(n, Home.HOST)) for n, x in enumerate(arrays)]
    verify(graph := lower(closed, inputs, "cpu", lambda _: Home.STABLE))
    return graph


def interpret(graph, *arrays):
    known = dict(zip(graph.inputs, arrays, strict=True))

    def read(value):
        data = np.asarray(known.get(value.root, value.root.constant))
        return HostArray(data).view(value.path).numpy()

    for node in graph.nodes:
        as_array = jnp.asarray if node.op.runs is Runs.ON_DEVICE else np.asarray
        outputs = node.op.apply(*(as_array(read(value)) for value in node.inputs))
        known.update(zip(node.outputs, outputs, strict=True))
    results = [np.empty(each.value.shape, each.value.dtype) for each in graph.results]
    for array, result in zip(results, graph.results, strict=True):
        for box, part in result.parts:
            array[boxes.index(box)] = read(part)
    return results


def names(nodes):
    return [node.op.name for node in nodes]


def traced(function, *args, donated=()):
    options = Options(function, JitOptions(donate_argnums=donated))
    (call := Arguments(function, options, args, {})).read()
    return call, trace("f", call)


def test_trace_takes_arrays_and_numbers_and_leaves_closed_over_weights_uncopied():
    call, found = traced(lambda x, n, label: {label: mlp(WEIGHTS, x * n), "of": "z"}, X, 2, "y")
    assert [aval.shape for aval in found.jaxpr.in_avals] == [X.shape, ()]
    assert all(np.shares_memory(a, b) for a, b in zip(found.constants, WEIGHTS, strict=True))
    assert found.result(call, ["output"])[0] == {"y": "output", "of": "z"}


def test_trace_pairs_a_donated_input_with_the_output_of_its_name():
    _, found = traced(lambda p: {"a": X * 2, "b": p["b"] + 1}, {"b": X}, donated=[0])
    assert [output.replaces for output in found.outputs] == [None, 0]


def test_lower_inlines_calls_and_drops_what_is_unused():
    def function(w, x):
        return jax.checkpoint(jax.jit(jax.nn.relu))(x @ w), jnp.cos(x)

    graph = graph_of(lambda w, x: function(w, x)[0], WEIGHTS[0], X)
    assert names(graph.nodes) == ["dot_general", "max"]
    assert_close(interpret(graph, WEIGHTS[0], X)[0], function(WEIGHTS[0], X)[0])


def scan_over_layers(stacked, x):
    return lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, stacked)[0]


def test_a_graph_prints_its_loops():
    expected = """\
        takes v0: float32[4,64,64]@host, v1: float32[4,64]@host
        v2: float32[4,64] = loop(v1 carried, v0 sliced on 0 at 1i+0) 4 trips
          takes v3: float32[4,64], v4: float32[1,64,64], v5: int32[]
          v6: float32[64,64] = reshape(v4)
          v7: float32[4,64] = dot_general(v3, v6)
          v8: float32[4,64] = tanh(v7)
          gives v8
        gives v2"""
    assert repr(graph_of(scan_over_layers, np.stack(WEIGHTS), X)) == textwrap.dedent(expected)


def with_loop(graph, **changes):
    (node,) = graph.nodes
    op = node.op._replace(loop=dataclasses.replace(node.loop, **changes))
    return dataclasses.replace(graph, nodes=[dataclasses.replace(node, op=op)])


def test_the_verifier_refuses_each_kind_of_fault():
    plain = graph_of(lambda x: jnp.cos(jnp.sin(x)) + x, X)
    first, second, _ = plain.nodes
    loop = graph_of(lambda x: lax.map(jnp.sin, x), X)
    wrong_type = second.on(second.inputs, [Value((4,), X.dtype)])
    faults = {
        "too early": dataclasses.replace(plain, nodes=plain.nodes[::-1]),
        "makes a value again": dataclasses.replace(plain, nodes=[first, *plain.nodes]),
        r"not \(float32\[4\],\)": dataclasses.replace(plain, nodes=[first, wrong_type]),
        "overwritten": dataclasses.replace(plain, overwrites={first.outputs[0]: plain.inputs[0]}),
        "each row": with_loop(loop, trips=3),
        "outside and": with_loop(loop, slices={0: Rows(1, 1)}),
    }
    for problem, graph in faults.items():
        with pytest.raises(InvalidGraphError, match=problem):
            verify(graph)


def test_trim_drops_what_a_loop_makes_for_nobody():
    def function(x, unused):
        def step(carry, _):
            return (carry[0] * 2, carry[1] + unused), jnp.outer(carry[0], carry[0])

        return lax.scan(step, (x, x), length=5)[0][0]

    verify(graph := trim(graph_of(function, X, X)))
    (node,) = graph.nodes
    assert node.inputs == (graph.inputs[0],) and names(node.loop.bodies[0].nodes) == ["mul"]
    assert_close(interpret(graph, X, X), [X * 32])


def test_a_chain_from_a_producer_to_a_reducer_is_one_compiled_loop_with_a_short_last_trip():
    def function(x):
        return jax.nn.softmax(x[:, None] * x) @ x

    verify(graph := bound(graph_of(function, x := normal(331)), LIMITS))
    (node,) = (node for node in graph.nodes if node.op.loop)
    assert node.op.runs is Runs.ON_DEVICE and len(node.loop.bodies) == 2
    assert node.loop.largest_bytes < 3 * LIMITS.tile
    assert_close(interpret(graph, x), [function(x)])


def test_a_scan_over_layers_is_unrolled_into_views_and_a_long_one_is_not():
    def unrolled(stacked):
        verify(graph := unroll(bound(graph_of(scan_over_layers, stacked, X), LIMITS), LIMITS))
        return graph

    graph = unrolled(stacked := np.stack(WEIGHTS))
    assert names(graph.nodes) == ["dot_general", "tanh"] * 4
    assert {node.inputs[1].root for node in graph.nodes[::2]} == {graph.inputs[0]}
    assert_close(interpret(graph, stacked, X)[0], mlp(WEIGHTS, X))
    (node,) = unrolled(jax.ShapeDtypeStruct((5000, 64, 64), X.dtype)).nodes
    assert node.op.runs is Runs.BY_TRIPS and node.loop.trips == 5000


@pytest.mark.parametrize("is_read_later", [False, True])
def test_in_place_overwrites_a_donor_only_if_nothing_reads_it_later(is_read_later):
    def function(cache, x):
        new = cache.at[0].set(x)
        return new, (cache if is_read_later else new).sum()

    graph = graph_of(function, WEIGHTS[0], X[0], homes={0: Home.DEVICE})
    donated = dataclasses.replace(graph.results[0], donor=graph.inputs[0])
    graph = dataclasses.replace(graph, results=[donated, graph.results[1]])
    overwritten = list(update_in_place(graph, LIMITS).overwrites.values())
    assert overwritten == ([] if is_read_later else graph.inputs[:1])


def test_order_puts_each_update_after_its_gradient():
    def step(x, *weights):
        gradients = jax.grad(lambda weights: mlp(weights, x).sum())(weights)
        return [w - g for w, g in zip(weights, gradients, strict=True)]

    graph = graph_of(step, X, *WEIGHTS)

    def large_steps(nodes):
        large = (node for node in nodes if node.outputs[0].shape == (64, 64))
        return [name for name in names(large) if name != "transpose"]

    assert large_steps(graph.nodes) == ["dot_general"] * 4 + ["sub"] * 4
    graph = dataclasses.replace(graph, nodes=[node for group in order(graph) for node in group])
    assert large_steps(graph.nodes) == ["dot_general", "sub"] * 4
    assert_close(interpret(graph, X, *WEIGHTS), step(X, *WEIGHTS))


def test_order_casts_a_weight_again_for_each_use():
    def function(w, x):
        return mlp([w.astype(np.float32)] * 2, x)

    groups = order(graph_of(function, WEIGHTS[0].astype(np.float16), X))
    with_products = [names(group) for group in groups if "dot_general" in names(group)]
    assert len(with_products) == 2
    assert all("convert_element_type" in group for group in with_products)


def steps_of(prepare, limits=LIMITS):
    graph = graph_of(lambda x, *weights: mlp(weights, x), X, *WEIGHTS)
    return segment(graph, [[node] for node in graph.nodes], limits, prepare)[:-1]


def test_segment_ends_a_step_before_the_next_weights():
    steps = steps_of(lambda _: None)
    assert [names(step.nodes) for step in steps] == [["dot_general", "tanh"]] * 4
    assert all(len(step.outputs) == 1 for step in steps)


def test_segment_halves_a_step_whose_temporaries_do_not_fit_and_refuses_a_single_node():
    def prepare(least_nodes):
        def give_temporaries(steps):
            for step in steps:
                step.temporary_bytes = LIMITS.room * (len(step.nodes) >= least_nodes)

        return give_temporaries

    assert [len(step.nodes) for step in steps_of(prepare(2))] == [1] * 8
    with pytest.raises(TooSmallError) as caught:
        steps_of(prepare(1))
    assert caught.value.node.op.name == "dot_general" and caught.value.needed > LIMITS.room


def test_steps_that_differ_only_in_a_literal_share_an_executable(gpu):
    graph = graph_of(lambda x: (x * 2, x * 3, x + 2), X)
    steps = [Step(Runs.ON_DEVICE, [n], [n.inputs[0]], list(n.outputs)) for n in graph.nodes]
    Compiler(gpu.sharding).compile(steps, Progress("f"))
    assert steps[0].executable is steps[1].executable is not steps[2].executable
    assert [[x.constant for x in step.inputs[1:]] for step in steps] == [[2], [3], []]


def random_program(rng, allocator):
    def value(home):
        return Value((int(rng.integers(1, 9)) * 256,), np.dtype(np.float32), home)

    known, steps = [value(home) for home in (Home.HOST, Home.STABLE) * 6], []
    inputs = list(known)
    for _ in range(30):
        read = list(rng.choice(known, 3, replace=False))
        known.append(value(Home.TEMPORARY))
        nodes, work = [Node(ops.ADD, tuple(read), (known[-1],))], Work(rng.exponential(5) ** 2)
        steps.append(Step(Runs.ON_DEVICE, nodes, read, known[-1:], allocator, work=work))
        steps[-1].temporary_bytes = KIB
    steps.append(Step(Runs.ON_HOST, [], known[-1:], [], allocator))
    results = [Result(known[-1], on_device=True), *map(Result, known[12:-1:3])]
    return Program(Graph(inputs, [], results), steps)


@pytest.mark.parametrize("seed", range(40))
def test_place_has_every_input_there_in_time_and_within_the_room(seed):
    rng = np.random.default_rng(seed)
    allocator = XLA_POOL._replace(most_padding=4 * KIB * (seed % 2))
    program = random_program(rng, allocator)
    room = int(program.least_bytes * rng.uniform(1, 4))
    # At these rates a copy takes about as long as a step, so running ahead pays.
    rates = dict.fromkeys(("to_device_bytes_per_second", "to_host_bytes_per_second"), 200)
    place(
        program, room, dataclasses.replace(LIMITS.hardware, **rates, overlaps_copies=seed % 3 > 0)
    )
    on_host, on_device, loads = set(program.graph.inputs), set(), collections.Counter()
    before, leaving = Step(Runs.ON_DEVICE, [], [], []), []
    for step in program.steps:
        assert step.overlaps <= step.lag <= len(leaving)
        on_device -= set() if step.overlaps else set(before.drops)
        while len(leaving) > step.lag:
            on_host = (on_host | set(leaving[0].spills)) - set(leaving.pop(0).forgets)
        assert on_host >= set(step.loads) and on_device.isdisjoint(step.loads)
        on_device |= {*step.loads, *step.outputs}
        assert on_device >= set(step.inputs)
        used = sum(
            x.device_bytes if x in program.residents else allocator.padded(x.device_bytes)
            for x in on_device.union(*(each.downloads() for each in leaving))
        )
        used += step.temporary_bytes + before.temporary_bytes * step.overlaps
        assert used <= step.used_bytes <= room
        on_device -= set(before.drops) if step.overlaps else set()
        leaving.append(before := step)
        loads.update(step.loads)
    assert all(loads[value] == 1 and value.home is Home.STABLE for value in program.residents)


def test_run_does_what_a_hand_written_program_says(gpu):
    to, w = Builder(), Value((64, 64), X.dtype, Home.HOST)
    result, steps = Result(Value(w.shape, w.dtype)), []
    for rows in ((0, 40), (40, 64)):
        part = to.window(w, box := (rows, (0, 64)))
        made = to.one(ops.function_op("neg", lax.neg), [part], part.shape)
        copies = {"loads": [part], "writes": [Write(made, 0, box)], "drops": [part, made]}
        steps.append(Step(Runs.ON_DEVICE, to.nodes[-1:], [part], [made], **copies))
    Compiler(gpu.sharding).compile(steps, Progress("f"))
    program = Program(Graph([w], to.nodes, [result]), steps)
    call = CallState(Mover(gpu, Holdings(cache_of(gpu), yields=False)), None, None, Progress("f"))
    assert repr(program).splitlines()[:4] == [
        "upload v0[0:40,0:64]",
        "launch v1 = neg of v0[0:40,0:64]",
        "download v1",
        "free v0[0:40,0:64], v1",
    ]
    (found,) = Run(program, [(program.graph.inputs[0], HostArray(WEIGHTS[0]))], call, {}).results()
    np.testing.assert_array_equal(found.numpy(), -WEIGHTS[0])
