"""A machine with NVIDIA cards, faked at the functions of `pynvml` that jplace calls."""

import dataclasses
import os
import types

import pynvml

from jplace._backend.cuda import visibility

GIB = 1 << 30
# Cards are claimed by UUID across the machine, so each test run has its own.
RUN = os.environ.setdefault("FAKE_NVML_RUN", f"{os.getpid():012x}")


@dataclasses.dataclass
class Handle:
    uuid: str
    free: int | None
    total: int
    instances: list | None = None
    instance_id: int = 0
    processes: dict | None = None  # The bytes of each, by id.


def uuid(prefix, digit):
    return f"{prefix}-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{RUN}"


INSTANCES = [
    Handle(uuid("MIG", "d"), 9 * GIB, 10 * GIB, instance_id=1),
    None,
    Handle(uuid("MIG", "e"), 19 * GIB, 20 * GIB, instance_id=5),
]
CARDS = [
    Handle(uuid("GPU", "a"), 4 * GIB, 16 * GIB),
    Handle(uuid("GPU", "b"), 30 * GIB, 32 * GIB),
    Handle(uuid("GPU", "c"), None, 80 * GIB, INSTANCES),
]


def install(cards=CARDS, patch=setattr):
    patch(visibility, "jax_cannot_select", False)  # CUDA does not know these cards.
    sessions = []

    def found(value, code):
        if not sessions:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_UNINITIALIZED)
        if value is None:
            raise pynvml.NVMLError(code)
        return value

    def memory(handle):
        free = found(handle.free, pynvml.NVML_ERROR_NO_PERMISSION)
        return types.SimpleNamespace(free=free, total=handle.total)

    def processes(handle):
        held = found(handle.processes, pynvml.NVML_ERROR_NOT_SUPPORTED)
        return [types.SimpleNamespace(pid=pid, usedGpuMemory=n) for pid, n in held.items()]

    missing, unsupported = pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_NOT_SUPPORTED
    for name, fake in {
        "Init": lambda: sessions.append(1),
        "Shutdown": sessions.pop,
        "DeviceGetCount": lambda: found(len(cards), missing),
        "DeviceGetHandleByIndex": lambda n: found(cards[n], pynvml.NVML_ERROR_NO_PERMISSION),
        "DeviceGetUUID": lambda h: found(h.uuid, missing),
        "DeviceGetMemoryInfo": memory,
        "DeviceGetComputeRunningProcesses": processes,
        "DeviceGetGraphicsRunningProcesses": lambda h: [],
        "DeviceGetMigMode": lambda h: found(h.instances and [1, 1], unsupported),
        "DeviceGetMaxMigDeviceCount": lambda h: len(h.instances),
        "DeviceGetMigDeviceHandleByIndex": lambda h, n: found(h.instances[n], missing),
        "DeviceGetGpuInstanceId": lambda h: h.instance_id,
        "DeviceGetComputeInstanceId": lambda h: 0,
    }.items():
        assert hasattr(pynvml, f"nvml{name}")
        patch(pynvml, f"nvml{name}", fake)
    return sessions


def install_no_driver(patch=setattr):
    def fail():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    patch(pynvml, "nvmlInit", fail)
