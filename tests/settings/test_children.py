"""Child processes get the settings, however they were given and however the child is started."""

import json
import os
import textwrap

import pytest

import jplace
from jplace._settings import children
from tests.processes import run, script

PROGRAM = """
import json, multiprocessing, subprocess, sys
import jax

def show():
    options = jax.config.jax_default_matmul_precision, jax.config.jax_num_cpu_devices
    import jplace
    values = {name: setting.value for name, setting in jplace.settings().items()}
    limit = jplace.memory_stats("gpu:1").limit_bytes
    print(json.dumps([options, jplace.device_count(), limit, values]), flush=True)

if __name__ == "__main__":
    from absl import flags
    import jplace.flags
    flags.FLAGS(sys.argv)
    jplace.configure(allow_tf32_cudnn=False, virtual_gpu_memory="8MiB", allocator="bfc")
    show()
    for method in ("spawn", "forkserver"):
        child = multiprocessing.get_context(method).Process(target=show)
        child.start()
        child.join()
    subprocess.run([sys.executable, "-c", "import program; program.show()"])
"""


def test_every_setting_reaches_every_kind_of_child(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    ours = "--virtual_gpus=3 --selected_gpus=0,2 --gpu_memory_limit=3MiB --engine_type=naive"
    ours += " --noallow_tf32_cublas --nounified_memory"
    absls = "--jplace_cpu_devices=3 --nojplace_preallocate --jplace_pinned_memory_limit=4g"
    words = "-m", "jplace", "run", *ours.split(), "program.py", *absls.split()
    done = run(*words, cwd=tmp_path, JPLACE_ENGINE_TYPE="pooled")
    parent, *others = map(json.loads, done.stdout.splitlines())
    assert others == [parent] * 3, done.stderr
    assert parent[:3] == [["highest", 3], 2, 3 << 20] and parent[3]["engine_type"] == "naive"


def test_a_child_can_be_given_or_choose_other_settings():
    child = """
        import os, jax, jplace
        found = {name: (each.value, each.source) for name, each in jplace.settings().items()}
        assert found["cpu_devices"] == (3, "the parent's configure")
        assert found["engine_type"] == ("pooled", "JPLACE_ENGINE_TYPE")
        assert found["fraction_of_gpu_memory_to_use"] == (0.1, "XLA_PYTHON_CLIENT_MEM_FRACTION")
        assert "XLA_CLIENT_MEM_FRACTION" not in os.environ
        assert found["selected_gpus"] == (None, "default") and jax.config.jax_platforms == "cpu,tpu"
        jplace.set_allow_tf32_cublas(True)
        assert jax.config.jax_default_matmul_precision == "high"
        jplace.configure(cpu_devices=None)
        assert jax.config.jax_num_cpu_devices == -1 and "JAX_NUM_CPU_DEVICES" not in os.environ
        """
    script(
        f"""
        import subprocess
        jplace.configure(cpu_devices=3, engine_type="naive", allow_tf32_cublas=False)
        jplace.configure(fraction_of_gpu_memory_to_use=0.5, selected_gpus="none")
        assert os.environ["JAX_PLATFORMS"] == "cpu"
        theirs = dict(JPLACE_ENGINE_TYPE="pooled", XLA_PYTHON_CLIENT_MEM_FRACTION="0.1")
        os.environ.update(theirs, JAX_PLATFORMS="cpu,tpu")
        subprocess.run([sys.executable, "-c", {textwrap.dedent(child)!r}], check=True)
        """,
        JAX_DEFAULT_MATMUL_PRECISION="high",
        JAX_PLATFORMS="cuda",
    )


@pytest.mark.slow
def test_children_get_the_claimed_card_and_one_that_starts_jax_first_is_told():
    child = "import jax; jax.devices('cpu'); import jplace"
    done = script(
        f"""
        import subprocess
        from tests.backend import fake_nvml
        fake_nvml.install([
            fake_nvml.Handle(fake_nvml.uuid("GPU", n), free << 30, 16 << 30)
            for n, free in (("7", 1), ("8", 16))
        ])
        jplace.configure(selected_gpus="auto", cpu_devices=2)
        subprocess.run([sys.executable, "-c", {child!r}])
        """,
        JAX_PLATFORMS="cpu",
    )
    assert "Too late for selected_gpus='1' (in force: None):" in done.stderr
    assert "inherits selected_gpus from its parent" in done.stderr


def test_a_withdrawn_setting_leaves_nothing_for_children():
    before = dict(os.environ)
    jplace.configure(engine_type="naive", allow_tf32_cudnn=False)
    during = dict(os.environ)
    assert children.inherit() == {}  # As at a reload: a process is not its own parent.
    jplace.configure(engine_type=None, allow_tf32_cudnn=None)
    assert during["JAX_DEFAULT_MATMUL_PRECISION"] == "highest" and dict(os.environ) == before


def test_a_damaged_record_names_the_way_out(monkeypatch):
    for text in ("1", "{", '{"settings": {"cpu_devices": 2}}'):
        monkeypatch.setenv(children.RECORD, text)
        with pytest.raises(jplace.SettingsError, match="Unset it"):
            children.inherit()
