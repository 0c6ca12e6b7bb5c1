"""Two models that cannot both be resident answer requests from four threads, through interrupts.

They have default budgets. Real signals come at seeded random moments to the main thread, which is
one of the four. Every answer must be right, and the device's memory must end where it began.

    python -m tools.serving --requests=1000
"""

import argparse
import faulthandler
import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

import jplace
from tools import interrupts

_THREADS, _WIDTH, _ROOM, _TIMEOUT_S = 4, 256, 8 << 20, 240
_LAYERS = 20, 40  # Of 256 KiB. One fits the room alone, and the other streams.
_BATCHES = 1, 4


class Request(NamedTuple):
    function: Any
    weights: list[Any]
    x: np.ndarray
    answer: np.ndarray

    def serve(self) -> None:
        found = np.array(self.function(self.weights, self.x))
        if not np.abs(found - self.answer).max() < 1e-3:
            raise AssertionError(f"{self.function} gave a wrong answer.")


def forward(weights: list[Any], x: Any, tanh: Any = jnp.tanh) -> Any:
    return functools.reduce(lambda x, w: tanh(x @ w), weights, x)


def kinds_of_request(functions: list[Any]) -> list[Request]:
    rng, found = np.random.default_rng(0), []
    for function, count in zip(functions, _LAYERS, strict=True):
        weights = list(rng.standard_normal((count, _WIDTH, _WIDTH), np.float32) / _WIDTH**0.5)
        on_host = jplace.copy(weights, "cpu")
        for x in (rng.standard_normal((rows, _WIDTH), np.float32) for rows in _BATCHES * 2):
            found.append(Request(function, on_host, x, forward(weights, x, np.tanh)))
    return found


def serve(requests: list[Request]) -> None:
    for request in requests:
        request.serve()


def serve_through_signals(requests: list[Request], rng: random.Random) -> None:
    """Each is interrupted once, and then answered."""
    duration = 0.01
    for request in requests:
        error = interrupts.interrupt(request.serve, rng.uniform(1e-5, 1.5 * duration))
        began = time.perf_counter()
        request.serve()
        duration = min(0.1, time.perf_counter() - began)
        del error  # Kept until now, as a notebook keeps its traceback.


def run(count: int, rng: random.Random) -> list[int]:
    """Gives each model's bytes sent."""
    with jplace.offload(forward, "gpu:0") as first, jplace.offload(forward, "gpu:0") as second:
        requests = rng.choices(kinds_of_request([first, second]), k=count)
        with ThreadPoolExecutor(_THREADS - 1) as pool:
            others = [pool.submit(serve, requests[n::_THREADS]) for n in range(1, _THREADS)]
            serve_through_signals(requests[::_THREADS], rng)
            for other in others:
                other.result()
        return [function.stats().to_device_bytes for function in (first, second)]


def main() -> None:
    parser = argparse.ArgumentParser("python -m tools.serving", description=__doc__)
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gpu", action="store_true", help="use XLA's GPU client, not virtual GPUs")
    options = parser.parse_args()
    jplace.configure(cpu_devices=2, virtual_gpus=0 if options.gpu else 1, preallocate=False)
    faulthandler.dump_traceback_later(_TIMEOUT_S, exit=True)  # A hang fails, with stacks.
    before = interrupts.leftovers(), jplace.memory_stats("gpu:0").in_use_bytes
    with jplace.memory_limit("gpu:0", _ROOM), interrupts.quiet_about_dropped_interrupts():
        sent = run(options.requests, random.Random(options.seed))
    jplace.synchronize("gpu:0")
    if (after := (interrupts.leftovers(), jplace.memory_stats("gpu:0").in_use_bytes)) != before:
        raise SystemExit(f"Memory has leaked: {before} before, {after} after.")
    if sent[0] <= 2 * _LAYERS[0] * 4 * _WIDTH**2:
        raise SystemExit("The models never had to take turns.")
    print(
        f"{options.requests} right answers; {options.requests // _THREADS} were interrupted first"
    )


if __name__ == "__main__":
    main()
