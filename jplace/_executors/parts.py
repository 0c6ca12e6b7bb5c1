"""With a sharding that spans processes, each process's loader yields only its own part."""

from typing import Any

from jplace._backend.jax.arrays import is_key
from jplace._transfer import targets
from jplace._transfer.calls import to_numpy
from jplace._transfer.destination import Destination, destination_of
from jplace._transfer.sources import Owner, Source, SourceTree
from jplace._transfer.targets import Choices, Target


def spans_processes(target: object) -> bool:
    if isinstance(target, list):
        return any(map(spans_processes, targets.distinct(target)))
    return isinstance(target, Destination) and not target.sharding.is_fully_addressable


def as_parts(tree: SourceTree, target: Target, choices: Any) -> tuple[SourceTree, Choices]:
    """Only where the user named such a sharding: no target, or a space, takes whole arrays."""
    given = targets.targets_at(tree, target, [source.position for source in tree.sources])
    choices = choices if isinstance(choices, list) else [choices] * len(given)
    on_host = []
    for n, source in enumerate(tree.sources):
        if spans_processes(given[n]):
            choices[n] = destination_of(choices[n].sharding, True, choices[n].format)
            if _is_local_array(source):
                on_host.append(source._replace(data=to_numpy(source.data), owner=Owner.CALLER))
    return tree.replacing(on_host), choices


def _is_local_array(source: Source) -> bool:
    return (
        source.owner is Owner.JAX
        and source.data.is_fully_addressable
        and not is_key(source.data.dtype)
    )
