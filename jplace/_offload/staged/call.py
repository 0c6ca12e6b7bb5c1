"""Stands for an offloaded function while a transformation traces its caller."""

import weakref
from typing import Any

import jax
import numpy as np

from jplace._backend.jax import jaxprs, staged_call, thread_state
from jplace._base.lifetime.blocks import Block, Scope
from jplace._offload.cache import Traces
from jplace._offload.front import nnx_modules, supported
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.trace import Trace
from jplace._offload.staged.callee import Callee
from jplace._offload.staged.expansion import Request
from jplace._offload.timing.hardware import Hardware
from jplace._place.place import Place


class Staged:
    """The arguments are those that the user gave to `offload`."""

    def __init__(
        self,
        name: str,
        traces: Traces,
        places: tuple[Place, ...],
        budget: int | None,
        hardware: Hardware | None,
    ) -> None:
        self._name, self._traces = name, traces
        self._request = _request(name, places, budget, hardware)
        self._callees = weakref.WeakKeyDictionary[Trace, Callee]()

    def __call__(self, call: Arguments) -> Any:
        """What cannot be compiled raises only when JAX tries to, so `jax.eval_shape` works."""
        detached = call.detach_outer_modules()
        with Block(self._trace, call) as found:
            operands = [*jaxprs.opened(found.jaxpr)[1], *call.operands()]
            outputs = staged_call.bind(self._callee(found), *operands)
            if (changed := found.changed_module(call, detached)) is not None:
                self._refuse_later(
                    f"offload({self._name}) changes {call.name_of(changed)}, an NNX module from "
                    "outside the transformation around the call, so the change would be lost. "
                    "Pass the module to that transformation, as in nnx.jit(step)(module)."
                )
            result, refs = found.result(call, outputs)
        for position, value in refs.items():
            call.leaves[position][...] = value
        return result

    def _trace(self, scope: Scope, call: Arguments) -> Trace:
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            scope.enter(thread_state.options(disable_jit=False))
        if call.module_positions:
            scope.enter(nnx_modules.tracking())
        call.read(is_staged=True)
        supported.check_staged(call, self._name)
        return self._traces.find(call).trace

    def _callee(self, found: Trace) -> Callee:
        """What the function closes over comes first among its operands, since it may be traced."""
        if (known := self._callees.get(found)) is not None:
            return known
        jaxpr, constants = jaxprs.opened(found.jaxpr)
        count, variables = len(constants), [output.variable for output in found.outputs]

        def function(*arrays: Any) -> list[Any]:
            results = jax.core.eval_jaxpr(jaxpr, arrays[:count], *arrays[count:])
            return [results[n] for n in variables]

        types = [var.aval for var in (*jaxpr.constvars, *jaxpr.invars)]
        callee = self._new(jax.make_jaxpr(function)(*types), self._request)
        return self._callees.setdefault(found, callee)

    def _new(self, jaxpr: Any, request: Request | str) -> Callee:
        return Callee(self._name, jaxpr, request, thread_state.x64_enabled())

    def _refuse_later(self, message: str) -> None:
        (marker,) = staged_call.bind(self._new(jax.make_jaxpr(lambda: np.True_)(), message))
        jax.debug.callback(lambda _: None, marker)  # An effect, or JAX might drop the call.


def _request(
    name: str, places: tuple[Place, ...], budget: int | None, hardware: Hardware | None
) -> Request | str:
    start = f"offload({name}) was called under jit, grad or another transformation"
    inside = f"move the transformation inside, as in offload(jax.grad({name}))"
    if len(places) > 1:
        return (
            f"{start}, where the caller's program chooses the devices, but it has {len(places)} "
            f"places. Leave them out and call it inside jax.shard_map, or {inside}."
        )
    if budget is None:
        return (
            f"{start}, where it cannot know how much memory the caller's program leaves. Give a "
            f"budget for its temporaries, as in offload({name}, budget='1GiB'). To stream arrays "
            f"from the host, leave out jit and {inside}."
        )
    return Request(budget, hardware, places[0] if places else None)
