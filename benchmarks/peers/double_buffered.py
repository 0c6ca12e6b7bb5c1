"""The loop that people write to overlap copies with computation."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax


def double_buffered(pieces: Sequence[Any], sharding: jax.sharding.Sharding) -> Iterator[Any]:
    """Each piece on the device, with the next one's copy already started."""
    ahead = jax.device_put(pieces[0], sharding)
    for following in pieces[1:]:
        piece, ahead = ahead, jax.device_put(following, sharding)
        yield piece
    yield ahead
