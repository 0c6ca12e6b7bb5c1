"""Two measures of the host memory that this process uses."""

import ctypes

import psutil


class _MallocInfo(ctypes.Structure):
    _fields_ = [(f"field{n}", ctypes.c_size_t) for n in range(10)]


def heap_bytes() -> int:
    """What malloc has handed out. Pinned memory and the stand-in's cards come from elsewhere."""
    query = ctypes.CDLL(None).mallinfo2
    query.restype = _MallocInfo
    info = query()
    return int(info.field4 + info.field7)  # In mapped blocks, and in arenas.


def anonymous_bytes() -> int:
    """Resident, less the pages of libraries and files, which the kernel drops at will."""
    memory = psutil.Process().memory_info()
    return memory.rss - getattr(memory, "shared", 0)
