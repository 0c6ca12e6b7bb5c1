"""`offload` on XLA's GPU client over the stand-in driver: overlap, and XLA's own peak.

    python -m benchmarks streaming-standin

No figure here is a GPU's. Where overlap is measured, the bus and the kernels only sleep.
"""

import functools
import multiprocessing
import sys
from typing import Any

import jax
import numpy as np

import jplace
from benchmarks.pairs import interleave, is_installed, report, report_size, seconds_of
from examples import gpt2
from tools.cuda_standin import controls
from tools.xla_peak import peak_share

LAYERS, WIDTH, KERNEL_MS = 48, 256, 20


def overlap() -> None:
    """The bus is set to take as long as the kernels. Each part is then timed without the other."""
    gpu, rng = jplace.GPUPlace(), np.random.default_rng(0)
    writable = [rng.standard_normal((WIDTH, WIDTH), np.float32) / 16 for _ in range(LAYERS)]
    x = jplace.copy(np.ones(WIDTH, np.float32), gpu)

    def forward(weights: list[Any], x: jax.Array) -> jax.Array:
        return functools.reduce(lambda x, w: jax.numpy.tanh(w @ x), weights, x)

    def descend(weights: list[Any], x: jax.Array) -> list[jax.Array]:
        gradients = jax.grad(lambda weights: forward(weights, x).sum())(weights)
        return [w - g / 64 for w, g in zip(weights, gradients, strict=True)]

    read_only = [np.frombuffer(w.tobytes(), w.dtype).reshape(w.shape) for w in writable]
    for work, function, weights, target in (
        ("48 layers, a forward pass", forward, read_only, 1.25),
        ("the same from writable NumPy weights", forward, writable, 1.25),
        # Its first half waits for the bus, and its second for the kernels.
        ("48 layers, a training step", descend, writable, None),
    ):
        with jplace.offload(function, gpu, budget=LAYERS // 4 * writable[0].nbytes) as offloaded:
            call = functools.partial(offloaded, weights, x)

            def timed(call: Any = call, **timing: Any) -> float:
                with controls.timing(**timing):
                    return seconds_of(call)

            call()
            rate = offloaded.plan(weights, x).to_device_bytes / timed(kernel_ms=KERNEL_MS) / 1e9
            bus = dict.fromkeys(("up", "down"), controls.Link(0.01, rate))
            copies, kernels, both = interleave(
                functools.partial(timed, **bus),
                functools.partial(timed, kernel_ms=KERNEL_MS),
                functools.partial(timed, kernel_ms=KERNEL_MS, **bus),
                rounds=3,
                self_timed=True,
            )
        slower = list(map(max, copies, kernels))
        report(
            work,
            both,
            "the slower of copies and kernels alone",
            slower,
            at_most=target,
            is_cost=True,
        )


def peaks() -> None:
    size = sum(4 * np.prod(shape) for shape in gpt2.SHAPES.values())
    works = {"forward": "XLA's peak over GPT-2's forward passes"}
    if is_installed("optax", "the peak of an AdamW step"):
        works["train"] = "XLA's peak over its AdamW steps"
    for work, name in works.items():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            share = pool.apply(peak_share, (work, (128 << 20) / size), {"is_full_size": True})
        report_size(name, int(share * (128 << 20)), "the budget", 128 << 20, 1)


if __name__ == "__main__":
    if not controls.ACTIVE:
        sys.exit("This needs the stand-in: python -m benchmarks streaming-standin")
    overlap()
    peaks()
