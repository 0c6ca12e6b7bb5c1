"""Trains with the parameters, Adam's state and each batch split over all devices, as in FSDP.

Grain feeds it through `prefetch`. It stops halfway and resumes, and checks itself on one device.

python examples/train_sharded.py --jplace_virtual_gpus=4
"""

import itertools
import sys
from collections.abc import Iterable
from typing import Any

import grain
import jax
import numpy as np
import optax
from absl import app, flags

import jplace
import jplace.flags

STEPS = flags.DEFINE_integer("steps", 20, "How many batches to train on.", lower_bound=2)
OPTIMIZER = optax.adam(1e-2)
P = jax.P
PARAMETER_SPECS = {"hidden": P(None, "data"), "output": P("data", None), "bias": P()}
BATCH_SPECS = {"x": P("data", None), "y": P("data", None), "number": P("data")}


def example(number: int) -> dict[str, Any]:
    x = np.random.default_rng(number).standard_normal(16, np.float32)
    return {"x": x, "y": np.sin(x[:2]), "number": number}


@jax.jit
def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        found = jax.nn.gelu(batch["x"] @ params["hidden"]) @ params["output"] + params["bias"]
        return ((found - batch["y"]) ** 2).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def train(params: Any, state: Any, batches: Iterable[Any], log: list[Any]) -> tuple[Any, Any]:
    for batch in batches:
        params, state, loss = step(params, state, batch)
        log.append((float(loss), batch["number"].tolist()))
    return params, state


def train_sharded(initial: Any, dataset: Any) -> list[Any]:
    log: list[Any] = []
    params = jplace.put(initial, PARAMETER_SPECS)
    with jplace.prefetch(dataset, BATCH_SPECS) as batches:
        first_half = itertools.islice(batches, len(batches) // 2)
        params, state = train(params, OPTIMIZER.init(params), first_half, log)
        # A checkpoint. The loader's state leaves out the batches that were loaded ahead.
        saved, position = jplace.to_numpy((params, state)), batches.get_state()

    state_specs = optax.tree_map_params(
        OPTIMIZER, lambda _, spec: spec, state, PARAMETER_SPECS, transform_non_params=lambda _: P()
    )
    params, state = jplace.put(saved, (PARAMETER_SPECS, state_specs))
    rest = iter(dataset)
    rest.set_state(position)
    params, state = train(params, state, jplace.prefetch(rest, BATCH_SPECS), log)
    shards = state[0].mu["hidden"].addressable_shards
    print(f"{len(shards)} devices, each with {shards[0].data.shape} of {initial['hidden'].shape}")
    return log


def main(_: list[str]) -> None:
    jplace.set_allow_tf32_cublas(False)  # So that the two runs can be compared closely.
    count, rng = jax.local_device_count(), np.random.default_rng(0)
    initial = {
        "hidden": rng.standard_normal((16, 16 * count), np.float32) / 4,
        "output": rng.standard_normal((16 * count, 2), np.float32) / 8,
        "bias": np.zeros(2, np.float32),
    }
    size = 8 * count
    dataset = grain.MapDataset.range(STEPS.value * size).shuffle(seed=0).map(example).batch(size)

    with jax.set_mesh(jax.sharding.Mesh(jax.local_devices(), "data")):
        losses, seen = zip(*train_sharded(initial, dataset), strict=True)
    train(initial, OPTIMIZER.init(initial), dataset, log := [])
    plain, expected = zip(*log, strict=True)
    print(f"Loss {losses[0]:.6f} -> {losses[-1]:.6f}; on one device {plain[-1]:.6f}")
    if seen != expected or not np.allclose(losses, plain, rtol=1e-4):
        sys.exit("The sharded run differs.")
    print("It resumed with no batch lost or repeated. The losses match.")


if __name__ == "__main__":
    app.run(main)
