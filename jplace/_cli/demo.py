"""`jplace demo`: the main job end to end, with every result checked against NumPy."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np

import jplace
from jplace._backend import diagnosis
from jplace._base.sizes import format_bytes
from jplace._memory.ledger import describe


def main() -> int:
    if jplace.settings()["virtual_gpus"].source == "default" and not has_gpu():
        print("No GPU found (jplace info says why), so this runs on 2 virtual GPUs: CPU devices.\n")
        jplace.configure(virtual_gpus=2)
    gpus = [jplace.GPUPlace(n) for n in range(max(1, jplace.device_count("gpu")))]
    first, last = gpus[0], gpus[-1]
    rng = np.random.default_rng(0)
    x, w0, w1 = (rng.standard_normal((512, 512), np.float32) / 16 for _ in range(3))
    expected = np.tanh(np.tanh(x @ w0) @ w1)
    checks = []

    def check(what: str, passed: bool) -> None:
        checks.append(passed)
        print(f"{'ok' if passed else 'FAILED':<7}{what}")

    @jax.jit
    def layer(w: jax.Array, x: jax.Array) -> jax.Array:
        return jnp.tanh(jnp.matmul(x, w, precision="highest"))

    def close(result: jax.Array) -> bool:
        return bool(np.allclose(jplace.to_numpy(result), expected, atol=1e-4))

    def model(weights: list[np.ndarray], x: jax.Array) -> object:
        return layer(weights[1], layer(weights[0], x))

    with jplace.offload(model, first, budget="1MiB") as offloaded:
        rows = jplace.to_numpy(offloaded([w0, w1], x[:8]))
        peak = offloaded.plan([w0, w1], x[:8]).peak_bytes
    what = f"offloaded a model of 2 MiB, which took {format_bytes(peak)} of {describe(first)}"
    check(what, np.allclose(rows, expected[:8], atol=1e-4) and peak < w0.nbytes)

    buffer = w0.copy()
    weights = jplace.put(buffer, first)
    buffer[:] = 0
    check(f"put on {describe(first)}, then overwrote the source", np.array_equal(weights, w0))

    pinned = jplace.copy_async(weights, "gpu_pinned").result()
    check(
        f"copied to pinned memory and on to {last}", np.array_equal(jplace.copy(pinned, last), w0)
    )

    with warnings.catch_warnings(record=True) as caught, jplace.memory_limit(first, "1KiB"):
        warnings.simplefilter("always")
        spilled = jplace.put(w1, jplace.PreferredMemory(jplace.MemoryType.GPU))
    fell_back = jplace.place_of(spilled) != first and np.array_equal(spilled, w1)
    check(f"fell back under a limit: {' '.join(str(w.message) for w in caught)}", fell_back)

    context = jplace.DeviceContextPool.instance().get(first)
    result = context.submit(lambda x, a, b: layer(b, layer(a, x)), x, weights, spilled).result()
    check(f"ran two layers on the context of {first}", close(result))

    with jplace.create_engine() as engine:
        hidden = engine.compute(layer, weights, engine.new_variable(x), place=first)
        result = engine.wait_for_var(engine.compute(layer, w1, hidden, place=last))
    check(f"ran them through the engine, on {first} then {last}", close(result))

    with jplace.OffloadStore(first, budget=2 * w0.nbytes) as store:
        store.update(first=w0, second=w1)
        result = jplace.put(x, first)
        for w in store.stream():
            result = layer(w, result)
    check("streamed them from an offload store", close(result))

    print(f"\n{jplace.memory_report(top=0)}")
    return 0 if all(checks) else 1


def has_gpu() -> bool:
    """Asks in another process: virtual GPUs can be set up only before JAX starts in this one."""
    if not diagnosis.gpu_plugin_installed():
        return False
    probe = "import jax, sys; sys.exit(jax.default_backend() != 'gpu')"
    return subprocess.run([sys.executable, "-c", probe], capture_output=True).returncode == 0
