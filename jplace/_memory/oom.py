"""Help on running out of memory: what holds it, and the ways out that fit the case."""

import contextlib
import re
from collections.abc import Iterator

from jplace._errors import OutOfMemoryError, annotate
from jplace._memory import ledger, render
from jplace._memory.records import PlaceReport
from jplace._memory.report import memory_report
from jplace._memory.stats import room
from jplace._place.current import current_place, is_accelerator
from jplace._place.place import GPUPinnedPlace, Place
from jplace._place.spelling import AllocationType
from jplace._runtime import capacity, devices
from jplace._sizes import format_bytes, parse_size

_HEADING = "jplace: where the memory is"
_REQUEST = re.compile(r"allocat(?:ing|e) (\d+(?:\.\d+)? ?(?:[KMGT]iB|bytes|B))\b")
_HIGHEST_USEFUL_FRACTION = 0.95  # CUDA's libraries need the rest.


@contextlib.contextmanager
def explain_oom() -> Iterator[None]:
    """Adds the memory report and the ways out as a note on an out-of-memory error.

    The error keeps its type and goes on. Works as a decorator too: `@explain_oom()`.
    """
    try:
        yield
    except Exception as error:
        explain_all(error)
        raise


def explain_all(error: BaseException) -> None:
    if isinstance(error, BaseExceptionGroup):
        for each in error.exceptions:
            explain_all(each)
    elif isinstance(error, OutOfMemoryError) or capacity.is_out_of_memory(error):
        explain(error)


def explain(error: BaseException, place: Place | None = None, nbytes: int | None = None) -> None:
    """Notes the help on `error`, once. Never raises: that would hide the error."""
    try:
        if not any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ())):
            error.add_note(_help(error, place, _requested(error) if nbytes is None else nbytes))
    except Exception as failure:
        annotate(error, f"{_HEADING} could not be found out ({failure!r}).")


def _requested(error: BaseException) -> int:
    match = _REQUEST.search(str(error))
    return parse_size(match[1], "request", allow_zero=True) if match else 0


def _help(error: BaseException, place: Place | None, nbytes: int) -> str:
    report = memory_report()
    likely = place or _likely_place(error, report.places)
    (full,) = (each for each in report.places if each.place == likely)
    shown = [each for each in report.places if each is full or each.stats.in_use_bytes]
    ways = "\n".join(f"- {way}" for way in _ways_out(full, report.places, nbytes))
    guess = "" if place else f", if it was {likely} (XLA does not say)"
    return f"{_HEADING}\n{render.as_text(shown, report.holders)}\n\nWays out{guess}\n{ways}"


def _likely_place(error: BaseException, everywhere: tuple[PlaceReport, ...]) -> Place:
    """The fullest of the devices that are like the current one, and could have said this."""
    candidates = [each for each in everywhere if each.place.memory_kind == devices.DEVICE_MEMORY]
    if capacity.comes_from_the_host(error):
        candidates = [
            p for p in candidates if devices.lives_in_host_memory(p.place.device)
        ] or candidates
    current = current_place()

    def likelihood(each: PlaceReport) -> tuple[bool, int, bool]:
        return each.place.type is current.type, each.stats.in_use_bytes, each.place == current

    return max(candidates, key=likelihood).place


def _ways_out(full: PlaceReport, everywhere: tuple[PlaceReport, ...], nbytes: int) -> Iterator[str]:
    place, total = full.place, full.usage.total
    needed = full.stats.in_use_bytes + nbytes
    if is_accelerator(place):
        yield (
            "Leave the weights on the host, and write "
            f"jplace.offload(fn, '{place}') in place of jax.jit(fn). It takes a training step too."
        )
    if idle := sum(store.idle_bytes for store in list(ledger.account_of(place).stores)):
        yield f"Offload stores keep {format_bytes(idle)} idle on {place}: call store.evict()."
    if full.stats.in_use_bytes:
        yield "Free what is no longer needed: del it, or donate it to jit (donate_argnums)."
    if total is not None and nbytes > total:
        yield (
            f"The request ({format_bytes(nbytes)}) is larger than all of {place} "
            f"({format_bytes(total)}): check the shapes, or split the work."
        )
    else:
        yield "Use a smaller batch, a narrower dtype, or jax.checkpoint."

    budgets = ledger.account_of(place).open_limits()
    if budgets and needed > min(budgets):
        yield f"Raise the memory_limit of {format_bytes(min(budgets))} on {place}."
    elif (
        place.type is AllocationType.GPU
        and capacity.fraction(place.device) < _HIGHEST_USEFUL_FRACTION
        and (total is None or needed <= total * _HIGHEST_USEFUL_FRACTION)
    ):
        yield (
            f"Let JAX use more than {capacity.fraction(place.device):.0%} of the GPU: "
            f"--fraction_of_gpu_memory_to_use={_HIGHEST_USEFUL_FRACTION}, or configure() it."
        )

    rooms = {each.place: room(each.stats, each.usage) or 0 for each in everywhere}
    roomy = [p for p in rooms if p != place and rooms[p] > max(nbytes, 0)]
    if others := [p for p in roomy if is_accelerator(p)]:
        best = max(others, key=rooms.__getitem__)
        yield (
            f"{ledger.describe(best)} has {format_bytes(rooms[best])} free: "
            f"put(tree, '{best}'), or shard across the devices."
        )
    pinned = GPUPinnedPlace(place.device_id)
    if place.type is AllocationType.GPU and pinned in roomy:
        yield f"Keep what is seldom used, such as optimizer state, pinned: put(tree, '{pinned}')."
    if is_accelerator(place):
        yield f"Or stream layers by hand, through OffloadStore('{place}', budget=...)."
    else:
        yield "Leave weights on disk: jplace.offload reads what open_safetensors maps as needed."
