import jax
import pytest

import jplace
from jplace._offload.passes import unroll


@pytest.fixture
def uploads(transfers, gpu):
    """The bytes of each array that jplace's transfers put on the GPU."""
    sizes = []
    transfers.after = lambda made: sizes.extend(
        array.nbytes for array in jax.tree.leaves(made) if jplace.place_of(array) == gpu
    )
    return sizes


@pytest.fixture
def long_loops(monkeypatch):
    """Every loop that streams is launched as one of thousands of trips would be."""
    monkeypatch.setattr(unroll, "_MOST_TRIPS", 1)
