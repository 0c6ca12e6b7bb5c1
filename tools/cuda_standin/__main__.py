"""Builds the stand-in and runs Python on it, with the arguments given.

python -m tools.cuda_standin -m jplace info
"""

import os
import subprocess
import sys
import tempfile

from tools.cuda_standin import build

XLA_FLAGS = (
    "--xla_gpu_enable_command_buffer=",  # No CUDA graphs.
    "--xla_gpu_autotune_level=0",
    "--xla_gpu_enable_triton_gemm=false",
    "--xla_gpu_gemm_rewrite_size_threshold=1000000000000",  # No cuBLAS.
    "--xla_gpu_enable_libnvptxcompiler=false",
    "--xla_gpu_enable_libnvjitlink=false",
    "--xla_gpu_force_compilation_parallelism=1",  # One PTX module a program.
)


def prepended(variable, *paths):
    return os.pathsep.join(str(path) for path in (*paths, os.environ.get(variable)) if path)


def main(arguments):
    with build.locked():
        driver, plugin = build.driver(), build.plugin()
    with tempfile.NamedTemporaryFile("r") as skipped:
        environment = {"STANDIN_DELAY_US": "200"} | dict(os.environ)
        environment |= {
            "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", driver / "lib"),
            "PYTHONPATH": prepended("PYTHONPATH", build.HERE / "site", plugin),
            "STANDIN_XLA_FLAGS": " ".join((f"--xla_gpu_cuda_data_dir={driver}", *XLA_FLAGS)),
            "STANDIN_SKIPPED_LOG": skipped.name,
        }
        code = subprocess.run([sys.executable, *arguments], env=environment).returncode
        if lines := sorted(set(skipped)):
            print("The stand-in skipped work, so the run fails:\n", *lines, file=sys.stderr)
    return code or int(bool(lines))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
