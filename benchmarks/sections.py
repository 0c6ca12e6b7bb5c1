"""The sections of docs/performance.md, and the module that measures each."""

import enum
from typing import NamedTuple


class Backend(enum.Enum):
    """Where a section runs. Those with GPU in their names take a real one, if there is one."""

    CPU = "the CPU"
    VIRTUAL = "virtual GPUs"
    ANY_GPU = "a virtual GPU"
    CPU_OR_GPU = "the host's CPU"
    STANDIN = "the stand-in driver"


class Section(NamedTuple):
    module: str
    backend: Backend
    needs: tuple[str, ...] = ()  # The libraries without which it has no row.
    environment: tuple[tuple[str, str], ...] = ()
    framework: str = "JAX"  # Whose version the table gives.


SECTIONS = {
    "streaming": Section("offload.gpt2_steps", Backend.ANY_GPU),
    "accelerate": Section(
        "offload.gpt2_accelerate", Backend.CPU_OR_GPU, ("torch", "accelerate"), framework="torch"
    ),
    "streaming-standin": Section("offload.standin", Backend.STANDIN),
    "transfers": Section("transfer.put", Backend.CPU),
    "transfers-standin": Section("transfer.standin", Backend.STANDIN),
    "checkpoints": Section("transfer.checkpoints", Backend.ANY_GPU),
    "checkpoints-standin": Section("transfer.checkpoints", Backend.STANDIN),
    "store": Section("store", Backend.ANY_GPU),
    "prefetch": Section("executors.prefetch", Backend.ANY_GPU),
    "overlap-standin": Section("executors.overlap_standin", Backend.STANDIN),
    "engine": Section("executors.engine", Backend.CPU),
    "memory": Section("diagnose.reports", Backend.ANY_GPU),
    "holders": Section("diagnose.holders", Backend.ANY_GPU, ("optax",)),
    "holders-standin": Section(
        "diagnose.holders", Backend.STANDIN, ("optax",), (("STANDIN_GPUS", "16384"),)
    ),
    "scale": Section("scale", Backend.VIRTUAL),
    "growth": Section("growth", Backend.VIRTUAL),
    "bus": Section("transfer.bus", Backend.ANY_GPU),
}
