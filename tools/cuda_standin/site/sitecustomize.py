"""Lets JAX start its CUDA plugin on the stand-in, without importing JAX early."""

import importlib.machinery
import os
import sys


class DeviceNodeFinder:
    """JAX skips `cuda` unless it sees one of NVIDIA's device nodes."""

    @staticmethod
    def find_spec(name, path, target=None):
        if name != "jax._src.hardware_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def patched(module):
            execute(module)
            module.has_visible_nvidia_gpu = lambda: True

        spec.loader.exec_module = patched
        return spec


sys.meta_path.insert(0, DeviceNodeFinder)
# Set in each process, because tests clear XLA's and JAX's variables for their children.
if os.environ["STANDIN_XLA_FLAGS"] not in os.environ.get("XLA_FLAGS", ""):
    os.environ["XLA_FLAGS"] = f"{os.environ['STANDIN_XLA_FLAGS']} {os.environ.get('XLA_FLAGS', '')}"
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
