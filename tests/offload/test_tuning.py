"""XLA's autotuner, which takes the card's memory as it compiles, and the libraries' workspace."""

import re

import jax
import pytest

import jplace
from jplace._backend import tuning
from tests.offload.support import assert_close, layers, mlp, normal
from tests.processes import script
from tests.support import KIB, MIB, ROOT

# On the stand-in, what an H100 does by default. A real card ignores these.
H100 = {"STANDIN_TUNE": "1", "STANDIN_CUBLAS": "1", "STANDIN_CAPABILITY": "90"}
NO_ROOM = "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1.02GiB."
GAVE_UP = "NOT_FOUND: Autotuning failed for HLO: %fusion with error: All configs failed\n"
SPILLED = "COMPILATION FAILED: RESOURCE_EXHAUSTED: Kernel uses too many registers\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (NO_ROOM, True),
        (f"{GAVE_UP}{SPILLED}EXECUTION FAILED: {NO_ROOM}", True),
        (f"{GAVE_UP}{SPILLED}", False),
        ("INTERNAL: No valid config found!", True),
        (f"UNKNOWN: Failed to determine best cudnn convolution algorithm for:\n{NO_ROOM}", True),
        (
            "INTERNAL: All algorithms tried failed.\n  Profiling failure on engine 1: bad",
            False,
        ),
        ("INVALID_ARGUMENT: Unsupported element type", False),
    ],
)
def test_the_tuners_lack_of_room_is_told_from_its_other_failures(text, expected):
    assert tuning.ran_out_of_memory(jax.errors.JaxRuntimeError(text)) is expected


def test_only_the_fixed_part_of_cudnns_scratch_is_workspace():
    def call(target, scratch):
        results = f"(s8[99999999]{{0}}, {scratch}{{0}})"
        return f'%c = {results} custom-call(%a), custom_call_target="{target}"'

    assert tuning.workspace_bytes(call("__cudnn$convForward", "u8[1024]")) == KIB
    assert tuning.workspace_bytes(call("__cudnn$convForward", f"u8[{900 * MIB}]")) == 32 * MIB
    assert tuning.workspace_bytes(call("a_users_kernel", "s8[1024]")) == 0


def fail_to_compile(monkeypatch, should_fail, text=NO_ROOM):
    """Gives the list of the failures."""
    compile_, failed = jax.stages.Lowered.compile, []

    def patched(lowered, compiler_options=None):
        if should_fail(lowered, compiler_options):
            failed.append(lowered)
            raise jax.errors.JaxRuntimeError(text)
        return compile_(lowered, compiler_options)

    monkeypatch.setattr(jax.stages.Lowered, "compile", patched)
    return failed


def test_a_program_that_the_compiler_has_no_memory_for_is_too_large(monkeypatch):
    weights, x = layers(4), normal(4, 64)
    failed = fail_to_compile(monkeypatch, lambda x, _: x.as_text().count("dot_general") > 1)
    assert_close(jplace.offload(mlp, budget="8MiB")(weights, x), jax.jit(mlp)(weights, x))
    assert failed


def test_the_compilers_other_errors_reach_the_caller(monkeypatch):
    fail_to_compile(monkeypatch, lambda *_: True, GAVE_UP + SPILLED)
    with pytest.raises(jax.errors.JaxRuntimeError, match="too many registers"):
        jplace.offload(mlp, budget="8MiB")(layers(1), normal(4, 64))


@pytest.mark.gpu
def test_once_the_tuner_has_run_out_of_memory_the_plan_goes_on_untuned(monkeypatch):
    weights, x = layers(), normal(4, 64)
    offloaded = jplace.offload(mlp, budget="96KiB")
    failed = fail_to_compile(monkeypatch, lambda _, options: not options)
    offloaded.plan(weights, x)
    assert len(failed) == 1
    monkeypatch.undo()
    assert_close(offloaded(weights, x), jax.jit(mlp)(weights, x))


