"""GPT-2 from its file to the device: the time, and the host memory beyond the result.

The file is Hugging Face's if that is in the local cache, and else one with the same shapes.
"""

import contextlib
import ctypes
import functools
import multiprocessing
import tempfile
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import jax
import safetensors.flax
import safetensors.numpy

import jplace
from benchmarks.pairs import (
    interleave,
    is_installed,
    report,
    report_size,
    seconds_of,
    skip,
    use_gpu,
)
from benchmarks.peers.gpt2_by_hand import seeded_weights
from examples import gpt2
from tools.cuda_standin import controls
from tools.host_memory import anonymous_bytes, heap_bytes

OURS, NARROWED = "`put`", "`put` with `dtype=jnp.bfloat16`"
FLAX = "`safetensors.flax.load_file`"
LOADERS: dict[str, Callable[[str], Any]] = {
    OURS: lambda path: jplace.put(jplace.open_safetensors(path), "gpu:0"),
    NARROWED: lambda path: jplace.put(jplace.open_safetensors(path), "gpu:0", dtype="bfloat16"),
    FLAX: safetensors.flax.load_file,
    "`safetensors.numpy.load_file` and `device_put`": lambda path: jax.device_put(
        safetensors.numpy.load_file(path)
    ),
    "`device_put` of the mapped arrays": lambda path: jax.device_put(
        dict(jplace.open_safetensors(path))
    ),
}


def checkpoint(folder: Path) -> str:
    with contextlib.suppress(ImportError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(path := try_to_load_from_cache(gpt2.REPOSITORY, "model.safetensors"), str):
            return path
    fetch = f"hf download {gpt2.REPOSITORY} model.safetensors"
    skip("GPT-2's real file, for a seeded one", f"it is not in the cache (`{fetch}`)")
    safetensors.numpy.save_file(seeded_weights(), path := str(folder / "model.safetensors"))
    return path


def seconds_to_load(load: Callable[[], Any]) -> float:
    """With no warm staging buffer left from the round before, as in a new process."""
    jplace.synchronize()
    jplace.empty_cache()
    kept = []
    return seconds_of(lambda: kept.append(jax.block_until_ready(load())))


def speed(path: str, folder: Path) -> None:
    loads: dict[str, Callable[[], Any]] = {
        name: functools.partial(load, path) for name, load in LOADERS.items() if name != NARROWED
    }
    if is_installed("orbax", "the rows beside Orbax"):
        import orbax.checkpoint as ocp

        weights = loads[OURS]()
        orbax = ocp.StandardCheckpointer()
        orbax.save(folder / "orbax", weights)
        orbax.wait_until_finished()
        wanted = jax.tree.map(ocp.utils.to_shape_dtype_struct, weights)
        del weights
        loads["Orbax's restore"] = lambda: orbax.restore(folder / "orbax", wanted)
    sides = {name: functools.partial(seconds_to_load, load) for name, load in loads.items()}
    compare("GPT-2 from the page cache", sides)
    if controls.ACTIVE:  # Whose bus is a copy on the same cores.
        with controls.timing(skip_copies=True):
            compare("the same, the host's share only", sides)


def compare(work: str, sides: Mapping[str, Callable[[], float]]) -> None:
    ours, *theirs = interleave(*sides.values(), rounds=12, self_timed=True)
    for peer, times in zip(list(sides)[1:], theirs, strict=True):
        target = 2.5 if peer == FLAX else None
        report(work, ours, peer, times, at_least=target)


def extra_bytes(name: str, path: str) -> int:
    """The peak of one load in this process, which must be new, sampled every millisecond."""
    is_on_host = jplace.Place(start()).device.platform == "cpu"
    in_use = anonymous_bytes if is_on_host else heap_bytes
    jax.numpy.ones(1).block_until_ready()
    ctypes.CDLL(None).malloc_trim(0)  # Or freed pages that are used again would hide some.
    before, samples, done = in_use(), [], threading.Event()

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(in_use())

    (sampler := threading.Thread(target=sample)).start()
    weights = jax.block_until_ready(LOADERS[name](path))
    done.set()
    sampler.join()
    result = sum(each.nbytes for each in weights.values()) if is_on_host else 0
    return max(in_use(), *samples) - before - result


def start() -> str:
    return "gpu:0" if controls.ACTIVE else use_gpu()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoint(Path(folder))
        for name in LOADERS:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                extra = fresh.submit(extra_bytes, name, path).result()
            target = 0.1 if name in (OURS, NARROWED) else None
            work = f"extra host memory, {name}"
            report_size(work, extra, "the file", Path(path).stat().st_size, target)
        start()
        speed(path, Path(folder))


if __name__ == "__main__":
    main()
