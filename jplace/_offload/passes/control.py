"""Loops and branches that are too large for one program: unrolled, or left for the host to run."""

import dataclasses
import enum
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

from jplace._backend.jax import jaxprs
from jplace._offload.ir import ops
from jplace._offload.ir.graph import Graph, Home, Limits, Node, Op, Runs, Value

if TYPE_CHECKING:
    from jplace._offload.passes.lower import Flattener

_MOST_UNROLLED = 256


@dataclasses.dataclass(eq=False)
class Cell:
    """A Ref, as the value that it holds at this point of the program."""

    value: Value


Operand: TypeAlias = Value | Cell
Body: TypeAlias = Callable[["Flattener", list[Value]], list[Value]]


class ControlKind(enum.Enum):
    COND = enum.auto()  # Takes the branch's number, then the constants.
    WHILE = enum.auto()  # Takes whether to start. Its body also gives whether to go on.
    SCAN = enum.auto()  # Takes arrays to slice last. Its body also gives slices to stack.


@dataclasses.dataclass(frozen=True)
class Control:
    """A body's inputs are the node's, less a first one that only steers: constants, then what is
    carried. Its results and the node's outputs start with what is carried."""

    kind: ControlKind
    bodies: Sequence[Body]
    constants: int
    carried: int = 0
    length: int = 0
    reverse: bool = False

    @property
    def first(self) -> int:
        """The position of a body's first input among the node's."""
        return 0 if self.kind is ControlKind.SCAN else 1

    def carry_position(self, output: int) -> int | None:
        return self.first + self.constants + output if output < self.carried else None


def control_of(node: Node) -> Control:
    control: Control = node.op.params["control"]
    return control


def value_of(operand: Operand) -> Value:
    return operand.value if isinstance(operand, Cell) else operand


def expand(to: "Flattener", eqn: Any, operands: list[Any]) -> list[Value]:
    """Adds the nodes for a `scan`, `while` or `cond`, and returns its outputs."""
    by_name = {"scan": _scan, "while": _while, "cond": _cond}
    return by_name[eqn.primitive.name](to, eqn, operands)


