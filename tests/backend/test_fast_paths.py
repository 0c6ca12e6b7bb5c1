"""A new JAX release may cost speed, never the import."""

import json
import re
import textwrap

import pytest

from jplace._backend.jax import fast_paths
from tests.processes import run, script
from tests.support import ROOT

USE = """
import numpy as np, jplace
from jplace._cli.main import main
jplace.configure(virtual_gpus=2, allow_tf32_cublas=False)
source = np.arange(1 << 17, dtype=np.float32)
tree = jplace.put(jplace.put([source, source[:4], 2.5], "gpu_pinned"), "gpu:0")
source[:] = 0
moved = jplace.GPUContext("gpu:1").submit(lambda x: x, tree).result()
assert [x.sum() > 0 for x in jplace.to_numpy(moved)] == [True] * 3 and moved[2].weak_type
assert jplace.place_of(jax.vmap(lambda x: jplace.put(x, "gpu:1"))(tree[1])) == jplace.GPUPlace(1)
assert jplace.memory_report("gpu:0").holders[0].file == "<string>"
main(["info", "--json"])
"""


def info(*args, **variables):
    return run("-m", "jplace", "info", *args, **{fast_paths.DISABLE: ""} | variables).stdout


def test_every_fast_path_works_on_this_jax():
    assert json.loads(info("--json"))["fast_paths_off"] == {}


def test_info_lists_the_fast_paths_that_are_off_and_the_docs_list_them_all():
    text = info(**{fast_paths.DISABLE: "1"})
    off = re.findall(rf"^(.*\w) +{fast_paths.DISABLE} is set", text, re.MULTILINE)
    page = (ROOT / "docs/development/architecture.md").read_text().partition("## Fast paths")[2]
    assert sorted(off) == sorted(re.findall(r"^\| ([^|]+) \| `", page.split("##")[0], re.MULTILINE))
    assert len(off) > 5


@pytest.mark.parametrize(
    ("change", "off"),
    [
        ("del jax.log_compiles, jax.explain_cache_misses", []),
        ("del xla_client.HostBufferSemantics", ["direct uploads"]),
        (
            "del jax.extend.core.find_top_trace, jax.extend.backend.register_backend_cache",
            ["trace check"],
        ),
        ("del jax.interpreters.ad.primitive_jvps", ["limits under vmap and grad"]),
        (
            """
            real = xla_client.batched_device_put
            xla_client.batched_device_put = lambda *args, **kwargs: real(*args[:5], **kwargs)
            """,
            ["direct uploads"],  # It is still there, but no longer reads its source at once.
        ),
        (
            """
            import builtins
            real = builtins.__import__
            def hide(name, globals=None, *args, **kwargs):
                importer = (globals or {}).get("__name__", "")
                is_ours = importer.startswith("jplace") and not importer.endswith("virtual")
                if is_ours and name.startswith(("jax._src", "jaxlib")):
                    raise ImportError(name)
                return real(name, globals, *args, **kwargs)
            builtins.__import__ = hide
            """,
            [
                "CPU beside JAX_PLATFORMS",
                "CUDA plugin options",
                "batched copies",
                "direct uploads",
                "prompt release of host buffers",
                "raw call stacks",
                "start-up check",
                "trace key",
            ],
        ),
    ],
)
def test_a_jax_that_has_changed(change, off):
    start = """
import jax, jax.extend.backend, jax.extend.core, jax.interpreters.ad
from jaxlib import xla_client
"""
    source = start + textwrap.dedent(change) + USE
    done = run("-c", source, **{fast_paths.DISABLE: ""})
    assert sorted(json.loads(done.stdout)["fast_paths_off"]) == off


def test_a_late_setting_is_refused_with_no_fast_path():
    script(
        """
        before = jax.config.values
        jplace.settings()
        assert jax.config.values == before
        jplace.configure(cpu_devices=3)
        assert len(jax.devices("cpu")) == 3
        pytest.raises(jplace.SettingsError, jplace.configure, cpu_devices=2)
        """,
        **{fast_paths.DISABLE: "yes"},
    )


def test_virtual_gpus_have_no_public_route_and_say_so():
    script(
        """
        from jaxlib import xla_client
        real = xla_client.make_cpu_client
        xla_client.make_cpu_client = lambda *, asynchronous, **rest: real(asynchronous, **rest)
        jplace.configure(virtual_gpus=1)
        with pytest.raises(jplace.PlaceError, match="virtual_gpus needs a call.*use cpu_devices"):
            jplace.places()
        """
    )
