"""Start-up settings need a process in which JAX has not started. C3 and C4 are Paddle's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jplace
from jplace import SettingsError
from tests.processes import run, script
from tests.support import GIB

FRACTION = "fraction_of_gpu_memory_to_use"


def test_import_starts_and_changes_nothing():
    run(
        "-c",
        """
import os, threading, jax, pickle
from absl import flags
from jax._src import xla_bridge
before = dict(os.environ), dict(jax.config.values), list(flags.FLAGS)
import jplace, jplace.testing
pickle.loads(pickle.dumps(jplace.Place("gpu:3"))), jplace.settings()
jplace.place_outputs(abs, "gpu:3"), jplace.PreferredMemory.parse("gpu:1")
assert before == (dict(os.environ), dict(jax.config.values), list(flags.FLAGS))
jplace.configure(virtual_gpus=2, cpu_devices=3, allow_tf32_cublas=False, gpu_memory_limit="1m")
assert not xla_bridge.backends_are_initialized() and threading.active_count() == 1
""",
        real=True,
    )


@pytest.mark.parametrize("flag", [FRACTION, f"jplace_{FRACTION}"])
@pytest.mark.parametrize("older", [{}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}])
def test_the_flag_reaches_the_cuda_plugins_options(flag, older):
    script(
        """
        import jplace.flags
        from absl import app
        from jaxlib.xla_client import generate_pjrt_gpu_plugin_options
        def main(argv):
            options = generate_pjrt_gpu_plugin_options()
            assert (options["memory_fraction"], options["preallocate"]) == (0.3, False)
            assert options["allocator"] == "cuda_async"
            assert jplace.settings()["fraction_of_gpu_memory_to_use"].source == sys.argv[1][:-4]
        app.run(main)
        """,
        f"--{flag}=30%",
        "--nojplace_preallocate",
        "--jplace_allocator=CUDA-Async",
        **older,
    )


def test_jaxlib_accepts_exactly_our_allocators():
    script(
        """
        from jaxlib.xla_client import generate_pjrt_gpu_plugin_options as options
        for name in "default bfc cuda_async platform vmm address nonsense".split():
            try:
                jplace.configure(allocator=name)
            except jplace.SettingsError:
                os.environ["XLA_PYTHON_CLIENT_ALLOCATOR"] = name
                pytest.raises(ValueError, options)
            else:
                assert options()["allocator"] == name
        """
    )


def test_precedence_and_withdrawal():
    script(
        """
        from absl import flags
        import jplace.flags
        name = "fraction_of_gpu_memory_to_use"
        def check(value, source):
            setting = jplace.settings()[name]
            assert (setting.value, setting.source) == (value, source)
            assert float(os.environ["XLA_CLIENT_MEM_FRACTION"]) == value
        check(0.3, "JPLACE_FRACTION_OF_GPU_MEMORY_TO_USE")
        jplace.configure(**{name: 0.5})
        flags.FLAGS(["program", f"--jplace_{name}=0.4"])
        check(0.5, "configure")
        jplace.configure(**{name: None})
        check(0.4, f"--jplace_{name}")
        jplace.configure(gpu_memory_limit="100 MB", virtual_gpus=1)
        assert jplace.settings()[name].value is None
        assert jplace.memory_stats("gpu:0").limit_bytes == 100_000_000
        """,
        JPLACE_FRACTION_OF_GPU_MEMORY_TO_USE="0.3",
        PADDLE_FRACTION_GPU_MEMORY_TO_USE="0.2",
        XLA_CLIENT_MEM_FRACTION="0.1",
    )


def test_paddles_variable_outranks_xlas():
    script(
        "assert os.environ['XLA_CLIENT_MEM_FRACTION'] == '0.2'",
        PADDLE_FRACTION_GPU_MEMORY_TO_USE="0.2",
        XLA_CLIENT_MEM_FRACTION="0.1",
    )


def test_xlas_variables_are_reported_as_found_and_restored():
    script(
        """
        before = dict(os.environ), dict(jax.config.values)
        found = jplace.settings()
        assert found["fraction_of_gpu_memory_to_use"].value == 4
        assert (found["preallocate"].value, found["cpu_devices"].value) == (True, 3)
        changes = dict(fraction_of_gpu_memory_to_use=1, preallocate="off", virtual_gpus=1,
                       cpu_devices=" 2 ", pinned_memory_limit="2g")
        jplace.configure(**changes)
        assert os.environ["XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB"] == "2"
        jplace.configure(**dict.fromkeys(changes))
        assert before == (dict(os.environ), dict(jax.config.values)) and jplace.settings() == found
        assert jplace.device_count("cpu") == 3 and "virtual" not in str(jplace.memory_report())
        """,
        XLA_PYTHON_CLIENT_MEM_FRACTION="4.0",
        XLA_PYTHON_CLIENT_PREALLOCATE="FALSE",
        XLA_FLAGS="--xla_force_host_platform_device_count=3",
    )


def test_a_bad_variable_fails_the_import():
    done = run("-c", "import jplace", code=1, real=True, JPLACE_VIRTUAL_GPUS="many")
    assert "SettingsError: JPLACE_VIRTUAL_GPUS='many'" in done.stderr
    done = run("-c", "import jplace", code=1, JPLACE_VIRTUAL_GPU="1", JPLACE_HOME="elsewhere")
    assert "Did you mean 'JPLACE_VIRTUAL_GPUS'" in done.stderr


def test_a_bad_value_changes_nothing():
    script(
        """
        before = dict(os.environ), jplace.settings()
        for bad in (dict(allocator="bcf"), dict(gpu_memory_limit="2g"), dict(selected_gpus="0,1"),
                    dict(gpu_memory_limit=5, fraction_of_gpu_memory_to_use=0.5)):
            with pytest.raises(jplace.SettingsError):
                jplace.configure(preallocate=False, allow_tf32_cudnn=False, virtual_gpus=1, **bad)
        assert before == (dict(os.environ), jplace.settings())
        assert jax.config.jax_default_matmul_precision is jax.config.jax_platforms is None
        """
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (FRACTION, 50, "give 0.5 or '50%'"),
        *((FRACTION, value, "outside") for value in (0, 1.5, -1, "nan", "150%")),
        *((FRACTION, value, "not a fraction") for value in (True, "4GiB", "0,5")),
        ("gpu_memory_limit", "lots", "not a size"),
        ("preallocate", "maybe", "true or false"),
        ("allocator", "cuda_asinc", "Did you mean 'cuda_async'"),
        ("pinned_memory_limit", "1.5GiB", "whole GiB"),
        *(("selected_gpus", value, "selects no GPUs") for value in ("", "-1", "a", 0.5)),
        ("selected_gpus", [1, 1], "twice"),
        ("selected_gpus", "2,0", "Give '0,2'"),
        ("cpu_devices", 0, "from 1 to"),
        ("virtual_gpus", 100000, "from 0 to 256"),
        ("engine_type", "fast", "naive, pooled or per_device"),
        ("virtual_gpu", 1, "Did you mean 'virtual_gpus'"),
    ],
)
def test_bad_values(name, value, message):
    with pytest.raises(SettingsError, match=message):
        jplace.configure(**{name: value})


def test_late_settings_raise_but_repeats_do_not():
    before = jplace.settings()
    with pytest.raises(SettingsError, match=r"Too late for cpu_devices=3.*restart the kernel"):
        jplace.configure(cpu_devices=3, engine_type="naive")
    assert jplace.settings() == before
    jplace.configure(cpu_devices="2", virtual_gpus=before["virtual_gpus"].value)
    assert jplace.settings() == before


def test_a_variable_written_after_configure_does_not_win_silently():
    program = """
        jplace.configure(virtual_gpus=1, fraction_of_gpu_memory_to_use=0.5)
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
        {start}
        assert jplace.memory_stats("gpu:0").limit_bytes == 1 << 29
        """
    assert "was set to" not in script(program.format(start="")).stderr
    assert "was set to '0.9' after" in script(program.format(start="jax.devices()")).stderr


def test_a_jax_option_changed_after_configure_is_reported():
    script(
        """
        jplace.configure(virtual_gpus=2)
        jax.config.update("jax_platforms", "cpu")
        with pytest.warns(RuntimeWarning, match="jax_platforms was set to 'cpu'"):
            assert jplace.device_count() == 0
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=8"
        pytest.raises(jplace.SettingsError, jplace.configure, cpu_devices=8)
        """
    )


def test_virtual_gpus():
    script(
        """
        assert jplace.device_count() == 2 and jplace.current_place() == jplace.GPUPlace(0)
        assert jplace.memory_usage("gpu:1") == (8 << 20, 8 << 20)
        kept = jplace.put(np.ones(1 << 20, np.float32), "gpu:0")
        assert jplace.memory_usage("gpu:0") == (4 << 20, 8 << 20)
        assert jplace.auto_place() == jplace.GPUPlace(1)
        with pytest.raises(jplace.OutOfMemoryError, match="virtual.*6.0 MiB limit") as caught:
            jplace.copy(kept, "gpu:0")
        assert "--fraction_of_gpu_memory_to_use" not in caught.value.__notes__[0]  # Would not fit.
        with pytest.raises(jplace.OutOfMemoryError) as caught:
            jplace.put(np.ones(3 << 20, np.uint8), "gpu:0")
        assert "--fraction_of_gpu_memory_to_use=0.95" in caught.value.__notes__[0]
        with pytest.raises(jplace.OutOfMemoryError, match="pinned_memory_limit"):
            jplace.put(np.broadcast_to(np.uint8(0), 2 << 30), "gpu_pinned")
        """,
        JPLACE_VIRTUAL_GPUS="3",
        JPLACE_SELECTED_GPUS="0, 2",
        JPLACE_VIRTUAL_GPU_MEMORY="8 MiB",
        JPLACE_PINNED_MEMORY_LIMIT="1g",
        JAX_PLATFORMS="cpu",
    )


def test_a_programs_own_flags():
    script(
        """
        from absl import flags
        from jplace.flags import DEFINE_place, DEFINE_preferred_memory
        own = flags.DEFINE_float("fraction_of_gpu_memory_to_use", 7, "The program's own.")
        place = DEFINE_place("place", "cpu", "Where.")
        wish = DEFINE_preferred_memory("wish", jplace.PreferredMemory(), "Where, if possible.")
        assert flags.FLAGS.find_module_defining_flag("place") == sys.argv[0]
        flags.FLAGS(["program", "--place=CUDA:1", "--wish", "pinned", f"--{own.name}=9"])
        assert (own.value, place.value) == (9, jplace.GPUPlace(1))
        assert wish.value == jplace.PreferredMemory(jplace.MemoryType.PINNED)
        assert jplace.settings()["fraction_of_gpu_memory_to_use"].source == "default"
        assert "--place=gpu:1" in flags.FLAGS.flags_into_string()
        with pytest.raises(flags.IllegalFlagValueError, match="not a place"):
            flags.FLAGS(["program", "--place=gup"])
        jax.devices()
        with pytest.raises(flags.IllegalFlagValueError, match="Too late"):
            flags.FLAGS(["program", "--jplace_cpu_devices=5"])
        """
    )


def test_the_bare_flag_is_left_to_an_earlier_owner():
    script(
        """
        from absl import flags
        own = flags.DEFINE_string("fraction_of_gpu_memory_to_use", "mine", "The program's own.")
        import jplace.flags
        flags.FLAGS(["program", "--jplace_fraction_of_gpu_memory_to_use=0.5"])
        assert (own.value, os.environ["XLA_CLIENT_MEM_FRACTION"]) == ("mine", "0.5")
        """
    )


@pytest.mark.parametrize(
    ("size", "nbytes"),
    [
        ("512MiB", 512 << 20),
        ("1.5 GB", 1_500_000_000),
        (" 0.25g ", GIB // 4),
        ("64Ki", 65536),
        ("2kb", 2000),
        ("1_000 bytes", 1000),
        ("1e6", 10**6),
        (1e6, 10**6),
        (np.int32(7), 7),
    ],
)
def test_sizes(size, nbytes):
    with jplace.memory_limit("cpu", size):
        assert jplace.memory_stats("cpu").limit_bytes == nbytes


@pytest.mark.parametrize("size", ["lots", "1.5", "1,5GB", "-1g", "4 gigs", "", -1, 0.5, True, None])
def test_bad_sizes(size):
    with pytest.raises(SettingsError, match="size="), jplace.memory_limit("cpu", size):
        pass


@pytest.fixture
def _tf32():
    yield
    jplace.configure(allow_tf32_cublas=None, allow_tf32_cudnn=None)
    jax.config.update("jax_default_matmul_precision", None)


def asks_for_highest(fn):
    traced = jax.jit(lambda a: fn(a, a)).trace(np.ones((1, 1, 4), np.float32))
    return "HIGHEST" in traced.lower(lowering_platforms=("cuda",)).as_text()


def product(a, b, precision=None):
    return jnp.matmul(a, b.mT, precision=precision)


def convolution(a, b, precision=None):
    return lax.conv(a, b, (1,), "VALID", precision=precision)


@pytest.mark.usefixtures("_tf32")
@pytest.mark.parametrize("name", ["cublas", "cudnn"])
def test_c3_each_switch_turns_off_and_on(name):
    get, set_ = (getattr(jplace, f"{verb}_allow_tf32_{name}") for verb in ("get", "set"))
    assert get() is True
    assert not asks_for_highest(product)
    set_(0)
    assert get() is False
    assert asks_for_highest(product) and asks_for_highest(convolution)
    assert asks_for_highest(lambda a, b: product(a, b, jplace.matmul_precision())) == (
        name == "cublas"
    )
    assert asks_for_highest(lambda a, b: convolution(a, b, jplace.conv_precision())) == (
        name == "cudnn"
    )
    with jax.default_matmul_precision("tensorfloat32"):
        assert not asks_for_highest(product)
    set_(True)
    assert get() is True
    assert not asks_for_highest(convolution)
    with pytest.raises(SettingsError):
        set_(None)


@pytest.mark.usefixtures("_tf32")
def test_both_switches_on_restores_the_users_precision():
    jax.config.update("jax_default_matmul_precision", "high")
    with jax.default_matmul_precision("bfloat16"):
        jplace.set_allow_tf32_cublas(False)
    jplace.set_allow_tf32_cudnn(False)
    jplace.set_allow_tf32_cublas(True)
    assert jax.config.jax_default_matmul_precision == "highest"
    jplace.set_allow_tf32_cudnn(True)
    assert jax.config.jax_default_matmul_precision == "high"

    jplace.set_allow_tf32_cudnn(False)
    jax.config.update("jax_default_matmul_precision", "float32")
    jplace.set_allow_tf32_cudnn(True)
    assert jax.config.jax_default_matmul_precision == "float32"


@pytest.mark.usefixtures("_tf32")
def test_c4_a_product_without_tf32_matches_numpy(gpu):
    rng = np.random.default_rng(0)
    a, b = rng.random((4, 12, 64, 88), np.float32), rng.random((4, 12, 88, 512), np.float32)
    jplace.set_allow_tf32_cublas(False)
    np.testing.assert_allclose(jnp.matmul(*jplace.put((a, b), gpu)), a @ b, rtol=1e-5)


@pytest.mark.parametrize("virtual", [0, 1])
def test_a_variable_set_after_jax_has_started_is_not_in_force(virtual):
    script(
        f"""
        jplace.configure(virtual_gpus={virtual})
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        before = jplace.settings()
        jax.devices()
        os.environ.update(
            XLA_CLIENT_MEM_FRACTION="0.1",
            XLA_PYTHON_CLIENT_PREALLOCATE="true",
            XLA_PYTHON_CLIENT_ALLOCATOR="platform",
            XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB="3",
            XLA_FLAGS="--xla_force_host_platform_device_count=8",
        )
        assert jplace.settings() == before
        assert not {virtual} or jplace.memory_stats("gpu:0").limit_bytes == 768 << 20
        assert jplace.places() and jplace.settings() == before
        """
    )