class _Closure:
    """A body's constant operands. The Refs among them are carried instead."""

    def __init__(self, operands: Sequence[Operand]) -> None:
        self._operands = operands
        self.cells = list(dict.fromkeys(each for each in operands if isinstance(each, Cell)))
        self.values = list(dict.fromkeys(each for each in operands if isinstance(each, Value)))
        self.inputs = [*self.values, *map(value_of, self.cells)]

    def inside(self, inputs: list[Value]) -> tuple[list[Operand], list[Cell], list[Value]]:
        """From a body's inputs: its operands, the cells among them, and the other inputs."""
        cells = list(map(Cell, inputs[len(self.values) : len(self.inputs)]))
        inner: dict[Any, Any] = dict(
            zip([*self.values, *self.cells], [*inputs[: len(self.values)], *cells], strict=True)
        )
        return [inner[each] for each in self._operands], cells, inputs[len(self.inputs) :]

    def add(self, to: "Flattener", eqn: Any, control: Control, inputs: list[Value]) -> list[Value]:
        held = [Value(cell.value.shape, cell.value.dtype) for cell in self.cells]
        outputs = [Value(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
        name, params = eqn.primitive.name, {"control": control}
        op = Op(name, lambda *_: (), None, params, Runs.AS_CONTROL, bool(eqn.effects))
        to.add(op, inputs, [*held, *outputs])
        for cell, value in zip(self.cells, held, strict=True):
            cell.value = value
        return outputs


def _cond(to: "Flattener", eqn: Any, operands: list[Any]) -> list[Value]:
    branches = eqn.params["branches"]
    if operands[0].home is Home.LITERAL:
        return to.inline(branches[int(operands[0].constant)], operands[1:])
    closure = _Closure(operands[1:])

    def body_of(branch: Any) -> Body:
        def body(to: "Flattener", inputs: list[Value]) -> list[Value]:
            inner, cells, _ = closure.inside(inputs)
            outputs = to.inline(branch, inner)
            return [*map(value_of, cells), *outputs]

        return body

    control = Control(ControlKind.COND, list(map(body_of, branches)), len(closure.inputs))
    return closure.add(to, eqn, control, [operands[0], *closure.inputs])


def _while(to: "Flattener", eqn: Any, operands: list[Any]) -> list[Value]:
    test, step = eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]
    tested = eqn.params["cond_nconsts"]
    constants = tested + eqn.params["body_nconsts"]
    closure, carry = _Closure(operands[:constants]), operands[constants:]
    (starts,) = to.inline(test, [*operands[:tested], *carry])

    def body(to: "Flattener", inputs: list[Value]) -> list[Value]:
        inner, cells, old = closure.inside(inputs)
        new = to.inline(step, [*inner[tested:], *old])
        if starts.shape:  # Under vmap, the examples that have finished keep their values.
            (active,) = to.inline(test, [*inner[:tested], *old])
            new = [_where(to, active, *pair) for pair in zip(new, old, strict=True)]
        goes_on = to.inline(test, [*inner[:tested], *new])
        return [*map(value_of, cells), *new, *goes_on]

    control = Control(
        ControlKind.WHILE, [body], len(closure.values), len(closure.cells) + len(carry)
    )
    return closure.add(to, eqn, control, [starts, *closure.inputs, *carry])


def _where(to: "Flattener", active: Value, new: Value, old: Value) -> Value:
    mask = to.spread(active, new.shape, tuple(range(len(active.shape))))
    return to.one(ops.SELECT, [mask, new, old], new.shape, new.dtype)


def _scan(to: "Flattener", eqn: Any, operands: list[Any]) -> list[Value]:
    constants, carried = jaxprs.scan_counts(eqn.params)
    length, reverse, step = eqn.params["length"], eqn.params["reverse"], eqn.params["jaxpr"]
    fixed, carry = operands[:constants], operands[constants : constants + carried]
    sliced = operands[constants + carried :]
    if length and _holds_layers(fixed, sliced, length, to.limits):
        rows: list[list[Value]] = [[]] * length
        for n in reversed(range(length)) if reverse else range(length):
            outputs = to.inline(step, [*fixed, *carry, *(to.layer(each, n) for each in sliced)])
            carry, rows[n] = outputs[:carried], outputs[carried:]
        return [*carry, *map(to.stacked_layers, zip(*rows, strict=True))]

    # The host slices what it holds. The body slices what is on the place, by the step's number.
    placed = [each for each in sliced if each.home is Home.DEVICE]
    streamed = [each for each in sliced if each.home is not Home.DEVICE]
    numbers = np.arange(length, dtype=np.int32)
    closure = _Closure([*fixed, *placed])

    def body(to: "Flattener", inputs: list[Value]) -> list[Value]:
        inner, cells, rest = closure.inside(inputs)
        number, *slices = rest[carried:]
        taken = dict(zip(streamed, slices, strict=True))
        for outer, array in zip(placed, inner[constants:], strict=True):
            op = ops.function_op("dynamic_index", _row)
            taken[outer] = to.one(op, [value_of(array), number], outer.shape[1:])
        outputs = to.inline(step, [*inner[:constants], *rest[:carried], *map(taken.get, sliced)])  # type: ignore[list-item]
        return [*map(value_of, cells), *outputs]

    counts = len(closure.values), len(closure.cells) + carried
    inputs = [*closure.inputs, *carry, Value((length,), numbers.dtype, Home.HOST, numbers)]
    control = Control(ControlKind.SCAN, [body], *counts, length, reverse)
    return closure.add(to, eqn, control, [*inputs, *streamed])


def _row(array: Any, number: Any) -> Any:
    return jax.lax.dynamic_index_in_dim(array, number, keepdims=False)


def _holds_layers(fixed: list[Operand], sliced: list[Value], length: int, limits: Limits) -> bool:
    """Whether most data differs from step to step. Unrolled, its copies can be queued ahead."""
    per_step = sum(value.nbytes for value in sliced)
    shared = sum(value_of(operand).nbytes for operand in fixed)
    return length <= _MOST_UNROLLED and per_step >= min(shared, limits.tile)


def assign_homes(graph: Graph, limits: Limits) -> None:
    """Decides which outputs of each loop and branch are on the host. Small ones are not."""
    for node in graph.nodes:
        if node.op.runs is not Runs.AS_CONTROL:
            continue
        control = control_of(node)
        count = len(node.outputs) if control.kind is ControlKind.COND else control.carried
        left = limits.tile if control.kind is ControlKind.COND else limits.kept
        for output in sorted(node.outputs[:count], key=lambda value: value.cost):
            left -= output.cost
            if left < 0 and output.home is Home.TEMPORARY:
                output.home = Home.HOST
        for output in node.outputs[count:]:
            output.home = Home.HOST


def donations(node: Node, graph: Graph) -> dict[int, int]:
    """By output, the position of the input whose device buffer a loop or branch takes over."""
    control, found = control_of(node), {}
    for n, output in enumerate(node.outputs):
        if (position := control.carry_position(n)) is not None and not output.is_on_host:
            found[n] = position
        elif output in graph.overwrites:
            found[n] = node.inputs.index(graph.overwrites[output])
    return found


def input_homes(node: Node, graph: Graph, limits: Limits) -> list[Home]:
    """Where each of the node's inputs is for its bodies. The first may only steer."""
    control = control_of(node)
    homes = [Home.HOST] * len(node.inputs)
    left = limits.tile
    constants = range(control.first, control.first + control.constants)
    for position in sorted(constants, key=lambda n: node.inputs[n].cost):
        value = node.inputs[position]
        if not value.is_on_host and value.cost <= left:
            left -= value.cost
            homes[position] = Home.LITERAL if value.home is Home.LITERAL else Home.DEVICE
        elif control.kind is not ControlKind.COND or value.home is Home.STABLE:
            homes[position] = Home.STABLE
    for position in donations(node, graph).values():
        homes[position] = Home.DEVICE
    return homes
