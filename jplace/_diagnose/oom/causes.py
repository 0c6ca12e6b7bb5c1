"""What took the memory, and the change that gives it back. Each function is one cause."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jplace._backend import capacity, devices, startup
from jplace._backend.cuda import nvml
from jplace._base.sizes import format_bytes
from jplace._diagnose.oom.situation import Situation
from jplace._diagnose.programs.holders import EQUINOXS_ARGUMENTS, ProgramHolder
from jplace._diagnose.programs.profile import Profile
from jplace._diagnose.reports import render
from jplace._diagnose.reports.records import MemoryHolder
from jplace._memory.stats import room
from jplace._place.current import is_accelerator
from jplace._place.place import GPUPinnedPlace
from jplace._place.spelling import AllocationType
from jplace._settings.table import FRACTION

HIGHEST_USEFUL_FRACTION = 0.95  # CUDA's libraries need the rest.


class Cause(NamedTuple):
    nbytes: int  # The most that its remedies can free.
    ways: Sequence[str] = ()
    # Freeing it does not change the program, so it ranks first if it covers the shortfall.
    is_waste: bool = False


NONE = Cause(0)


def named(holder: MemoryHolder) -> str:
    what = render.type_of(holder)
    what = f"{holder.count} arrays (the largest is {what})" if holder.count > 1 else what
    where = f"at {render.line_of(holder)}" if holder.file else "at an unknown line"
    return f"{what} {where}"


def _largest(holders: Sequence[MemoryHolder]) -> str:
    shown = [each for each in holders[:3] if 4 * each.nbytes >= holders[0].nbytes]
    return "; ".join(f"{format_bytes(each.nbytes)} in {named(each)}" for each in shown)


def made_by_the_program(now: Situation) -> list[ProgramHolder]:
    if now.profile is None:
        return []
    made = [each for each in now.profile.holders if each.kind in ("temporary", "result")]
    return [now.profile.scratch, *made] if now.scratch_bytes and now.profile.scratch else made


def temporaries(now: Situation) -> Cause:
    if (profile := now.profile) is None:
        if now.is_refusal or now.is_offloaded or now.failure.is_compiling:
            return NONE
        return Cause(now.needed, ["Check the shapes, or use a smaller batch or a narrower dtype."])
    sizes, made = profile.footprint.sizes, made_by_the_program(now)
    returned = sum(nbytes for _, nbytes in profile.donors) * (not now.is_one_operation)
    nbytes = sizes.temporaries + sizes.results - sizes.donated - returned + now.scratch_bytes
    is_made = [each for each in made if each.kind == "temporary" or not returned]
    lines = f": {_largest(is_made)}" if is_made else ""
    if now.is_one_operation:
        way = (
            f"Check the shapes{lines}. If they are meant, work in chunks, or under jax.jit, which "
            "need not store what lies between two operations."
        )
        return Cause(nbytes, [way])
    ways = [
        f"Make what {profile.name} computes smaller{lines}. If the shapes are meant, use a smaller "
        "batch (jplace.find_batch_size gives the largest), or work in chunks, as "
        "jax.lax.map(fn, xs, batch_size=...) does."
    ]
    # `offload` runs on one device.
    if 4 * (sizes.temporaries + now.scratch_bytes) >= nbytes and len(now.devices) == 1:
        ways.append(offload_in_tiles(now))
    if 4 * (saved := sum(each.saved_bytes for each in made)) >= nbytes > 0:
        most = max(made, key=lambda each: each.saved_bytes)
        way = (
            f"The forward pass keeps {format_bytes(saved)} for the backward pass, most of all "
            f"{named(most)}. {_how_to_checkpoint(profile)}"
        )
        ways.insert(0 if 2 * saved >= nbytes and not profile.recomputes else 1, way)
    return Cause(nbytes, ways)


def offload_in_tiles(now: Situation) -> str:
    return (
        f"Or write jplace.offload(fn, '{now.place}') in place of jax.jit(fn), which computes large "
        "intermediates in tiles, or names the line that it cannot cut."
    )


def _how_to_checkpoint(profile: Profile) -> str:
    forms = {"flax.linen": "nn.remat", "flax.nnx": "nnx.remat", "equinox": "eqx.filter_checkpoint"}
    for_modules = " or ".join(form for name, form in forms.items() if name in sys.modules)
    how = f"jax.checkpoint (for a module, {for_modules})" if for_modules else "jax.checkpoint"
    if profile.recomputes and profile.loop:
        return (
            f"The scan at {profile.loop} recomputes its body already, and keeps each step's carry. "
            f"Split it into a scan of scans, and wrap the inner scan in {how}."
        )
    if profile.recomputes:
        return f"Some is recomputed already: wrap more, or larger blocks, in {how}."
    what = f"the body of the scan at {profile.loop}" if profile.loop else "each layer or block"
    return f"Wrap {what} in {how}, which computes that again instead."


def donation(now: Situation) -> Cause:
    if now.profile is None or now.is_one_operation or not now.profile.donors:
        return NONE
    most = now.profile.donors[0][1]
    donors = {name: nbytes for name, nbytes in now.profile.donors if 20 * nbytes >= most}
    names = tuple(donors)
    if all(name.isidentifier() for name in names):
        what, how = " and ".join(names), f"jit it with donate_argnames={names!r}"
    elif names[0] in EQUINOXS_ARGUMENTS.values():
        what, how = "arguments", "use eqx.filter_jit(fn, donate='all')"
    else:
        what, how = " and ".join(names), "give jit their positions as donate_argnums"
    way = (
        f"{now.profile.name} returns {what} changed, in new memory. If the old values are not "
        f"used again, {how}, which saves up to {format_bytes(sum(donors.values()))}."
    )
    return Cause(sum(donors.values()), [way], is_waste=True)


def weights(now: Situation) -> Cause:
    place, in_use = now.place, now.figures.stats.in_use_bytes
    if now.is_offloaded:
        return Cause(now.needed + in_use, ["Give offload a smaller budget."], is_waste=True)
    if (profile := now.profile) is None or now.is_one_operation:
        # Arrays that fill a place as it computes are less likely to be weights.
        nbytes = in_use + now.needed + now.freed_since if now.is_transfer else in_use // 2
        start = "Leave"
    else:
        nbytes = profile.footprint.sizes.arguments + sum(n for _, n in profile.donors)
        given = [each for each in profile.holders if each.kind == "argument"]
        large = [each.name or "" for each in given[:3] if 4 * each.nbytes >= given[0].nbytes]
        names = f" ({', '.join(large)})" if large else ""
        size = format_bytes(profile.footprint.sizes.arguments)
        start = f"The arguments take {size}{names}. Leave"
    if not is_accelerator(place):
        way = f"{start} weights on disk: jplace.offload reads what open_safetensors maps as needed."
        return Cause(nbytes, [way])
    ways = [
        f"{start} the weights on the host, and write jplace.offload(fn, '{place}') in place of "
        "jax.jit(fn). It takes a training step too."
    ]
    ways += _pin(now)
    if profile is None:
        ways.append(f"Or stream layers by hand, through OffloadStore('{place}', budget=...).")
    return Cause(nbytes, ways)


def _pin(now: Situation) -> Iterator[str]:
    if now.place.type is AllocationType.GPU:
        pinned = GPUPinnedPlace(now.place.device_id)
        rooms = (room(p.stats, p.usage) or 0 for p in now.everywhere if p.place == pinned)
        if next(rooms, 0) > (now.shortfall or 0):
            way = "Keep what is seldom used, such as optimizer state, pinned"
            yield f"{way}: put(tree, '{pinned}')."


def live_arrays(now: Situation) -> Cause:
    holders = now.other_arrays[0]
    idle = _idle_bytes(now, of_stores=True) + _idle_bytes(now, of_stores=False)
    if (nbytes := sum(each.nbytes for each in holders) - idle) <= 0:
        return NONE
    others = "Live arrays" if now.profile is None else "Live arrays that the call does not use"
    way = f"{others} take {format_bytes(nbytes)}: {_largest(holders)}. Drop those no longer needed."
    return Cause(nbytes, [way, *_pin(now)])


def cached_arrays(now: Situation) -> Cause:
    if not (holders := now.other_arrays[1]):
        return NONE
    nbytes = sum(each.nbytes for each in holders)
    way = (
        f"JAX's caches keep {format_bytes(nbytes)} that jitted functions closed over: "
        f"{_largest(holders)}. Drop those arrays and functions, and call jax.clear_caches()."
    )
    return Cause(nbytes, [way], is_waste=True)


def _idle_bytes(now: Situation, *, of_stores: bool) -> int:
    cache = now.account.cache
    return 0 if cache is None else int(cache.idle_bytes(lends=of_stores))


def idle_stores(now: Situation) -> Cause:
    idle = _idle_bytes(now, of_stores=True)
    way = f"Offload stores keep {format_bytes(idle)} idle on {now.place}: call store.evict()."
    return Cause(idle, [way], is_waste=True)


def idle_functions(now: Situation) -> Cause:
    idle = _idle_bytes(now, of_stores=False)
    way = (
        f"Offloaded functions keep {format_bytes(idle)} of weights on {now.place}: close them, or "
        "give them smaller budgets."
    )
    return Cause(idle, [way], is_waste=True)


def holders_of_the_card(now: Situation) -> str:
    listed = "; ".join(map(str, now.others[:3]))
    if now.others and now.others[0].nbytes is not None:
        return f"On {now.place}, {listed}."
    return (
        f"Other processes hold about {format_bytes(now.others_bytes)} of {now.place} "
        f"({listed or 'NVML does not list them'})."
    )


def other_processes(now: Situation) -> Cause:
    """Other processes' memory, counted only as far as our own limit would let us use it."""
    if not now.others_bytes or now.room is None or capacity.uses_unified_memory():
        return NONE
    in_use = now.figures.stats.in_use_bytes
    allowed = math.inf if now.limit is None else now.limit - in_use - now.room.nbytes
    way = f"{holders_of_the_card(now)} Run when that is free{freer_card(now, in_use + now.needed)}."
    return Cause(int(min(now.others_bytes, allowed)), [way], is_waste=True)


