"""A jaxpr becomes a graph, whatever the budget.

Calls are inlined, scans, while loops and branches become loops, Refs become plain values, and
JAX's many ways to slice, join and reshape become one op for each.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.extend.core import Literal

from jplace._backend.jax import jaxprs
from jplace._offload.front import supported
from jplace._offload.ir import boxes, ops
from jplace._offload.ir.builder import Builder
from jplace._offload.ir.evaluate import loop_op
from jplace._offload.ir.graph import Graph, Home, Loop, Op, Rows, Value

HomeOf: TypeAlias = Callable[[Any], Home]  # For an array that the function closes over.

# These steer placement, which is the plan's now, or only JAX's transformations.
IDENTITIES = frozenset(("device_put", "sharding_constraint", "name", "stop_gradient"))
LOWERED = frozenset("cond freeze new_ref scan split squeeze stack tile unstack while".split())  # noqa: SIM905


@dataclasses.dataclass(eq=False)
class _Cell:
    """A Ref, as the value that it holds at this point of the program."""

    value: Value


_Operand: TypeAlias = Value | _Cell


def lower(closed: Any, inputs: Sequence[Value], platform: str, home_of: HomeOf) -> Graph:
    to = Lowering(platform, home_of)
    to.makes_views = False  # In one whole program, a host array is sent once.
    return to.graph(inputs, to.jaxpr(closed, inputs))


class Lowering(Builder):
    """A builder that also takes jaxprs, and functions that are written in JAX."""

    identities = IDENTITIES

    def __init__(
        self, platform: str | None, home_of: HomeOf = lambda _: Home.HOST, tile: float = 0
    ) -> None:
        super().__init__(tile)
        self._platform, self._home_of = platform, home_of
        self._constants: dict[int, Value] = {}
        self._remats = itertools.count(1)
        self._op_of = functools.cache(self.op_of)  # A jitted function's equations come again.
        self._is_users = True

    def sibling(self) -> "Lowering":
        """For another graph."""
        return Lowering(self._platform)

    @staticmethod
    def op_of(eqn: Any) -> Op:
        has_effects = bool(eqn.effects) and eqn.primitive.name not in ("get", "swap", "addupdate")
        return ops.primitive_op(eqn.primitive, eqn.params, eqn.ctx, has_effects)

    def call(self, function: Callable[..., Sequence[Any]], *operands: Value) -> list[Value]:
        """The new nodes have the current stack, since no line of the user's is in `function`."""
        types = (jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands)
        outer, self._is_users = self._is_users, False
        outputs = self.jaxpr(jax.make_jaxpr(function)(*types), operands)
        self._is_users = outer
        return outputs

    def jaxpr(self, closed: Any, operands: Sequence[_Operand]) -> list[Any]:
        jaxpr, constants = jaxprs.opened(closed)
        known: dict[Any, _Operand] = dict(zip(jaxpr.invars, operands, strict=True))
        for var, constant in zip(jaxpr.constvars, constants, strict=True):
            known[var] = self._constant(constant, var.aval)

        def read(atom: Any) -> _Operand:
            return self._constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

        outer = self.stack
        for eqn in jaxpr.eqns:
            self.stack = supported.stacks_of(eqn, outer) if self._is_users else outer
            outputs = self._equation(eqn, list(map(read, eqn.invars)))
            known.update(zip(eqn.outvars, outputs, strict=True))
        self.stack = outer
        return list(map(read, jaxpr.outvars))

    def _constant(self, data: Any, aval: Any) -> Value:
        if not isinstance(data, jax.Array) and not (aval.shape and aval.dtype.itemsize):
            return Value(aval.shape, aval.dtype, Home.LITERAL, np.asarray(data, aval.dtype))
        if id(data) not in self._constants:  # A tied weight counts once.
            self._constants[id(data)] = Value(aval.shape, aval.dtype, self._home_of(data), data)
        return self._constants[id(data)]

    def _equation(self, eqn: Any, operands: list[Any]) -> Sequence[_Operand]:
        name = eqn.primitive.name
        if name in self.identities:
            return operands
        if (branch := jaxprs.platform_branch(eqn.params, self._platform)) is not None:
            return self.jaxpr(branch, operands[1:])
        if (called := jaxprs.called(eqn, operands)) is not None:
            return self._call(eqn, *called)
        match name:
            case "optimization_barrier":
                return self._behind_barrier(operands, True, ops.barrier())
            case "scan":
                return self._scan(eqn, operands)
            case "while":
                return self._while(eqn, operands)
            # With no branch for this platform it stays as it is, and JAX will say so.
            case "cond" if not eqn.params.get("branches_platforms"):
                return self._cond(eqn, operands)
            case "new_ref":
                return [_Cell(operands[0])]
            case "freeze":
                return [operands[0].value]
        if any(isinstance(operand, _Cell) for operand in operands):
            return self._without_refs(eqn, operands)
        return self._rearranged(eqn, operands) or self.add(self._op_of(eqn), operands, _types(eqn))

    def _call(self, eqn: Any, closed: Any, operands: list[_Operand]) -> list[_Operand]:
        outer = self.remat
        if eqn.params.get("differentiated"):
            self.remat = next(self._remats)
            flags = eqn.params.get("prevent_cse", False)
            operands = self._behind_barrier(operands, flags, ops.barrier(is_remats=True))
        outputs = self.jaxpr(closed, operands)
        self.remat = outer
        return outputs

    def _behind_barrier(self, operands: list[_Operand], flags: Any, op: Op) -> list[_Operand]:
        flags = flags if isinstance(flags, tuple) else (flags,) * len(operands)
        old = {
            n: x for n, x in enumerate(operands) if flags[n] and isinstance(x, Value) and x.nbytes
        }
        new = {n: value.like() for n, value in old.items()}
        self.add(op, old.values(), new.values())
        return [new.get(n, operand) for n, operand in enumerate(operands)]

    def _rearranged(self, eqn: Any, operands: list[Value]) -> list[Value] | None:
        params, outputs = eqn.params, _types(eqn)
        if not operands or eqn.effects or any(not x.dtype.itemsize for x in (*operands, *outputs)):
            return None
        if not any(value.size for value in outputs):  # So that it needs no operand.
            return list(map(self.zeros, outputs))
        first, shape = operands[0], outputs[0].shape
        match eqn.primitive.name:
            case "slice" if set(params["strides"] or ()) <= {1}:
                box = zip(params["start_indices"], params["limit_indices"], strict=True)
                return [self.window(first, tuple((int(a), int(b)) for a, b in box))]
            case "dynamic_slice":
                fixed = ops.fixed_box(first.shape, shape, operands[1:])
                return None if fixed is None else [self.window(first, fixed)]
            case "split":
                stops = itertools.pairwise([0, *itertools.accumulate(map(int, params["sizes"]))])
                found = [boxes.along(first.shape, params["axis"], *each) for each in stops]
                pairs = zip(found, outputs, strict=True)
                return [self.window(first, box) if x.size else self.zeros(x) for box, x in pairs]
            case "unstack":
                found = [
                    boxes.along(first.shape, params["axis"], n, n + 1) for n in range(len(outputs))
                ]
                return [self.reshape(self.window(first, box), shape) for box in found]
            case "concatenate":
                return [self.concatenate([x for x in operands if x.size], int(params["dimension"]))]
            case "stack":
                row = boxes.resized(shape, axis := int(params["axis"]), 1)
                return [self.concatenate([self.reshape(x, row) for x in operands], axis)]
            case "tile":
                sizes = zip(params["reps"], first.shape, strict=True)
                wide = tuple(map(int, itertools.chain(*sizes)))
                spread = self.spread(first, wide, tuple(range(1, len(wide), 2)))
                return [self.reshape(spread, shape)]
            case "squeeze":
                return [self.reshape(first, shape)]
            case "reshape":
                if params["dimensions"] is not None:
                    first = self.transposed(first, tuple(map(int, params["dimensions"])))
                return [self.reshape(first, shape)]
        return None

    def _without_refs(self, eqn: Any, operands: list[Any]) -> list[Value]:
        """The equation as a function from its Refs' old values to their new ones."""
        op = self._op_of(eqn)
        refs = tuple(n for n, operand in enumerate(operands) if isinstance(operand, _Cell))
        written = () if op.name == "get" else refs
        outputs = _types(eqn)
        if op.name == "get" and not op.params["tree"].children():
            return [operands[0].value]

        def apply(*arrays: Any) -> list[Any]:
            given = [jax.new_ref(x) if n in refs else x for n, x in enumerate(arrays)]
            return [*op.apply(*given), *(jax.freeze(given[n]) for n in written)]

        olds = [x.value if isinstance(x, _Cell) else x for x in operands]
        news = [olds[n].like() for n in written]
        pure = Op(f"{op.name} of a Ref", apply, (op.key, refs), {}, has_effects=op.has_effects)
        self.add(pure, olds, [*outputs, *news])
        for n, new in zip(written, news, strict=True):
            operands[n].value = new
        return outputs

    def _scan(self, eqn: Any, operands: list[Any]) -> list[Value]:
        constants, count = jaxprs.scan_counts(eqn.params)
        fixed, carry = operands[:constants], operands[constants : constants + count]
        sliced, outputs = operands[constants + count :], _types(eqn)
        if not (length := int(eqn.params["length"])):
            return [*carry, *map(self.zeros, outputs[count:])]

        def step(carried: Sequence[Value], rows: Sequence[Value]) -> list[Value]:
            return self.jaxpr(eqn.params["jaxpr"], [*fixed, *carried, *rows])

        loop = Loop((), length, reverse=eqn.params["reverse"], unroll=eqn.params["unroll"])
        return self.scan(loop, step, carry, sliced, fixed)

    def scan(
        self,
        like: Loop,
        step: Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]],
        carry: Sequence[Value],
        sliced: Sequence[Value],
        closed_over: Iterable[_Operand] = (),
    ) -> list[Value]:
        """As `lax.scan`, with the trips of that loop. `step` gives the carry and then its rows."""
        count = len(carry)

        def body(*inputs: Value) -> list[Value]:
            made = step(inputs[:count], [self.reshape(x, x.shape[1:]) for x in inputs[count:]])
            return [*made[:count], *(self.reshape(row, (1, *row.shape)) for row in made[count:])]

        if like.trips == 1:
            return body(*carry, *sliced)
        slices = dict.fromkeys(range(count, count + len(sliced)), Rows(0, 1))
        loop = dataclasses.replace(like, carries={n: n for n in range(count)}, slices=slices)
        return self._loop(loop, [body], [*carry, *sliced], closed_over)

    def _while(self, eqn: Any, operands: list[Any]) -> list[Value]:
        tested = eqn.params["cond_nconsts"]
        constants = tested + eqn.params["body_nconsts"]

        def with_flag(carry: Sequence[Value]) -> list[Value]:
            return [*self.jaxpr(eqn.params["cond_jaxpr"], [*operands[:tested], *carry]), *carry]

        def body(active: Value, *old: Value) -> list[Value]:
            new = self.jaxpr(eqn.params["body_jaxpr"], [*operands[tested:constants], *old])
            for n, value in enumerate(old if active.shape else ()):
                # Under vmap, the examples that have finished keep their values.
                mask = self.spread(active, value.shape, tuple(range(len(active.shape))))
                new[n] = self.one(ops.SELECT, [mask, new[n], value], value.shape, value.dtype)
            return with_flag(new)

        inputs = with_flag(operands[constants:])
        loop = Loop((), None, {n: n for n in range(len(inputs))})
        return self._loop(loop, [body], inputs, operands)[1:]

    def _cond(self, eqn: Any, operands: list[Any]) -> list[Value]:
        (number, *rest), branches = operands, eqn.params["branches"]
        if number.home is Home.LITERAL:
            return self.jaxpr(branches[int(number.constant)], rest)
        bodies = [lambda _, each=each: self.jaxpr(each, rest) for each in branches]
        return self._loop(Loop((), 1, picks=True), bodies, [number], rest)

    def _loop(
        self,
        loop: Loop,
        bodies: Sequence[Callable[..., list[Value]]],
        inputs: list[Value],
        closed_over: Iterable[_Operand],
    ) -> list[Value]:
        """Adds the loop. What the bodies close over becomes whole inputs, and Refs are carried."""
        cells = list(dict.fromkeys(each for each in closed_over if isinstance(each, _Cell)))
        given = [*inputs, *(cell.value for cell in cells)]
        graphs, outer = [], self.nodes
        for body in bodies:
            self.nodes = []
            own = [
                Value((1, *x.shape[1:]), x.dtype) if n in loop.slices else x.like()
                for n, x in enumerate(given)
            ]
            for cell, value in zip(cells, own[len(inputs) :], strict=True):
                cell.value = value
            results = [*body(*own[: len(inputs)]), *(cell.value for cell in cells)]
            graphs.append(self.graph(own, results))
        self.nodes = outer
        free = list(dict.fromkeys(value for graph in graphs for value in _free_values(graph)))
        for n, graph in enumerate(graphs):
            graph = dataclasses.replace(graph, inputs=[*graph.inputs, *free, trip_number()])
            graphs[n] = graph.renamed({value: value.like() for value in free})
        outputs = [x.like() for x in results[: len(results) - len(cells)]]
        stacked = () if loop.picks else range(len(loop.carries), len(outputs))
        for n in stacked:
            assert loop.trips is not None
            outputs[n] = Value((loop.trips, *outputs[n].shape[1:]), outputs[n].dtype)
        loop = dataclasses.replace(loop, stacks=dict.fromkeys(stacked, Rows(0, 1)))
        carries = {len(outputs) + n: len(inputs) + n for n in range(len(cells)) if not loop.picks}
        for cell in cells:
            cell.value = cell.value.like()
        loop = dataclasses.replace(loop, bodies=tuple(graphs), carries={**loop.carries, **carries})
        self.add(loop_op(loop), [*given, *free], [*outputs, *(cell.value for cell in cells)])
        return outputs


def trip_number(home: Home = Home.TEMPORARY) -> Value:
    """The last input of a body."""
    return Value((), np.dtype(np.int32), home)


def _free_values(graph: Graph) -> list[Value]:
    own = {*graph.inputs, *(value for node in graph.nodes for value in node.outputs)}
    read = [*(value for node in graph.nodes for value in node.inputs), *graph.result_values()]
    return [value for value in read if value not in own and value.home is not Home.LITERAL]


def _types(eqn: Any) -> list[Value]:
    return [Value(var.aval.shape, var.aval.dtype) for var in eqn.outvars]
