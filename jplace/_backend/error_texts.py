"""How XLA, CUDA and their neighbours say that memory has run out, and what else they say."""

import errno
import re
from typing import Literal, NamedTuple, TypeAlias

import jax

from jplace._backend import capacity

# "card" is the part of a GPU that lies outside XLA's pool. "staging" is XLA's pool for uploads.
Memory: TypeAlias = Literal["device", "card", "pinned", "staging", "host"]

_SIZE = re.compile(
    r"(?:allocat(?:ing|e)(?: request for| a)? |(?:allocation|rounded)_size=)"
    r"(\d+(?:\.(\d+))?)[ -]?([KMGTPE]iB|bytes?|B)\b"
)
_ORDINAL = re.compile(r"on device (?:ordinal )?(\d+)|\[(\d+)\] Failed|allocator GPU_(\d+)_")
_PROGRAM = re.compile(r"executable_name='([^']*)'")
# On the CPU a program that takes a failed result repeats the words under another status.
_EXHAUSTED = re.compile("RESOURCE_EXHAUSTED|Out of memory (?:allocating|while trying to allocate)")
_NOT_MEMORY = re.compile(r"shared memory size|registers|LAUNCH_OUT_OF_RESOURCES", re.IGNORECASE)
_CUDA = "CUDA_ERROR_OUT_OF_MEMORY|cudaErrorMemoryAllocation|(?i:cuda[^\n]{0,80}out of memory)"

# (library, pattern that always means out of memory, pattern that other faults produce too).
_LIBRARIES = (
    (
        "cuBLAS",
        "CUBLAS_STATUS_ALLOC_FAILED",
        "CUBLAS_STATUS_NOT_INITIALIZED|(?i:(?:initialize|no) BLAS support|without BLAS support"
        "|failed to create cublas|blas(?:_support)? != nullptr)",
    ),
    (
        "cuDNN",
        "CUDNN_STATUS_(?:ALLOC|INTERNAL_ERROR_DEVICE_ALLOCATION)_FAILED",
        "CUDNN_STATUS_(?:NOT_INITIALIZED|INTERNAL_ERROR)|DNN library initialization failed"
        "|dnn_support != nullptr|(?i:could not create cudnn handle)",
    ),
    ("cuSOLVER", "CUSOLVER_STATUS_ALLOC_FAILED", r"gpusolverDnCreate\("),
    ("cuSPARSE", "CUSPARSE_STATUS_ALLOC_FAILED", r"gpusparseCreate\("),
    ("cuFFT", "CUFFT_ALLOC_FAILED", "Failed to (?:create|make) cuFFT"),
    ("NCCL", "(?is:nccl.*(?:out of memory|failed to cuda c?alloc))", None),
    ("PyTorch", r"CUDA out of memory\. Tried to allocate", None),
    ("CUDA's graph launcher", "(?is:(?:cuda graph|command buffer).*out.of.memory)", None),
    ("CUDA's module loader", f"(?is:Failed to (?:load|get module)).*(?:{_CUDA})", None),
)


class Shortage(NamedTuple):
    """What an error's text says. A field is None where it is silent."""

    memory: Memory | None = None
    nbytes: int | None = None
    precision: int = 0  # The text rounds `nbytes` by up to this.
    ordinal: int | None = None  # CUDA's number of the card.
    program: str | None = None  # The one that failed, or the last that took its results.
    library: str | None = None
    is_certain: bool = True  # False if other faults produce the same message.

    def could_be(self, nbytes: int) -> bool:
        """Whether a buffer of this size would have made the request."""
        excess = (self.nbytes or 0) - nbytes
        return nbytes > 0 and -self.precision <= excess <= self.precision + capacity.granule()


def is_exhausted(error: BaseException) -> bool:
    # JAX's C++ dispatch reports some failed allocations as ValueError.
    is_xlas = isinstance(error, jax.errors.JaxRuntimeError | ValueError)
    return is_xlas and _EXHAUSTED.search(str(error)) is not None


def read(error: BaseException) -> Shortage | None:
    """None for an error that cannot be a lack of memory."""
    if isinstance(error, OSError):
        return Shortage("host") if error.errno == errno.ENOMEM else None
    if not isinstance(error, MemoryError | RuntimeError | ValueError):
        return None
    text = str(error)
    if (failure := _classify(error, text)) is None:
        return None
    if size := _SIZE.search(text):
        unit = 1024 ** ("BKMGTPE".index(size[3][0].upper()))
        precision = unit // 10 ** len(size[2] or "")
        failure = failure._replace(nbytes=int(float(size[1]) * unit), precision=precision)
    if ordinal := _ORDINAL.search(text):
        failure = failure._replace(ordinal=int(ordinal[ordinal.lastindex or 0]))
    program = _PROGRAM.search(text)
    return failure._replace(program=program[1] if program else None)


def _classify(error: BaseException, text: str) -> Shortage | None:
    if isinstance(error, MemoryError):
        return Shortage("host")
    for library, certain, _ in _LIBRARIES:
        if re.search(certain, text):
            return Shortage("card", library=library)
    if "pinned host staging buffer" in text:
        return Shortage("staging")
    if is_exhausted(error) and not _NOT_MEMORY.search(text):
        if re.search("Out of host memory|_host_bfc", text):
            return Shortage("pinned")
        if "Out of memory allocating" in text:
            return Shortage("host")
        return Shortage("device" if _SIZE.search(text) else None)
    if re.search(_CUDA, text):
        return Shortage("card", library="CUDA")
    for library, _, doubtful in _LIBRARIES:
        if doubtful and re.search(doubtful, text):
            return Shortage("card", library=library, is_certain=False)
    if re.search("[XY]NNPACK operation failed", text):
        return Shortage("host", library="XLA's CPU library", is_certain="out of memory" in text)
    return None
