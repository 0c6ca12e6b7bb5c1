"""Checks that a graph is well formed. Tests run it after each pass."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeAlias

import jax

from jplace._offload.ir import boxes
from jplace._offload.ir.boxes import Shape
from jplace._offload.ir.graph import Graph, Home, Loop, Node, Runs, Value

_Types: TypeAlias = tuple[tuple[Shape, Any], ...]


class InvalidGraphError(AssertionError):
    pass


def verify(graph: Graph) -> None:
    """Raises `InvalidGraphError`, with the graph. JAX says what type each op gives."""
    _check(graph, is_compiled=False)


def _types(values: Iterable[Value]) -> _Types:
    return tuple((value.shape, value.dtype) for value in values)


def _check(graph: Graph, *, is_compiled: bool) -> None:
    for problem in _problems(graph, is_compiled):
        raise InvalidGraphError(f"{problem}, in:\n{graph}")
    for node in graph.nodes:
        for body in node.op.loop.bodies if node.op.loop else ():
            _check(body, is_compiled=node.op.runs is Runs.ON_DEVICE)


def _problems(graph: Graph, is_compiled: bool) -> Iterator[str]:
    defined, overwritten = set(graph.inputs), set[Value]()

    def of_reading(values: Iterable[Value], reader: str) -> Iterator[str]:
        for value in values:
            is_constant = value.root.constant is not None
            if value.root not in defined and not is_constant:
                yield f"{reader} reads {value} too early"
            if value in overwritten:
                yield f"{reader} reads {value}, which is overwritten"
            if is_compiled and value.home is not Home.LITERAL and (value.base or is_constant):
                yield f"{reader} reads {value} from the host"

    for node in graph.nodes:
        name = node.op.name
        yield from of_reading(node.inputs, name)
        if not defined.isdisjoint(node.outputs):
            yield f"{name} makes a value again"
        if is_compiled and node.op.runs is not Runs.ON_DEVICE:
            yield f"{name} needs the host"
        if node.op.loop is not None:
            yield from (f"{name} {problem}" for problem in _loop_problems(node, node.op.loop))
        elif node.op.runs is Runs.ON_DEVICE:
            given = _output_types(_Typing(node.op.key, _types(node.inputs), node.op.apply))
            if given != _types(node.outputs):
                yield f"{name} of {node.inputs} gives {given}, not {node.outputs}"
        defined.update(node.outputs)
        for new in node.outputs:
            if (old := graph.overwrites.get(new)) is not None:
                if _types([old]) != _types([new]) or old.home is Home.STABLE:
                    yield f"{name} cannot overwrite {old} with {new}"
                overwritten.add(old)
    yield from of_reading(graph.result_values(), "a result")
    for result in graph.results:
        if sum(part.size for _, part in result.parts) != result.value.size:
            yield f"the parts of {result.value} do not cover it"


@dataclasses.dataclass(frozen=True)
class _Typing:
    key: Hashable
    inputs: _Types
    apply: Callable[..., Any] = dataclasses.field(compare=False)


@functools.lru_cache(maxsize=1 << 12)
def _output_types(typing: _Typing) -> _Types:
    shapes = (jax.ShapeDtypeStruct(*each) for each in typing.inputs)
    return _types(jax.eval_shape(lambda *arrays: typing.apply(*arrays), *shapes))


def _loop_problems(node: Node, loop: Loop) -> Iterator[str]:
    for output, position in loop.carries.items():
        if _types([node.outputs[output]]) != _types([node.inputs[position]]):
            yield f"carries {node.inputs[position]} into {node.outputs[output]}"
    for body in loop.bodies:
        sides = (
            (node.inputs, body.inputs[:-1], loop.slices),
            (node.outputs, body.result_values(), loop.stacks),
        )
        for outer, inner, ports in sides:
            if len(outer) != len(inner):
                yield f"has {outer} outside and {inner} inside"
            for n, (whole, part) in enumerate(zip(outer, inner, strict=False)):
                shape = whole.shape
                if n in ports:
                    shape = boxes.resized(shape, ports[n].axis, part.shape[ports[n].axis])
                if (shape, whole.dtype) != (part.shape, part.dtype):
                    yield f"has {whole} outside and {part} inside"
    for n, rows in loop.stacks.items():
        first, last = (
            body.results[n].value.shape[rows.axis] for body in (loop.bodies[0], loop.bodies[-1])
        )
        assert loop.trips is not None
        is_gapless = rows.offset == 0 and (first == rows.stride or loop.trips == 1)
        if not is_gapless or rows.start(loop.trips - 1) + last != node.outputs[n].shape[rows.axis]:
            yield f"does not write each row of {node.outputs[n]} once"
