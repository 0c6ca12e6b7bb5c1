"""Sends a checked tree: one plan for the fixed destinations, and one for each `PreferredMemory`."""

import functools
from typing import Any

from jplace._backend.jax import arrays
from jplace._place.place import Place
from jplace._transfer.destination import Destination, place_destination
from jplace._transfer.plan import execute, plan_transfer
from jplace._transfer.preferred import PreferredMemory, first_that_works
from jplace._transfer.sources import Owner, SourceTree
from jplace._transfer.targets import Choices, distinct


def send(tree: SourceTree, to: Choices, force_copy: bool = False, wait: bool = False) -> Any:
    """The moved tree. A failure leaves nothing behind."""
    return tree.structure.unflatten(send_leaves(tree, to, force_copy, wait))


def send_leaves(
    tree: SourceTree, to: Any, force_copy: bool = False, wait: bool = False
) -> list[Any]:
    if isinstance(to, PreferredMemory):
        return first_that_works(to, functools.partial(_attempt, tree, force_copy, wait))
    if type(to) is not list or PreferredMemory not in set(map(type, to)):
        return execute(plan_transfer(tree, to, force_copy), wait)
    # Fixed destinations go first, so that a `PreferredMemory` cannot take their room.
    required = [each if isinstance(each, Destination) else None for each in to]
    leaves = list(execute(plan_transfer(tree, required, force_copy), wait))
    try:
        for wish in [each for each in distinct(to) if isinstance(each, PreferredMemory)]:
            sources = [s for s, each in zip(tree.sources, to, strict=True) if each == wish]
            part = SourceTree(tree.structure, leaves, sources)
            leaves[:] = first_that_works(wish, functools.partial(_attempt, part, force_copy, wait))
    except BaseException:
        leaves.clear()  # The traceback holds this list.
        raise
    return leaves


def _attempt(tree: SourceTree, force_copy: bool, wait: bool, place: Place, last: bool) -> list[Any]:
    to = place_destination(place)
    plan = plan_transfer(tree, to, force_copy=force_copy)
    if not (wait or last or to.is_cuda):
        # A copy between devices may report a lack of memory only when it is waited for.
        moving = [
            r.source for r in plan.rows() if r.route.allocates and r.source.owner is Owner.JAX
        ]
        wait = bool(moving) and all(arrays.plain(source.data).is_ready() for source in moving)
    return execute(plan, wait=wait, has_fallback=not last)
