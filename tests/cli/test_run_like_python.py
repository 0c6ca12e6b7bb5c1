"""`jplace run X` beside `python X`, which says what is right."""

import signal
import textwrap
import zipapp

import pytest

from tests.processes import run
from tests.support import slow_after

SHOW_START = """\
import atexit, pickle, sys
class Own:
    pass
atexit.register(lambda: print(len(pickle.dumps(Own()))))
print(sys.argv, sys.path[:2], "jax" in sys.modules, "jplace" in sys.modules)
print(__file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
"""


def same(*args, stderr=True, **options):
    theirs, ours = (run(*how, *args, real=True, **options) for how in ([], ["-m", "jplace", "run"]))
    assert ours.stdout == theirs.stdout
    assert ours.stderr == theirs.stderr or not stderr
    return ours.stdout


@pytest.mark.parametrize(
    ("how", "ending", "code"),
    slow_after(
        1,
        [
            ("./package/__main__.py -x --flagfile=theirs", "1 / 0", 1),
            ("-m package -- -h", "sys.exit(3)", 3),
            ("package.pyz", "raise KeyboardInterrupt", -signal.SIGINT),
        ],
    ),
)
def test_a_program_starts_and_ends_the_same(tmp_path, how, ending, code):
    (tmp_path / "package").mkdir()
    (tmp_path / "package/__main__.py").write_text(SHOW_START + ending)
    zipapp.create_archive(tmp_path / "package")
    # Only for a script does Python leave runpy's frames out of a traceback.
    assert "False False" in same(*how.split(), cwd=tmp_path, code=code, stderr=code > 0)


def test_variables_count_as_they_are_at_the_programs_own_import(tmp_path):
    source = """
        import importlib.util, os
        os.environ["JAX_DEBUG_NANS"] = "1"
        del os.environ["JAX_DEBUG_NANS"], os.environ["JAX_NUMPY_RANK_PROMOTION"]
        assert importlib.util.find_spec("jax").origin.endswith("__init__.py")
        os.environ.update(JAX_ENABLE_X64="true", JAX_NUM_CPU_DEVICES="3", JAX_PLATFORMS="cpu")
        from jax.numpy import ones
        os.environ.update(JAX_DISABLE_JIT="1", JPLACE_ENGINE_TYPE="naive")
        del os.environ["JAX_ENABLE_X64"]
        import jax, jplace
        print(ones(1).dtype, len(jax.devices()), jplace.settings()["engine_type"].value)
        for name in ("debug_nans", "numpy_rank_promotion", "disable_jit"):
            print(jax.config.values["jax_" + name])
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"  # For a child.
        assert type(jax.__spec__.loader) is type(jax.__loader__)
        """
    (tmp_path / "program.py").write_text(textwrap.dedent(source))
    text = same("program.py", cwd=tmp_path, JAX_NUMPY_RANK_PROMOTION="raise")
    assert text.split() == ["float64", "3", "naive", "False", "allow", "False"]


def test_a_variable_of_one_test_does_not_reach_the_next(tmp_path):
    source = """
        import os, jax.numpy as jnp
        def test_first(monkeypatch):
            monkeypatch.setenv("JAX_ENABLE_X64", "1")
            assert jnp.ones(1).dtype == "float32"
        def test_second(monkeypatch):
            monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "true")
            assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
            assert jnp.ones(1).dtype == "float32"
        """
    (tmp_path / "test_it.py").write_text(textwrap.dedent(source))
    words = "-m", "jplace", "run", "--nopreallocate", "-m", "pytest", "-q", "-Werror"
    done = run(*words, cwd=tmp_path, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert "2 passed" in done.stdout and "jplace:" not in done.stderr


def test_a_variable_that_cannot_apply_is_reported(tmp_path):
    (tmp_path / "__main__.py").write_text(
        "import os\n"
        "os.environ.update(JAX_NUM_CPU_DEVICES='3', JAX_DEFAULT_MATMUL_PRECISION='high')\n"
        "import jax\n"
        "print(jax.config.jax_default_matmul_precision)"
    )
    done = run("-m", "jplace", "run", "--place=cpu", "--noallow_tf32_cudnn", tmp_path)
    assert "JAX_NUM_CPU_DEVICES='3' could not be applied" in done.stderr
    assert "PRECISION='high' is ignored" in done.stderr and done.stdout == "highest\n"


def test_a_missing_module_is_a_usage_error():
    assert "no module" in run("-m", "jplace", "run", "-m", "missing.too", code=2).stderr
