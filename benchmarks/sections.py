"""The benchmarks' sections, the module that measures each, and the rows that the docs publish."""

import enum
from typing import NamedTuple

from benchmarks.tables import PublishedRow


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
    publishes_table: bool = False  # Whole, in docs/development/benchmarks.md.


SECTIONS = {
    "streaming": Section("offload.gpt2_steps", Backend.ANY_GPU),
    "accelerate": Section(
        "offload.gpt2_accelerate", Backend.CPU_OR_GPU, ("torch", "accelerate"), framework="torch"
    ),
    "streaming-standin": Section("offload.standin", Backend.STANDIN),
    "loops": Section("offload.loops", Backend.VIRTUAL, ("optax",), publishes_table=True),
    "loops-standin": Section(
        "offload.loops_standin", Backend.STANDIN, ("optax",), publishes_table=True
    ),
    "experts": Section("offload.experts", Backend.VIRTUAL, publishes_table=True),
    "experts-standin": Section("offload.experts", Backend.STANDIN, publishes_table=True),
    "staged": Section("offload.staged", Backend.VIRTUAL, ("optax",), publishes_table=True),
    "estimates": Section("offload.estimates", Backend.VIRTUAL, ("optax",), publishes_table=True),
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

# The rows that docs/performance.md keeps, by section. The README repeats some of them.
PUBLISHED = {
    "streaming": [
        PublishedRow("256 tokens", "resident `jit`", "`offload` of GPT-2, 256 tokens"),
        PublishedRow(
            "256 tokens",
            "a hand-cut, double-buffered `device_put` loop",
            "`offload` of GPT-2, 256 tokens",
        ),
        PublishedRow("one token", "resident `jit`", "`offload` of GPT-2, one token"),
        PublishedRow(
            "an AdamW step, 256 tokens", "resident `jit`", "`offload` of GPT-2, an AdamW step"
        ),
        PublishedRow(
            "the first AdamW step, measured once",
            "that of resident `jit`",
            "the first such step, with compilation, measured once",
        ),
    ],
    "streaming-standin": [
        PublishedRow(
            "XLA's peak over its AdamW steps", "the budget", "XLA's peak memory over AdamW steps"
        ),
        PublishedRow(
            "48 layers, a training step",
            "the slower of copies and kernels alone",
            "a training step of 48 layers, with simulated delays",
        ),
    ],
    "loops": [
        PublishedRow(
            "`attention_gradient`, a steady call",
            "a hand-written loop",
            "attention's gradient under 32 MiB",
        ),
        PublishedRow(
            "a recurrent `scan` over 10,000 host rows",
            "resident `jit`",
            "`scan` over 10,000 host rows",
        ),
    ],
    "transfers": [
        PublishedRow("4 KiB, results dropped", "`device_put`", "`put` of 4 KiB, results dropped"),
        PublishedRow("64 MiB, results kept", "`device_put`", "`put` of 64 MiB, results kept"),
    ],
    "transfers-standin": [
        PublishedRow(
            "up, 64 MiB, results dropped", "`device_put`", "`put` of 64 MiB, results dropped"
        ),
        PublishedRow(
            "down, 64 MiB, results kept", "`device_get`", "`to_numpy` of 64 MiB, results kept"
        ),
        PublishedRow(
            "down, one array of 4 KiB, results dropped",
            "`device_get`",
            "`to_numpy` of 4 KiB, results dropped",
        ),
    ],
    "checkpoints": [
        PublishedRow(
            "GPT-2 from the page cache",
            "`safetensors.flax.load_file`",
            "loading GPT-2 from the page cache",
        )
    ],
    "checkpoints-standin": [
        PublishedRow(
            "GPT-2 from the page cache",
            "`safetensors.flax.load_file`",
            "the same, with a second copy for the bus",
        )
    ],
    "prefetch": [
        PublishedRow(
            "a loader and a step that each sleep for 10 ms",
            "`grain.experimental.device_put`",
            "a batch of `prefetch`, with a loader and a step of 10 ms each",
        )
    ],
    "engine": [
        PublishedRow(
            "an empty task, among 10,000 of MXNet's random workload",
            "`dask.threaded.get`",
            "an empty engine task, among 10,000 with random dependencies",
        )
    ],
}
