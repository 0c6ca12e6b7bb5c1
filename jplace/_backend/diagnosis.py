"""Why JAX has no GPU."""

import importlib.metadata
import os

import jax.extend.backend

from jplace._backend import misread, startup
from jplace._backend.cuda import nvml
from jplace._backend.jax import backends, virtual

NONE_SELECTED = "selected_gpus is 'none', which keeps this process off every GPU."


def why_no_gpu() -> str:
    """Every reason that can be known, each with its way out."""
    if startup.our_option("jax_platforms") and not virtual.requested():
        return NONE_SELECTED
    reasons = []
    platforms = startup.option("jax_platforms")
    wanted = {virtual.BACKEND} if virtual.requested() else {"cuda", "rocm", "gpu"}
    if platforms and not wanted & set(platforms.split(",")):
        reasons.append(
            f"JAX_PLATFORMS (jax_platforms) is {platforms!r}, which hides GPUs: unset it."
        )
    if not gpu_plugin_installed():
        reasons.append("No CUDA plugin for JAX is installed: pip install 'jax[cuda12]' adds it.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        count = nvml.card_count()
        hidden = count > 0 and not nvml.visible_cards()
        if count == 0:
            reasons.append("The NVIDIA driver finds no card.")
    except nvml.NoDriverError as error:
        hidden = visible is not None and visible.strip() in ("", "-1")
        reasons.append(f"No NVIDIA driver answers ({error}).")
    if hidden:
        reasons.append(f"CUDA_VISIBLE_DEVICES={visible!r} hides every card: change or unset it.")
    reasons += [text for text in misread.misread_variables() if "drop the GPU" in text]
    for name in ("cuda", "rocm") if backends.started() else ():
        try:
            jax.extend.backend.get_backend(name)
        except (RuntimeError, AssertionError) as error:
            if "failed to initialize" in str(error):  # Not if JAX merely has no such plugin.
                reasons.append(f"JAX could not start {name}: {error}")
    if not reasons:
        reasons.append("The CUDA plugin did not start; JAX logs why when it first uses a device.")
    return " ".join(reasons)


def gpu_plugin_installed() -> bool:
    plugins = importlib.metadata.entry_points(group="jax_plugins")
    return any(kind in plugin.name for plugin in plugins for kind in ("cuda", "rocm", "oneapi"))
