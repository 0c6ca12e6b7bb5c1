"""What it costs to look inside a program, and how many compilations find a batch size."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

import jplace
from benchmarks.pairs import (
    interleave,
    is_installed,
    report,
    report_count,
    report_size,
    seconds_of,
    use_gpu,
)
from examples import gpt2
from tools.cuda_standin import controls


def training_step(layers: int) -> tuple[Any, Any]:
    """A new jitted step of GPT-2 with that many layers, and its arguments for n sequences."""
    import optax

    optimizer = optax.adamw(1e-4)

    def step(params: Any, state: Any, tokens: jax.Array) -> Any:
        gpt2.LAYERS = layers
        loss, gradients = jax.value_and_grad(gpt2.loss)(params, tokens)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state, loss

    shapes = {name: shape for name, shape in gpt2.SHAPES.items() if not name.startswith("h.")}
    for name, shape in gpt2.SHAPES.items():
        if name.startswith("h.0."):
            shapes |= {f"h.{n}.{name[4:]}": shape for n in range(layers)}
    params = {name: jax.ShapeDtypeStruct(shape, jnp.float32) for name, shape in shapes.items()}
    state = jax.eval_shape(optimizer.init, params)

    def arguments(n: int) -> tuple[Any, ...]:
        return params, state, jax.ShapeDtypeStruct((n, 513), jnp.int32)

    return jax.jit(step, donate_argnums=(0, 1)), arguments


def holders() -> None:
    """JAX has cached the compilation by the second estimate, which thus times all the rest."""
    sizes = (12,) if controls.ACTIVE else (12, 3)  # The stand-in is slow to compile.
    steps = {layers: training_step(layers) for layers in sizes}
    calls, compiled, compile_s = {}, {}, {}
    for layers, (step, arguments) in steps.items():
        lowered = step.lower(*arguments(4))
        compile_s[layers] = seconds_of(lowered.compile)
        compiled[layers] = lowered.compile()
        calls[layers] = functools.partial(jplace.estimate_memory, step, *arguments(4))
    whole, *quarter = interleave(*calls.values(), rounds=15)
    peer = [compile_s[12]] * len(whole)
    report("finding the holders", whole, "compiling the step", peer, at_most=0.5)
    if quarter:
        counts = {layers: each.as_text().count(" = ") for layers, each in compiled.items()}
        a, b = [each / counts[12] for each in whole], [each / counts[3] for each in quarter[0]]
        work, fewer = f"an instruction among {counts[12]:,}", f"one among {counts[3]:,}"
        report(work, a, f"{fewer} (three layers)", b, at_most=1.3)

    estimate, xla = calls[12](), compiled[12].memory_analysis()
    temporaries = [each for each in estimate.holders if each.kind == "temporary"]
    unnamed = sum(each.nbytes for each in temporaries if each.line is None)
    total = sum(each.nbytes for each in temporaries)
    report_size("temporaries at the peak that have no line", unnamed, "all temporaries", total, 0.1)
    peak = sum(each.nbytes for each in estimate.holders if each.kind != "unattributed")
    report_size("the holders' peak", peak, "XLA's total", estimate.total_bytes)
    if jax.default_backend() == "gpu":  # The CPU client's leaves the temporaries out.
        report_size("the holders' peak", peak, "XLA's peak", xla.peak_memory_in_bytes)


def batch_size(place: str) -> None:
    step, arguments = training_step(1)
    tried: list[int] = []

    def counted(n: int) -> Any:
        tried.append(n)
        return arguments(n)

    with jplace.memory_limit(place, "3GiB"):
        jplace.find_batch_size(step, counted, place=place)
    report_count("compilations of `find_batch_size`, with one layer and 3 GiB", len(tried), 8)


if __name__ == "__main__" and is_installed("optax", "every row"):
    gpu = use_gpu()
    holders()
    batch_size(gpu)
