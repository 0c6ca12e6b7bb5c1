"""Places GPT-2's weights where they fit, runs a job there, and checks that they come back intact.

python examples/place_model.py --jplace_virtual_gpus=1 --fraction_of_gpu_memory_to_use=0.9
"""

import logging
import sys

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags
from huggingface_hub import hf_hub_download

import jplace
import jplace.flags

MEMORY = jplace.flags.DEFINE_preferred_memory("memory", "gpu:0", "Where the weights should go.")
WEIGHTS = flags.DEFINE_string(
    "weights", None, "A safetensors file or folder; by default GPT-2's, downloaded."
)


@jax.jit
def largest_magnitude(tensor: jax.Array) -> jax.Array:
    return jnp.abs(tensor.astype(jnp.float32)).max(initial=0)


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected {argv[1:]}. Name a file with --weights.")
    logging.getLogger().setLevel(logging.WARNING)  # absl would print each HTTP request.
    path = WEIGHTS.value or hf_hub_download("openai-community/gpt2", "model.safetensors")
    try:
        original = jplace.open_safetensors(path)
        weights = jplace.put(original, MEMORY.value)
        place = jplace.place_of(weights)
    except jplace.JplaceError as error:
        sys.exit(f"Cannot place {path}: {error}")
    size = sum(tensor.nbytes for tensor in original.values()) / 2**20
    print(f"{len(weights)} tensors, {size:.0f} MiB, landed on {place}")

    # One job for each tensor: from pinned memory, only that tensor then has to fit the GPU.
    # XLA may hand it a block of twice its size.
    gpu = jplace.GPUPlace(place.device_id)
    room = "1MiB" if place == gpu else 2 * max(tensor.nbytes for tensor in original.values())
    fits = jplace.PreferredMemory.parse(str(gpu)).resolve(room) == gpu
    context = jplace.DeviceContextPool.instance().get(place if fits else "cpu")
    largest = max(map(float, context.map(largest_magnitude, weights.values())))
    expected = max(np.abs(tensor.astype(np.float32)).max(initial=0) for tensor in original.values())
    print(f"{context} found a largest magnitude of {largest:.4f}; NumPy finds {expected:.4f}")

    returned = jplace.to_numpy(weights)
    changed = [name for name in original if returned[name].tobytes() != original[name].tobytes()]
    if changed or largest != expected:
        sys.exit(f"Not intact (with x64 off, JAX narrows 64-bit types): {changed}")
    print(f"All {len(returned)} tensors came back bit for bit\n\n{jplace.memory_report(top=1)}")


if __name__ == "__main__":
    app.run(main)