@pytest.mark.gpu
def test_offload_on_a_small_card_that_tunes():
    done = script(
        """
        import jax.numpy as jnp
        from tests.offload.support import assert_close, frozen, layers, mlp, normal

        jplace.configure(gpu_memory_limit="320MiB")
        MIB, UNTUNED, device = 1 << 20, "no room for XLA to tune", jplace.GPUPlace().device

        # An intermediate of 400 MiB: for the card in tiles, for a larger card whole, or refused.
        def gram(x):
            return jnp.tanh(x @ x.T).max(1)

        points = jax.ShapeDtypeStruct((10240, 64), np.float32)
        assert jplace.offload(gram).plan(points).peak_bytes < 320 * MIB
        whole = jplace.offload(gram, budget="8GiB").plan(points)
        assert whole.peak_bytes > 400 * MIB and UNTUNED in repr(whole)
        with pytest.raises(jplace.OutOfMemoryError, match="would do"):
            jplace.offload(lambda x: jnp.fft.fft2(x @ x.T), budget="256MiB").plan(points)

        # One that XLA fuses away leaves one program, which is tuned.
        def fused(x):
            return jnp.abs(x[:, None] - x).max(1)

        x = normal(1024)
        plan = jplace.offload(fused, budget="1MiB").plan(x)
        assert plan.to_device_bytes == x.nbytes and UNTUNED not in repr(plan)

        # With a tenth of the room too little for the workspace, the default budget gives way.
        weights, x = layers(48, 512), normal(8, 512)
        expected = np.asarray(mlp(*jplace.put((weights, x), "cpu")))
        filler = [jplace.put(np.zeros(n * MIB, np.uint8), device) for n in (160, 80, 40)]
        with jplace.offload(mlp) as offloaded:
            assert_close(offloaded(weights, x), expected, 1e-2)
            plan = offloaded.plan(weights, x)
        assert UNTUNED in repr(plan) and plan.peak_bytes + plan.workspace_bytes <= 40 * MIB
        if plan.workspace_bytes:
            with pytest.raises(jplace.OutOfMemoryError, match="of workspace"):
                jplace.offload(mlp, budget="40MiB")(weights, x)

        # The search for a NaN compiles too, and has no room for what XLA had fused away.
        with jax.debug_nans(), pytest.raises(FloatingPointError, match="in sqrt"):
            jplace.offload(lambda w, x: jnp.sqrt(-abs(x @ w)).sum(1))(weights[0], x)
        with jax.debug_nans(), pytest.raises(FloatingPointError, match="in sqrt"):
            jplace.offload(lambda x: jnp.sqrt(x[:, None] - x).max(1))(normal(3328))  # 42 MiB
        del filler

        # An earlier plan's residents make way for the tuner.
        weights = [frozen(np.zeros((1024, 1024), np.float32)) for _ in range(20)]
        with jplace.offload(mlp) as offloaded:
            offloaded(weights, normal(2, 1024))
            assert UNTUNED in repr(offloaded.plan(weights, normal(3, 1024)))  # It only looks.
            offloaded(weights, x := normal(4, 1024))
            assert UNTUNED not in repr(offloaded.plan(weights, x))
        """,
        **H100,
    )
    assert "ran out of memory" not in done.stderr  # XLA's allocator says so after each stall.


@pytest.mark.gpu
def test_the_manuals_small_budgets_leave_the_workspace_out():
    pages = (ROOT / "README.md", ROOT / "docs" / "offload.md")
    first = (re.search(r"^```python\n(.*?)^```", x.read_text(), re.S | re.M)[1] for x in pages)
    readme, manual = (re.sub(r".*virtual_gpus.*", "", each) for each in first)
    readme = readme.partition("x = jax.ShapeDtypeStruct")[0]  # The rest only plans.
    checks = """
plan = forward.plan(weights, x)
assert plan.peak_bytes <= 16 << 20 and plan.to_host_bytes == 0
assert "STANDIN_XLA_FLAGS" not in os.environ or plan.workspace_bytes == 32 << 20
np.testing.assert_allclose(forward(weights, x), model(weights, jplace.put(x, "cpu")), 1e-2)
"""
    assert script(readme + manual + checks, **H100).stdout.startswith("(8192,)\ngpu:0\n")
