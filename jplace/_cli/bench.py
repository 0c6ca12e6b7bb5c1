"""`jplace bench`: each direction's latency and bandwidth, beside plain JAX."""

import functools
import json
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jplace._backend import devices
from jplace._base.sizes import KIB, MIB, format_bytes
from jplace._diagnose.reports import render
from jplace._diagnose.reports.report import FORMAT_VERSION
from jplace._memory.stats import auto_place, memory_stats, memory_usage, room
from jplace._place.current import places
from jplace._place.place import CPUPlace, Place
from jplace._transfer.calls import copy, put, to_numpy

_SMALL, _LARGE = 4 * KIB, 64 * MIB


def main(*, as_json: bool) -> int:
    device = auto_place()
    free = room(memory_stats(device), memory_usage(device))
    large = _LARGE if free is None else max(_SMALL, min(_LARGE, free // 4))
    rows = [
        _measure(source, target, nbytes)
        for source, target in _directions(device)
        for nbytes in (_SMALL, large)
    ]
    kind = devices.model_name(device.device)
    if as_json:
        about = {"format_version": FORMAT_VERSION, "device_kind": kind, "jax": jax.__version__}
        print(json.dumps(about | {"results": rows}, indent=2))
        return 0
    columns = ("from", "to", "size", "jplace", "GB/s", "plain JAX", "speed-up")
    lines = [
        [
            row["from"],
            row["to"],
            format_bytes(row["nbytes"]),
            f"{row['jplace_seconds'] * 1e6:,.0f} us",
            f"{row['nbytes'] / row['jplace_seconds'] / 1e9:.2f}",
            f"{row['jax_seconds'] * 1e6:,.0f} us",
            f"{row['jax_seconds'] / row['jplace_seconds']:.2f}x",
        ]
        for row in rows
    ]
    print(f"{device} ({kind}), JAX {jax.__version__}. Medians of interleaved pairs.")
    print("Plain JAX is device_put, or device_get and a copy where that gives only a view.\n")
    print(render.table(columns, lines, right=columns[2:]))
    return 0


def _directions(device: Place) -> Iterator[tuple[Place | None, Place | None]]:
    """None stands for NumPy."""
    yield from ((None, device), (device, None))
    others = [p for p in places() if p != device and p.backend == device.backend]
    pinned = [p for p in others if p.type is not device.type and p.device_id == device.device_id]
    host = [CPUPlace()] if device != CPUPlace() and CPUPlace().is_available() else []
    for other in pinned + host:
        yield from ((other, device), (device, other))
    yield from [(device, peer) for peer in others if peer.type is device.type][:1]


def _measure(source: Place | None, target: Place | None, nbytes: int) -> dict[str, Any]:
    data = np.ones(nbytes // 4, np.float32)
    calls: tuple[Callable[[Any], Any], ...]
    if target is None:
        # On a device in host memory both would hand out a view, and time nothing.
        really = source is not None and devices.lives_in_host_memory(source.device)
        plain = (lambda x: np.array(jax.device_get(x))) if really else jax.device_get
        calls = functools.partial(to_numpy, copy=really), plain
    else:
        sharding = target.sharding
        calls = (lambda x: put(x, target)), (lambda x: jax.device_put(x, sharding))
    seconds: tuple[list[float], ...] = [], []
    for turn in range(2 * (200 if nbytes <= _SMALL else 8)):
        side = (turn + turn // 2) % 2  # Each goes first in turn.
        # A new array each time: JAX caches host reads.
        value = data if source is None else copy(data, source)
        began = time.perf_counter()
        result = jax.block_until_ready(calls[side](value))
        seconds[side].append(time.perf_counter() - began)
        del value, result
    return {
        "from": str(source or "numpy"),
        "to": str(target or "numpy"),
        "nbytes": data.nbytes,
        "jplace_seconds": statistics.median(seconds[0][1:]),
        "jax_seconds": statistics.median(seconds[1][1:]),
    }
