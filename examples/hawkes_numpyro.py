"""Fits a Hawkes process with NumPyro's NUTS, within a memory budget.

Each event raises the rate of all later ones, so the likelihood has a term for each pair of events.
NUTS calls it inside its own `jit`, `grad` and `while_loop`. There `offload` makes it a loop over
blocks, forward and backward, and the matrix of pairs never exists.

python examples/hawkes_numpyro.py
"""

import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from absl import app, flags
from numpyro import distributions
from numpyro.infer import MCMC, NUTS

import jplace
import jplace.flags

EVENTS = flags.DEFINE_integer("events", 2000, "About how many events to simulate.", lower_bound=50)
SAMPLES = flags.DEFINE_integer("samples", 200, "To draw, after as many to warm up.", lower_bound=20)
BUDGET = flags.DEFINE_string("budget", "2MiB", "For the likelihood's temporaries.")
TRUTH = {"base": 1.0, "offspring": 0.5, "delay": 0.4}


def log_likelihood(base: Any, offspring: Any, delay: Any, times: Any, end: Any) -> jax.Array:
    """An event has `offspring` more on average, after delays with a Lomax distribution."""
    lags = times[:, None] - times
    kernel = 3 / delay / (1 + jnp.abs(lags) / delay) ** 4
    rates = base + offspring * jnp.where(lags > 0, kernel, 0).sum(1)
    expected = base * end + offspring * (1 - (1 + (end - times) / delay) ** -3).sum()
    return jnp.log(rates).sum() - expected


def model(likelihood: Callable[..., jax.Array], times: np.ndarray, end: float) -> None:
    base = numpyro.sample("base", distributions.LogNormal(0, 1))
    offspring = numpyro.sample("offspring", distributions.Beta(2, 2))
    delay = numpyro.sample("delay", distributions.LogNormal(0, 1))
    numpyro.factor("events", likelihood(base, offspring, delay, times, end))


def simulate(end: float) -> np.ndarray:
    rng = np.random.default_rng(0)
    generations = [rng.uniform(0, end, rng.poisson(TRUTH["base"] * end))]
    while len(generations[-1]):
        parents = generations[-1].repeat(rng.poisson(TRUTH["offspring"], len(generations[-1])))
        children = parents + TRUTH["delay"] * rng.pareto(3, len(parents))
        generations.append(children[children < end])
    return np.concatenate(generations).astype(np.float32)


def gradient_bytes(likelihood: Callable[..., jax.Array], *data: Any) -> int:
    gradient = jax.jit(jax.grad(likelihood, (0, 1, 2))).lower(*TRUTH.values(), *data).compile()
    return gradient.memory_analysis().temp_size_in_bytes


def main(_: list[str]) -> None:
    end = EVENTS.value * (1 - TRUTH["offspring"]) / TRUTH["base"]
    times = simulate(end)
    offloaded = jplace.offload(log_likelihood, budget=BUDGET.value)
    plain, blocked = (gradient_bytes(f, times, end) >> 10 for f in (log_likelihood, offloaded))
    print(
        f"{len(times)} events. A gradient's temporaries: {plain} KiB, or {blocked} KiB offloaded."
    )

    sampler = NUTS(lambda: model(offloaded, times, end))
    mcmc = MCMC(sampler, num_warmup=SAMPLES.value, num_samples=SAMPLES.value, progress_bar=False)
    mcmc.run(jax.random.key(0))
    errors = []
    for name, samples in mcmc.get_samples().items():
        print(f"{name}: {samples.mean():.2f} +- {samples.std():.2f}, simulated with {TRUTH[name]}")
        errors.append(abs(samples.mean() - TRUTH[name]) / samples.std())
    if not all(error < 4 for error in errors):
        sys.exit("The posterior misses the simulated values.")
    print("The posterior covers the simulated values.")


if __name__ == "__main__":
    app.run(main)
