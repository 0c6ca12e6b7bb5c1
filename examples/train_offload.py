"""Trains on scikit-learn's handwritten digits, with Adam's state in pinned memory between steps.

python examples/train_offload.py --jplace_virtual_gpus=1
"""

import sys
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import optax
from absl import app, flags
from sklearn.datasets import load_digits

import jplace
import jplace.flags

EPOCHS = flags.DEFINE_integer("epochs", 10, "Passes over the data.", lower_bound=1)
GPU, PINNED = jplace.GPUPlace(0), jplace.GPUPinnedPlace(0)
BATCH, HELD_OUT = 64, 297
OPTIMIZER = optax.adam(3e-3)


def predict(params: Any, images: Any) -> jax.Array:
    return jax.nn.relu(images @ params["w0"] + params["b0"]) @ params["w1"]


def update(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
    def loss_of(params: Any) -> jax.Array:
        logits = predict(params, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, state = OPTIMIZER.update(gradients, state)
    return optax.apply_updates(params, updates), state, loss


def batches(images: np.ndarray, labels: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    rng = np.random.default_rng(0)
    for _ in range(EPOCHS.value):
        order = rng.permutation(len(images))
        for start in range(0, len(order) - BATCH + 1, BATCH):
            yield images[order[start : start + BATCH]], labels[order[start : start + BATCH]]


def initial_state(params: Any) -> Any:
    """Built on the host: twice the model's size may be just what the GPU has no room for."""
    with jplace.place_guard("cpu"):
        return jplace.put(OPTIMIZER.init(params), PINNED)


def train_offloaded(params: Any, data: Any) -> tuple[Any, list[float], int]:
    traces = 0

    def step(params: Any, state: Any, batch: Any) -> tuple[Any, Any, jax.Array]:
        nonlocal traces
        traces += 1
        params, state, loss = update(params, jplace.put(state, GPU), batch)
        return params, jplace.put(state, PINNED), loss

    jitted = jax.jit(step)
    state = initial_state(params)
    params = jplace.put(params, GPU)
    losses = []
    for batch in jplace.prefetch(batches(*data), GPU):
        params, state, loss = jitted(params, state, batch)
        losses.append(loss)
    print(f"Parameters on {jplace.place_of(params)}, Adam's state on {jplace.place_of(state)}")
    return params, [float(loss) for loss in losses], traces


def train_plain(params: Any, data: Any) -> list[float]:
    jitted, state, losses = jax.jit(update), OPTIMIZER.init(params), []
    for batch in batches(*data):
        params, state, loss = jitted(params, state, batch)
        losses.append(float(loss))
    return losses


def main(_: list[str]) -> None:
    if not GPU.is_available():
        sys.exit("This needs a GPU. Without one, pass --jplace_virtual_gpus=1.")
    jplace.set_allow_tf32_cublas(False)  # So that the two runs can be compared closely.
    digits = load_digits()
    images, labels = (digits.data / 16).astype(np.float32), digits.target
    data = images[HELD_OUT:], labels[HELD_OUT:]
    rng = np.random.default_rng(0)
    initial = {
        "w0": rng.standard_normal((64, 128), np.float32) / 8,
        "b0": np.zeros(128, np.float32),
        "w1": rng.standard_normal((128, 10), np.float32) / 11,
    }

    params, offloaded, traces = train_offloaded(initial, data)
    plain = train_plain(initial, data)
    accuracy = np.mean(predict(params, images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT])
    print(f"{len(offloaded)} steps, traced {traces} time(s), held-out accuracy {accuracy:.1%}")
    print(f"Loss {offloaded[0]:.6f} -> {offloaded[-1]:.6f}; without offload {plain[-1]:.6f}")
    if traces != 1 or not np.allclose(offloaded, plain, rtol=1e-3):
        sys.exit("The offloaded run differs.")
    print("The losses match.")


if __name__ == "__main__":
    app.run(main)
