"""The note that explains an out-of-memory error."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

from jplace._errors import OutOfMemoryError, annotate
from jplace._memory import ledger, origins, processes, render
from jplace._memory.report import MemoryReport, memory_report
from jplace._oom import advice, causes, culprit
from jplace._oom.detection import failures_in
from jplace._oom.situation import Situation
from jplace._place.current import device_count
from jplace._place.place import CPUPlace, Place
from jplace._programs import display
from jplace._programs.profile import display_name
from jplace._runtime import backends, capacity, devices, executables, nvml
from jplace._runtime.error_texts import Failure
from jplace._sizes import format_bytes

_HEADING = "jplace: where the memory is"
_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Explaining:
    """No generator: contextlib would fail on an error that takes no attributes, and hide it."""

    def __enter__(self) -> None:
        self._undo = contextlib.ExitStack()
        self._undo.callback(executables.stop_watching, self)
        executables.watch(self)
        self._undo.enter_context(executables.deep_stacks())

    def __exit__(self, _type: object, error: BaseException | None, _frames: object) -> None:
        with self._undo:
            if error is not None:
                explain(error)

    def __call__(self, fn: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(fn)
        def explained(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with _Explaining():
                return fn(*args, **kwargs)

        return explained


def explain_oom() -> _Explaining:
    """Adds a note to an out-of-memory error: the lines that hold the memory, and the ways out.

    It finds the program that failed, and compiles nothing. The error keeps its type and goes on.
    JAX raises when a result is waited for, so that wait belongs inside the block. Works as a
    decorator too: `@explain_oom()`.

    Example:
      >>> with jplace.explain_oom():
      ...     loss = jax.jit(jnp.sum)(jnp.ones(4)).block_until_ready()
    """
    return _Explaining()


def explain(error: BaseException) -> None:
    """Notes the help on each lack of memory in `error`, once. Never raises: that would hide it."""
    for each, failure in failures_in(error):
        _note(each, failure)


def explain_as(error: BaseException, cause: BaseException) -> None:
    explain(cause)
    for note in _ours(cause):
        annotate(error, note)


def explain_refusal(error: BaseException, place: Place, nbytes: int) -> None:
    _note(error, Failure(nbytes=nbytes), place)


def explain_offloaded(error: BaseException, place: Place, nbytes: int | None = None) -> None:
    """Its programs and transfers are jplace's, so the advice on those is replaced."""
    for each, failure in failures_in(error):
        if failure.memory not in (None, "device") and not isinstance(each, OutOfMemoryError):
            _note(each, failure)
        elif nbytes is not None or not any(" on gpu_pinned" in note for note in _ours(each)):
            for note in _ours(each):
                each.__notes__.remove(note)
            _note(each, Failure(nbytes=nbytes or failure.nbytes), place, is_offloaded=True)


def _ours(error: BaseException) -> list[str]:
    return [note for note in getattr(error, "__notes__", ()) if str(note).startswith(_HEADING)]


def _note(
    error: BaseException, failure: Failure, place: Place | None = None, is_offloaded: bool = False
) -> None:
    try:
        if not _ours(error) and (parts := _paragraphs(error, failure, place, is_offloaded)):
            error.add_note(f"{_HEADING}\n" + "\n\n".join(parts))
    except Exception as reason:
        annotate(error, f"{_HEADING} could not be found out ({reason!r}).")


def _paragraphs(
    error: BaseException, failure: Failure, place: Place | None, is_offloaded: bool
) -> list[str]:
    if not backends.started():
        return [] if failure.memory == "host" else _before_the_start()
    report, is_refusal = memory_report(), isinstance(error, OutOfMemoryError)
    if place is None and isinstance(error, MemoryError):
        # jplace's own text has the way out, and JAX_PLATFORMS can leave the CPU out.
        if is_refusal or not device_count("cpu"):
            return [_figures(report, None)]
        place = CPUPlace()
    programs, remarks = [], []
    try:
        programs = [] if place else culprit.programs(error, failure)
    except Exception as reason:
        remarks.append(f"The program that failed could not be found ({reason!r}).")
    site = culprit.Site(place, False) if place else culprit.site(failure, programs, report.places)
    now = Situation(site.place, failure, report.places, is_refusal, is_offloaded=is_offloaded)
    if programs:
        now.profile = programs[0].profile(site.place)
        now.is_one_operation = programs[0].is_one_operation(now.profile)
        remarks += _doubts(error, now, programs)
    elif not (place or remarks) and failure.memory in ("device", "host"):
        remarks.append(_why_no_program(failure, site.place))
    where = f", if it was {site.place} (XLA does not say)" if site.is_guess else f" on {site.place}"
    parts = [
        "\n".join([*_summary(now), *remarks]),
        display.as_text(now.profile) if now.profile else "",
        _figures(report, site.place),
        "\n- ".join([f"Ways out{where}", *advice.ways_out(now)]),
    ]
    return list(filter(None, parts))


