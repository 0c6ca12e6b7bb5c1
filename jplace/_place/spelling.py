"""Reads a device as people write it for PyTorch, Paddle, MXNet, TensorFlow and jplace."""

import enum
import functools
import re

from jplace._base.errors import PlaceError, suggestion


class AllocationType(enum.Enum):
    """The kind of memory that a place stands for. Places sort in this order.

    Attributes:
      UNDEFINED: that of `Place()`, which has no device.
      CPU: ordinary host memory.
      GPU: the memory of a GPU, real or virtual.
      GPUPINNED: page-locked host memory that belongs to a GPU.
      TPU, XPU: the memory of a device of that backend.
      CUSTOM: the memory of a device of any other backend.
    """

    UNDEFINED = 0
    CPU = 1
    GPU = 2
    GPUPINNED = 3
    TPU = 4
    XPU = 5
    CUSTOM = 6


_NAMES = {
    "undefined": AllocationType.UNDEFINED,
    "cpu": AllocationType.CPU,
    "gpu": AllocationType.GPU,
    "cuda": AllocationType.GPU,
    "tpu": AllocationType.TPU,
    "xpu": AllocationType.XPU,
} | dict.fromkeys(
    ("gpupinned", "cudapinned", "cpupinned", "pinned", "pinnedhost"), AllocationType.GPUPINNED
)
_CHOICES = "cpu, cpu:N, gpu:N (or cuda:N), gpu_pinned, gpu_pinned:N, tpu:N, xpu:N or custom:NAME:N"

_REPR = re.compile(r"place ?\((.*)\)")
_TENSORFLOW = re.compile(r"^(/job:localhost/replica:0/task:0)?/ ?((physical_)?device ?: ?)?")
_CUSTOM = re.compile(r"custom ?: ?([\w.-]+) ?(?:: ?(\d+))?", re.ASCII)
_PLAIN = re.compile(r"([a-z]+(?:[ _-]+[a-z]+)?) ?(?:: ?(\d+)|\( ?(\d*) ?\))?", re.ASCII)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> tuple[AllocationType, str | None, int | None]:
    """(type, custom backend, id); the last two are None where the text gives none."""
    clean = " ".join(text.lower().split())
    if match := _REPR.fullmatch(clean):
        clean = match[1].strip()
    clean = _TENSORFLOW.sub("", clean)
    if match := _CUSTOM.fullmatch(clean):
        return AllocationType.CUSTOM, match[1], int(match[2]) if match[2] else None
    if match := _PLAIN.fullmatch(clean):
        name = re.sub(r"[ _-]", "", match[1]).removesuffix("place")  # Paddle's CUDAPlace(0).
        if name in _NAMES:
            digits = match[2] or match[3]
            return _NAMES[name], None, int(digits) if digits else None
    word = re.split(r"[^a-z_]", clean)[0]
    if word in _NAMES:
        hint = " It takes one index of 0 or more, after a colon."
    else:
        hint = suggestion(word, ("cpu", "gpu", "cuda", "gpu_pinned", "tpu", "xpu"))
    raise PlaceError(f"{text!r} is not a place.{hint} Valid choices are {_CHOICES}.")
