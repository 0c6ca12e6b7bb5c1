"""The routes that have two legs. `leg` runs one of them, by the table of routes."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax

from jplace._backend.jax import arrays
from jplace._backend.jax.arrays import is_key
from jplace._transfer.destination import NUMPY, Destination, destination_of
from jplace._transfer.routes import device_copies
from jplace._transfer.sources import Owner, Source, of_array

# (sources, destination, force_copy) -> the results, in the sources' order.
Leg: TypeAlias = Callable[[list[Source], Any, bool], list[Any]]


def through_host(leg: Leg, sources: list[Source], to: Destination) -> list[Any]:
    to = destination_of(to.sharding, False, to.format)  # These arrays are whole, not parts.
    raw = [jax.random.key_data(s.data) if is_key(s.data.dtype) else s.data for s in sources]
    read = leg([of_array(0, array) for array in raw], NUMPY, True)
    hosts = list(map(_on_host, sources, read))
    return [
        jax.random.wrap_key_data(array, impl=jax.random.key_impl(s.data))
        if is_key(s.data.dtype)
        else array
        for s, array in zip(sources, leg(hosts, to, True), strict=True)
    ]


def _on_host(source: Source, array: Any) -> Source:
    dtype = array.dtype if is_key(source.data.dtype) else source.dtype
    # A read-only result may be a view of the source.
    owner = Owner.PRIVATE if array.flags.writeable and array.dtype == dtype else Owner.CALLER
    return Source(source.position, array, dtype, source.weak, owner)


def or_through_host(
    run: Callable[..., list[Any]], leg: Leg, sources: list[Source], to: Destination
) -> list[Any]:
    """JAX 0.12 cannot copy a pinned array that a computation produced, but can read it."""
    try:
        return run(sources, to)
    except jax.errors.JaxRuntimeError as error:
        if "Unsupported layout" not in str(error):
            raise
    return through_host(leg, sources, to)


# The rest take one source at a time, so that only one leaf's intermediate copy exists.


def convert_on_host(leg: Leg, sources: list[Source], to: Destination) -> list[Any]:
    return [through_host(leg, [source], to)[0] for source in sources]


def convert_first(leg: Leg, sources: list[Source], to: Destination) -> list[Any]:
    results: list[Any] = []
    for source in sources:
        if results and not to.holds(source.data):
            results[-1].block_until_ready()  # A queued copy keeps its intermediate.
        results += leg([of_array(0, device_copies.converted(source.data, source.dtype))], to, False)
    return results


def sum_first(leg: Leg, sources: list[Source], to: Any) -> list[Any]:
    return [leg([of_array(0, device_copies.summed(s.data))], to, False)[0] for s in sources]


def place_first(leg: Leg, sources: list[Source], to: Destination) -> list[Any]:
    """For a layout or an unreduced sharding, which only a program on the devices can make."""
    sharding = arrays.reduced(to.sharding) if to.is_unreduced else to.sharding
    first = destination_of(sharding, to.takes_parts)
    return [device_copies.finished(leg([source], first, True)[0], to) for source in sources]