def _figures(report: MemoryReport, full: Place | None) -> str:
    shown = [each for each in report.places if each.place == full or each.stats.in_use_bytes]
    return render.as_text(shown or report.places, report.holders)


def _summary(now: Situation) -> Iterator[str]:
    failure, place, total = now.failure, ledger.describe(now.place), now.figures.usage.total
    if failure.memory == "card":
        free = f", and {format_bytes(now.card.free_bytes)} is free" if now.card else ""
        yield (
            f"{failure.library} {'' if failure.is_certain else 'probably '}found no memory on "
            f"{place}. It allocates outside XLA's pool, which has "
            f"{format_bytes(now.reserved)}{free}."
        )
        return
    if now.account.is_pinned and now.account.configured_limit is not None:
        pool = "staging pool for uploads" if failure.memory == "staging" else "pinned pool"
        yield f"XLA's {pool} has a limit of {format_bytes(now.account.configured_limit)}."
    if now.profile is not None:
        needs = now.profile.footprint.total_bytes + now.scratch_bytes
        has = (
            ""
            if now.room is None
            else f", and may have {format_bytes(now.room.nbytes + needs - now.needed)}"
        )
        yield f"{now.profile.name} needs {format_bytes(needs)} on {place}{has}."
        if (made := causes.made_by_the_program(now)) and 10 * made[0].nbytes >= needs:
            yield f"{format_bytes(made[0].nbytes)} of it is {causes.named(made[0])}."
    if total is not None and (failure.nbytes or 0) > total and not capacity.uses_unified_memory():
        yield (
            f"The request ({format_bytes(failure.nbytes)}) is larger than all of {now.place} "
            f"({format_bytes(total)})."
        )
    elif _has_room_by_now(now):
        yield "There is room for it now: what was in the way has been freed since."


def _has_room_by_now(now: Situation) -> bool:
    if now.is_refusal or now.account.is_pinned or now.room is None or not now.needed:
        return False
    return now.room.holds(now.allocations) and not causes.fragmentation(now).ways


def _doubts(
    error: BaseException, now: Situation, programs: Sequence[culprit.Program]
) -> Iterator[str]:
    first, lines = programs[0], culprit.users_lines(error)
    rivals = {_described(each, now.place) for each in programs[1:]} - {_described(first, now.place)}
    if rivals:
        yield (
            f"{len(rivals) + 1} programs ask for this many bytes, and XLA does not say which "
            f"failed. This is {_described(first, now.place)}. It could also be "
            f"{' or '.join(sorted(rivals))}."
        )
    if now.is_one_operation and lines and first.compiled_at not in lines:
        yield (
            "JAX reuses an operation that it has compiled, so a later line with the same shapes "
            "may be the one."
        )


def _why_no_program(failure: Failure, place: Place) -> str:
    if failure.program is not None:
        return f"The program, {display_name(failure.program)}, has been dropped since."
    if not devices.is_cuda(place.device):
        return "No program that is still loaded asks for this: it may have been a transfer."
    return (
        "No program asks for this, so it was a transfer, or XLA timing kernels as it compiled. "
        "XLA_FLAGS=--xla_gpu_autotune_level=0 turns the timing off, and lets this note name a line."
    )


def _described(program: culprit.Program, place: Place) -> str:
    profile, line = program.profile(place), program.compiled_at
    made = [each for each in profile.holders if each.line]
    largest = f" with {causes.named(made[0])}" if made else ""
    at = f", first called at {origins.short_name(line.file)}:{line.number}" if line else ""
    return f"{profile.name}{largest}{at}"


def _before_the_start() -> list[str]:
    """JAX could not even start on the cards. Starting it here would only fail again."""
    lines = []
    with contextlib.suppress(nvml.NoDriverError):
        for number, card in enumerate(nvml.visible_cards()):
            others = "".join(f"; {each}" for each in processes.others_on(card)[:3])
            lines.append(f"GPU {number} has {format_bytes(card.free_bytes)} free{others}.")
    way = "Ways out\n- Keep JAX off the cards that are full: selected_gpus='auto', or 'none'."
    return ["\n".join(lines), way] if lines else []
