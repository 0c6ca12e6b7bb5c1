"""`jax.debug_nans` and `jax.debug_infs`: checks a call's results, and finds the line at fault.

As under `jit`, only a result counts, since a later step may well mask a NaN. The call is then run
again, one operation at a time.
"""

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jplace._backend import devices, tuning
from jplace._memory import origins
from jplace._offload.ir.evaluate import evaluate_stored, run_loop
from jplace._offload.ir.graph import Node
from jplace._offload.ir.program import Program, Step
from jplace._offload.passes import footprint

Invalid: TypeAlias = Literal["nan", "inf"]
_KINDS: tuple[Invalid, ...] = ("nan", "inf")


def debugged() -> list[Invalid]:
    """The kinds of value that JAX has been told to raise for."""
    return [kind for kind in _KINDS if getattr(jax.config, f"jax_debug_{kind}s")]


def is_among(kind: Invalid, arrays: Iterable[Any]) -> bool:
    return any(_holds(kind, x) for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact))


def _holds(kind: Invalid, array: Any) -> bool:
    # JAX would move an uncommitted result to the device, which it may not fit.
    is_on_host = not isinstance(array, jax.Array) or devices.lives_in_host_memory(array.device)
    return bool(getattr(np, f"is{kind}")(array).any() if is_on_host else _any_is(kind, array))


# These run while the call's arrays fill the device, where the autotuner may have no room.
_untuned = functools.partial(jax.jit, compiler_options=tuning.UNTUNED)


@functools.partial(_untuned, static_argnums=0)
def _any_is(kind: Invalid, array: jax.Array) -> Any:
    return getattr(jnp, f"is{kind}")(array).any()


def fits_unfused(program: Program, budget: int) -> bool:
    """One operation at a time, the values that XLA had fused away exist too."""
    sizes = (x.nbytes + footprint.intermediate_bytes(x) for x in program.segments())
    return max(sizes, default=0) <= budget


class Search:
    """Launches steps in place of their executables, and raises where the value first appears."""

    def __init__(self, kind: Invalid, name: str) -> None:
        self._kind, self._name = kind, name
        self._first_reader: Node | None = None
        self._ops: dict[Hashable, Any] = {}

    def launch(self, step: Step, arrays: Sequence[Any]) -> Sequence[Any]:
        with jax.default_device(device := step.executable.device):
            outputs = evaluate_stored(step.nodes, step.inputs, step.outputs, arrays, self._watched)
        # An output may be an input itself, which the run goes on to delete.
        return jax.device_put(outputs, device, may_alias=False)  # type: ignore[no-any-return]

    def _watched(self, node: Node, operands: Sequence[Any]) -> Sequence[Any]:
        if node.op.key not in self._ops:
            self._ops[node.op.key] = _untuned(node.op.apply)
        with jax.disable_jit(False):
            outputs: Sequence[Any] = self._ops[node.op.key](*operands)
            if not is_among(self._kind, outputs):
                return outputs
            is_inherited = is_among(self._kind, operands)
        if node.op.loop is not None and not is_inherited:
            with jax.disable_jit():  # JAX then runs the trips from Python.
                run_loop(node.op.loop, self._watched, *operands)
        if not is_inherited:
            raise FloatingPointError(self._encountered(node))
        self._first_reader = self._first_reader or node
        return outputs

    def not_found(self) -> FloatingPointError:
        """For a run in which no operation made the value."""
        if (node := self._first_reader) is not None:
            return FloatingPointError(
                f"{self._encountered(node)}. It came from an argument or a constant."
            )
        return FloatingPointError(
            f"invalid value ({self._kind}) in a result of {self._name}. It comes from an argument "
            "or a constant, or appears only when XLA fuses the operations."
        )

    def _encountered(self, node: Node) -> str:
        where = origins.label(*node.stack) or self._name
        return f"invalid value ({self._kind}) encountered in {node.op.name} at {where}"
