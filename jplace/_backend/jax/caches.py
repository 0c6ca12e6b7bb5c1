"""The arrays that JAX's caches keep alive."""

import gc

import jax
from jax.extend.core import ClosedJaxpr, Literal


def closed_over_ids() -> set[int]:
    """The ids of the arrays that traced functions closed over. Linear in the size of the heap."""
    values: list[object] = []
    # Not get_objects: holding another thread's unfinished tuple makes that thread fail.
    for each in gc.get_referrers(ClosedJaxpr, Literal):
        if type(each) is ClosedJaxpr:
            values += each.consts
        elif type(each) is Literal:
            values.append(each.val)
    return {id(value) for value in values if isinstance(value, jax.Array)}
