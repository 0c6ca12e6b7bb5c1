"""Refuses a call that the host has no memory for. The system would kill the process instead."""

from collections.abc import Sequence
from typing import Any

from jplace._backend import host
from jplace._base.errors import OutOfMemoryError
from jplace._base.sizes import MIB, format_bytes
from jplace._offload.ir.program import Plan
from jplace._offload.runtime import host_results
from jplace._offload.timing.host_memory import host_bytes, result_bytes
from jplace._transfer import staging

_UNCHECKED = 64 * MIB  # Asking the system would be a noticeable part of so small a call.


def require_host_room(plan: Plan, arrays: Sequence[Any], name: str) -> None:
    """After the first call only results count: pools may have kept the rest of what it took."""
    programs = plan.programs.values()
    if plan.has_run and sum(map(result_bytes, programs)) < _UNCHECKED:
        return
    given = zip(plan.inputs, arrays, strict=True)
    own = {value for value, array in given if host_results.own_data(array) is not None}
    results = sum(result_bytes(x, x.reusable & own) for x in programs)
    needed = results if plan.has_run else sum(host_bytes(x, x.reusable & own) for x in programs)
    if needed < _UNCHECKED or needed <= host.memory()[0]:
        return
    staging.empty_cache()
    if needed <= (available := host.memory()[0] + host.free_swap_bytes()):
        return
    if 2 * results > needed:
        way_out = "Return less, or split the call."
    else:
        way_out = "A larger budget or a smaller batch would leave less on the host."
    raise OutOfMemoryError(
        f"{name} needs {format_bytes(needed)} of host memory beside its arguments, "
        f"{format_bytes(results)} of it for results, but {format_bytes(available)} is available. "
        f"{way_out}"
    )
