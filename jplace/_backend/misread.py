"""XLA's variables that JAX would misread or choke on."""

import os

from jplace._backend.startup import (
    ALLOCATOR,
    ALLOCATORS,
    CLIENT_OPTIONS,
    FRACTION,
    OFF,
    OLD_FRACTION,
    ON,
    PINNED_LIMIT,
    PREALLOCATE,
    UNIFIED,
    UNIFIED_ALLOCATORS,
    as_number,
    as_whole_gib,
    option,
)


def _now(name: str) -> str:
    return os.environ.get(name, "")


def misread_variables() -> list[str]:
    """A sentence for each, with its way out."""
    problems = []
    if _now(FRACTION) and _now(OLD_FRACTION):
        problems.append(
            f"{FRACTION} and {OLD_FRACTION} are both set, which makes JAX drop the GPU. "
            f"Unset {OLD_FRACTION}."
        )
    for name in (FRACTION, OLD_FRACTION):
        text = _now(name)
        number = as_number(text)
        if text and number is None:
            problems.append(f"{name}={text!r} is no number, which makes JAX drop the GPU. Use 0.5.")
        elif number is not None and number <= 0:
            problems.append(f"{name}={text!r} leaves XLA no memory. Use a value in (0, 1].")
        elif number is not None and number > 1 and _now(UNIFIED).lower() not in ON:
            problems.append(
                f"{name}={text!r} is more than the whole GPU, which works only with "
                f"unified_memory or {UNIFIED}=1. It is a fraction, not a percentage."
            )
    text = _now(PREALLOCATE)
    if text and text not in OFF and text.strip().lower() not in ("true", "1", "yes", "on"):
        problems.append(f"JAX reads {PREALLOCATE}={text!r} as on. Only 'false' or '0' is off.")
    text = _now(ALLOCATOR)
    if (text or ALLOCATOR in os.environ) and text.lower() not in ALLOCATORS:
        problems.append(
            f"{ALLOCATOR}={text!r} is unknown, which makes JAX drop the GPU. "
            f"Use one of {', '.join(ALLOCATORS)}."
        )
    if _now(UNIFIED).lower() in ON:
        if (text.lower() or "default") not in UNIFIED_ALLOCATORS:
            problems.append(f"XLA ignores {UNIFIED} under the {text} allocator. Unset one of them.")
        elif 0 < (as_number(_now(FRACTION) or _now(OLD_FRACTION)) or 1) < 1:
            problems.append(
                f"Under {UNIFIED}, XLA raises a fraction below 1 to 1. Unset one of them."
            )
    text = _now(PINNED_LIMIT)
    if text and as_whole_gib(text) is None:
        problems.append(f"XLA ignores {PINNED_LIMIT}={text!r}. Give a whole number of GiB.")
    if "fraction_policy" in _now("XLA_FLAGS") and (_now(FRACTION) or _now(OLD_FRACTION)):
        problems.append(
            "XLA_FLAGS sets xla_gpu_memory_fraction_policy, which outranks the fraction that "
            "jplace reports. Set it in one place only."
        )
    if "memory_fraction" in str(option(CLIENT_OPTIONS)):
        problems.append(
            "jax_pjrt_client_create_options sets memory_fraction, which can outrank the fraction "
            "that jplace reports. Set it in one place only."
        )
    return problems