def freer_card(now: Situation, nbytes: int) -> str:
    """The end of a sentence, if another card has `nbytes` that a new process could take."""
    ours = {
        card.uuid: each.usage.available
        for each in now.everywhere
        if is_accelerator(each.place) and (card := capacity.card(each.place.device))
    }
    try:
        cards = [each for each in nvml.visible_cards() if now.card and each.uuid != now.card.uuid]
    except nvml.NoDriverError:
        return ""
    share = capacity.fraction(now.place.device) if now.limit else 1.0
    large = [each for each in cards if share * (each.total_bytes or 0) >= nbytes]
    free = max((ours.get(each.uuid) or each.free_bytes or 0 for each in large), default=-1)
    if free < nbytes:
        return ""
    return f", or on a card that has {format_bytes(free)} free: selected_gpus='auto'"


def fragmentation(now: Situation) -> Cause:
    """The free bytes are enough, and BFC has no block that holds the request."""
    pool, asked = now.pool, now.failure.nbytes
    if pool is None or now.room is None or now.shortfall or not asked:
        return NONE
    if not devices.is_cuda(now.place.device) or now.failure.is_compiling:
        return NONE
    free = f"{format_bytes(now.room.nbytes)} is free on {now.place}"
    if not now.room.holds(now.allocations):
        size = format_bytes(now.room.largest_block)
        is_exact = pool.largest_free_bytes or pool.in_use_bytes == 0
        found = f"{free}, but the largest free block has {'' if is_exact else 'at most '}{size}."
    elif pool.largest_free_bytes is None:
        was_full = (pool.peak_bytes or 0) + asked > (pool.limit_bytes or 0)
        found = (
            f"{free}, but {'perhaps ' if was_full else ''}in pieces: the largest free block is "
            f"under {format_bytes(asked)} (this JAX does not give its size)."
        )
    else:
        return NONE
    way = f"{found} Start with allocator='cuda_async', which can join free pieces"
    if not capacity.preallocates():
        way += ", or with preallocate=True, which makes the pool one block"
    elif capacity.pool_grows_in_place() and startup.fraction() is None:
        whole = HIGHEST_USEFUL_FRACTION * (pool.limit_bytes or 0)
        if (pool.pool_bytes or 0) < pool.in_use_bytes + now.needed <= whole:
            way += f", or with {FRACTION}={HIGHEST_USEFUL_FRACTION}, which makes the pool one block"
    way += ". Making long-lived arrays first helps too."
    return Cause(now.room.nbytes, [way], is_waste=True)


ALL = (
    other_processes,
    fragmentation,
    cached_arrays,
    idle_stores,
    idle_functions,
    donation,
    weights,
    temporaries,
    live_arrays,
)
