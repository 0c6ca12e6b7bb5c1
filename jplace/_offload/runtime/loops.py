"""The loops that the host runs, a run of the body's program for each iteration."""

from collections.abc import Callable
from typing import Any, TypeAlias

from jplace._offload.ir import boxes
from jplace._offload.ir.graph import Node, Reshape, Slice, Value, stored_type
from jplace._offload.passes.control import control_of
from jplace._offload.runtime import host_results
from jplace._offload.runtime.host_arrays import Array, HostArray
from jplace._transfer import parallel

_Body: TypeAlias = Callable[[list[Array]], list[Any]]


def run_while(body: _Body, node: Node, goes_on: HostArray, operands: list[Array]) -> list[Array]:
    count = control_of(node).constants
    constants, carry = operands[:count], operands[count:]
    while goes_on.numpy().any():
        *carry, goes_on = body([*constants, *carry])
    return carry


def run_scan(body: _Body, node: Node, operands: list[Array]) -> list[Array]:
    control = control_of(node)
    first_sliced = control.constants + control.carried
    constants, carry = operands[: control.constants], operands[control.constants : first_sliced]
    sliced = list(zip(operands, node.inputs, strict=True))[first_sliced:]
    types = (stored_type(value.shape, value.dtype) for value in node.outputs[control.carried :])
    stacks = [host_results.aligned(*each) for each in types]
    for n in range(control.length)[:: -1 if control.reverse else 1]:
        outputs = body([*constants, *carry, *(_row(*each, n) for each in sliced)])
        carry, rows = outputs[: control.carried], outputs[control.carried :]
        pairs = zip(stacks, rows, strict=True)
        parallel.copy_all([(stack[n, ...], row.numpy()) for stack, row in pairs])
    return [*carry, *map(HostArray, stacks)]


def _row(array: Array, value: Value, n: int) -> HostArray:
    assert isinstance(array, HostArray)
    return array.view((Slice(boxes.along(value.shape, 0, n, n + 1)), Reshape(value.shape[1:])))
