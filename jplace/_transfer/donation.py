"""`put(..., donate=True)`: frees the sources once their data is safe."""

from typing import Any

import numpy as np

from jplace._backend.jax import arrays
from jplace._base.errors import TransferError
from jplace._base.trees.prefix import MismatchError, spread
from jplace._memory import ledger
from jplace._transfer.sources import Owner, SourceTree


def donated_arrays(tree: SourceTree, donate: Any) -> list[Any]:
    """The JAX arrays that `donate` gives up: it is a bool, or a tree of them like a target's."""
    sources = tree.owned_by(Owner.JAX)
    positions = [source.position for source in sources]
    try:
        flags = spread(donate, _is_flag, tree.structure, tree.leaves, positions)
    except MismatchError as reason:
        raise TransferError(f"donate {reason}. Give True, or a tree like the data.") from None
    for position in positions:
        if not _is_flag(flags[position]):
            raise TransferError(f"donate={flags[position]!r} is no bool. Give True or False.")
    return [source.data for source in sources if flags[source.position]]


def _is_flag(value: object) -> bool:
    return value is None or isinstance(value, bool | np.bool_)


def free(donated: list[Any], tree: SourceTree, leaves: list[Any]) -> None:
    """Deletes the donated arrays that share no buffer with a result. The results must be ready.

    A result may alias its source, and deleting either would free both.
    """
    kept = set().union(*(arrays.addresses(leaves[s.position]) for s in tree.owned_by(Owner.JAX)))
    unused = [array for array in donated if kept.isdisjoint(arrays.addresses(array))]
    for array in unused:
        if not array.is_deleted():
            array.delete()
            ledger.note_deleted(array)
