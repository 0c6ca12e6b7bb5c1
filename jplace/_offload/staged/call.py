"""Stands for an offloaded function while a transformation traces its caller."""

import functools
from typing import Any

from jplace._backend.jax import shapes_only
from jplace._base.lifetime.blocks import Block, Scope
from jplace._offload.cache import Traces
from jplace._offload.front import nnx_modules, supported
from jplace._offload.front.arguments import Arguments
from jplace._offload.front.trace import Trace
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

    def __call__(self, call: Arguments) -> Any:
        """For `jax.eval_shape`. It changes no module or Ref, and under `jit` it raises."""
        call.detach_modules()
        with Block(self._trace, call) as found:
            avals = [found.jaxpr.out_avals[output.variable] for output in found.outputs]
            refuse = functools.partial(supported.refuse_transformation, self._name)
            inputs = [*call.arrays, *found.constants]
            return found.result(call, shapes_only.bind(refuse, inputs, avals))[0]

    def _trace(self, scope: Scope, call: Arguments) -> Trace:
        if call.module_positions:
            scope.enter(nnx_modules.tracking())
        call.read()
        return self._traces.find(call).trace
