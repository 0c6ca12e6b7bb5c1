"""The public names, the order of the layers, and where private JAX names may stand."""

import ast
import inspect
import re

import jplace
import jplace.testing
from tests.support import ROOT, script

PUBLIC = [
    "AllocationType",
    "CPUContext",
    "CPUPlace",
    "CustomContext",
    "CustomPlace",
    "DeviceContext",
    "DeviceContextPool",
    "Engine",
    "EngineError",
    "FallbackWarning",
    "FnProperty",
    "GPUContext",
    "GPUPinnedPlace",
    "GPUPlace",
    "JplaceError",
    "MemoryReport",
    "MemoryStats",
    "MemoryType",
    "NaiveEngine",
    "OffloadStore",
    "Operator",
    "OutOfMemoryError",
    "Place",
    "PlaceError",
    "PreferredMemory",
    "SettingsError",
    "Stream",
    "TPUContext",
    "TPUPlace",
    "ThreadedEnginePerDevice",
    "ThreadedEnginePooled",
    "TransferError",
    "Var",
    "XPUContext",
    "XPUPlace",
    "auto_place",
    "configure",
    "conv_precision",
    "copy",
    "copy_async",
    "create_engine",
    "current_place",
    "device_count",
    "empty_cache",
    "estimate_memory",
    "explain_oom",
    "find_batch_size",
    "gather_memory_reports",
    "get_allow_tf32_cublas",
    "get_allow_tf32_cudnn",
    "is_out_of_memory",
    "matmul_precision",
    "max_alloc_size",
    "max_chunk_size",
    "memory_limit",
    "memory_report",
    "memory_stats",
    "memory_usage",
    "min_chunk_size",
    "offload",
    "open_safetensors",
    "place_guard",
    "place_of",
    "place_outputs",
    "places",
    "prefetch",
    "put",
    "set_allow_tf32_cublas",
    "set_allow_tf32_cudnn",
    "set_place",
    "settings",
    "synchronize",
    "to_numpy",
    "track_memory",
]

LAYERS = [
    "_errors",
    "_sizes",
    "_trees",
    "_checkpoints",
    "_lifetime",
    "_runtime",
    "_settings",
    "_place",
    "_memory",
    "_programs",
    "_oom",
    "_transfer",
    "_context",
    "_engine",
    "_offload",
    "_streaming",
    "testing",
    "flags",
    "_cli",
]
SOURCES = sorted((ROOT / "jplace").rglob("*.py"))


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def layer_of(path):
    return path.relative_to(ROOT / "jplace").parts[0].removesuffix(".py")


def test_the_public_names():
    assert sorted(jplace.__all__) == sorted(PUBLIC)
    assert {name for name in vars(jplace) if not name.startswith("_")} <= {
        *PUBLIC,
        "testing",
        "flags",
    }
    assert jplace.testing.__all__ == ["assert_no_leak", "assert_on"]
    script(
        "import jplace.flags as f; assert f.__all__ == ['DEFINE_place', 'DEFINE_preferred_memory']"
    )


def test_every_public_name_is_documented():
    reference = (ROOT / "docs" / "api.md").read_text()
    for name in PUBLIC:
        value = getattr(jplace, name)
        members = (
            [m for m in vars(value) if not m.startswith("_")] if inspect.isclass(value) else []
        )
        assert value.__doc__, name
        for word in (name, *members):
            assert re.search(rf"`[^`]*\b{word}\b", reference), f"{name}: {word}"


def test_errors_are_also_the_built_in_type():
    for error, builtin in {
        jplace.PlaceError: ValueError,
        jplace.SettingsError: ValueError,
        jplace.TransferError: ValueError,
        jplace.OutOfMemoryError: MemoryError,
        jplace.EngineError: RuntimeError,
    }.items():
        assert issubclass(error, builtin) and issubclass(error, jplace.JplaceError)


def test_imports_point_down():
    for path in SOURCES:
        if (own := layer_of(path)) in LAYERS[:-1]:
            for name in imports(path):
                if name.split(".")[0] == "jplace":
                    used = name.partition(".")[2].split(".")[0]
                    assert used in LAYERS[: LAYERS.index(own) + 1], f"{path} imports {name}"
    assert {layer_of(path) for path in SOURCES} == {*LAYERS, "__init__", "__main__"}


def test_only_the_runtime_knows_jaxs_insides():
    for path in SOURCES:
        if layer_of(path) != "_runtime":
            private = [n for n in imports(path) if n.startswith(("jax._src", "jaxlib", "pynvml"))]
            assert not private, path
            assert "jax._src" not in path.read_text() and "__version_info__" not in path.read_text()
