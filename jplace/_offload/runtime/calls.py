"""Runs a plan on a call's arrays, and hands its results back as JAX's."""

import functools
import itertools
import traceback
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jplace._backend.jax import thread_state
from jplace._backend.jax.arrays import is_key
from jplace._base.errors import annotate
from jplace._base.lifetime.blocks import Block, Scope
from jplace._diagnose.oom import note
from jplace._offload.front.arguments import ArrayType
from jplace._offload.front.trace import Trace
from jplace._offload.ir.graph import Home, Value
from jplace._offload.ir.program import Plan
from jplace._offload.progress import Progress
from jplace._offload.runtime import host_results
from jplace._offload.runtime.host_arrays import Array, HostArray
from jplace._offload.runtime.interpreter import CallState, Launch, Run, launch_compiled
from jplace._offload.runtime.runner import NoRoomError, Runner
from jplace._transfer import parallel


class Call(NamedTuple):
    plan: Plan
    trace: Trace
    arrays: Sequence[Any]
    donors: frozenset[int]


def run(
    call: Call, runners: Sequence[Runner], progress: Progress, launch: Launch = launch_compiled
) -> list[Any]:
    """Raises `NoRoomError` before anything runs."""
    donated = {call.plan.inputs[n]: call.arrays[n] for n in call.donors}
    # Every call takes the devices in one order, so that no two wait for each other.
    used = dict(sorted(((n, runners[n]) for n in call.plan.programs), key=_device_order))
    with Block(lambda scope: scope) as scope:
        current = [used[0]]
        try:
            state = functools.partial(CallState, progress=progress, launch=launch, sent={})
            return _run(call, used, scope, donated, state, current)
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # They hold the run's arrays.
            del state
            for runner in () if isinstance(error, NoRoomError) else used.values():
                runner.recover()
            if any(isinstance(x, jax.Array) and x.is_deleted() for x in donated.values()):
                annotate(
                    error, "The call had begun to overwrite its donated arguments, which are lost."
                )
            if isinstance(error, Exception):
                note.explain_offloaded(error, current[0].place)
            raise


def _device_order(numbered: tuple[int, Runner]) -> int:
    return numbered[1].place.device_id


def _run(
    call: Call,
    runners: dict[int, Runner],
    scope: Scope,
    donated: dict[Value, Any],
    state: functools.partial[CallState],
    current: list[Runner],
) -> list[Any]:
    """`current` is left with the runner that was at work."""
    plan, runs = call.plan, dict[int, Run]()
    for n, current[0] in runners.items():
        placed = plan.inputs if plan.devices or n else ()
        foreign = {x for x in placed if x.home is Home.DEVICE and plan.devices.get(x, 0) != n}
        runs[n] = current[0].start(scope, plan.programs[n], call.arrays, foreign, donated, state)
    turns = {n: each.in_turns() for n, each in runs.items()}
    awaited: dict[int, Hashable] = {}
    while turns:
        before, awaited = awaited, {}
        for n, turn in turns.items():
            current[0] = runners[n]
            awaited.update((n, key) for key in itertools.islice(turn, 1))
        assert not awaited or awaited != before, "The devices' programs wait for each other."
        turns = {n: turns[n] for n in awaited}
    found = {n: each.collect() for n, each in runs.items()}
    for runner in runners.values():
        runner.finish()
    return _handed_back(call, found, donated)


def _handed_back(call: Call, found: dict[int, list[Array]], donated: dict[Value, Any]) -> list[Any]:
    outputs, unused = [], {x: y for x, y in donated.items() if isinstance(y, jax.Array)}
    for (device, number), output in zip(call.plan.owners, call.trace.outputs, strict=True):
        result, array = call.plan.programs[device].graph.results[number], found[device][number]
        # The donated input, if the function returns it unchanged.
        donor = result.donor if result.parts[0][1] is result.donor else None
        if donor in unused and (isinstance(array, HostArray) or _is_same(unused[donor], array)):
            outputs.append(unused.pop(donor))
            continue
        if isinstance(array, HostArray):
            data = array.numpy()
            if donor is not None:  # A NumPy input, which its owner may change: copy it.
                data, original = host_results.aligned(data.shape, donor.dtype), data
                parallel.copy_all([(data, original)])
            array = host_results.as_jax_array(data)
        outputs.append(_typed(array, output.type, call.plan.retypings))
    for array in unused.values():
        array.delete()
    return outputs


def _is_same(given: Any, found: Any) -> bool:
    """Whether a donated array is where its result is. A key's result is its raw data."""
    places = ((x.sharding.device_set, x.sharding.memory_kind) for x in (given, found))
    return bool(next(places) == next(places))


def _typed(array: Any, wanted: ArrayType, retypings: dict[Hashable, Any]) -> Any:
    if is_key(wanted.dtype):
        return jax.random.wrap_key_data(array, dtype=wanted.dtype)
    if isinstance(array, np.ndarray) or array.weak_type == wanted.weak:
        return array
    if (key := (array.sharding, array.committed, wanted)) not in retypings:
        retypings[key] = _retyping(*key)
    return retypings[key](array)


def _retyping(sharding: Any, is_committed: bool, wanted: ArrayType) -> Any:
    """Only a compiled program can make an array weakly typed, or undo that, for a given dtype."""
    (device,) = sharding.device_set  # An uncommitted array would go to the default device.
    sharding = sharding if is_committed else None
    given = jax.ShapeDtypeStruct(
        wanted.shape, wanted.dtype, sharding=sharding, weak_type=wanted.weak
    )
    with thread_state.neutral(default_device=device, enable_x64=True):
        return jax.jit(lambda x: x, out_shardings=sharding).lower(given).compile()
