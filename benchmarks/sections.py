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
    "streaming": Section("streaming", Backend.ANY_GPU),
    "accelerate": Section(
        "gpt2_accelerate", Backend.CPU_OR_GPU, ("torch", "accelerate"), framework="torch"
    ),
    "streaming-standin": Section("streaming_standin", Backend.STANDIN),
    "transfers": Section("transfers", Backend.CPU),
    "transfers-standin": Section("transfers_standin", Backend.STANDIN),
    "checkpoints": Section("checkpoints", Backend.ANY_GPU),
    "checkpoints-standin": Section("checkpoints", Backend.STANDIN),
    "store": Section("store", Backend.ANY_GPU),
    "prefetch": Section("prefetch", Backend.ANY_GPU),
    "overlap-standin": Section("overlap_standin", Backend.STANDIN),
    "engine": Section("engine", Backend.CPU),
    "memory": Section("memory", Backend.ANY_GPU),
    "holders": Section("holders", Backend.ANY_GPU, ("optax",)),
    "holders-standin": Section(
        "holders", Backend.STANDIN, ("optax",), (("STANDIN_GPUS", "16384"),)
    ),
    "scale": Section("scale", Backend.VIRTUAL),
    "growth": Section("growth", Backend.VIRTUAL),
    "bus": Section("bus", Backend.ANY_GPU),
}
