import jax
import pytest

import jplace


@pytest.fixture
def uploads(transfers, gpu):
    """The bytes of each array that jplace's transfers put on the GPU."""
    sizes = []
    transfers.after = lambda made: sizes.extend(
        array.nbytes for array in jax.tree.leaves(made) if jplace.place_of(array) == gpu
    )
    return sizes
