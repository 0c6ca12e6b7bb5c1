"""One suite for XLA's GPU client, on a card or on the stand-in, and else for two virtual GPUs."""

import gc
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import hypothesis
import jax
import pytest

import jplace
from jplace._cli.demo import has_gpu
from jplace._transfer import plan
from tests.support import KINDS, ROOT, UNOPTIMIZED
from tools.cuda_standin import controls
from tools.interrupts import join

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")

os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Subprocesses share the card.
os.environ["MPLBACKEND"] = "agg"
GPU_CLIENT = has_gpu()
assert GPU_CLIENT or not controls.ACTIVE, "JAX's CUDA plugin did not start on the stand-in."
if not GPU_CLIENT and UNOPTIMIZED not in os.environ:  # Compiling is most of many a test's time.
    os.environ[UNOPTIMIZED] = "1"
    jax.config.update(UNOPTIMIZED.lower(), True)
jplace.configure(cpu_devices=2, virtual_gpus=0 if GPU_CLIENT else 2)
jplace.places()

# Beside those marked `gpu`, `standin` or `device`, the tests that take other paths on a GPU.
DEVICE_TESTS = [
    ROOT / "tests" / name
    for name in """
        place memory transfer weights diagnose/test_reports.py diagnose/test_notes.py
        base/test_interrupts.py base/test_collection.py
        executors/test_contexts.py executors/test_prefetch.py
        executors/engine/test_compute.py executors/engine/test_failures.py
        offload/test_calls.py offload/compiler/test_random_programs.py offload/test_support.py
    """.split()  # noqa: SIM905
]
assert all(path.exists() for path in DEVICE_TESTS), "A file has moved: update DEVICE_TESTS."


def pytest_report_header():
    gpu = jplace.memory_report("gpu:0").places[0]
    return f"jplace: {jplace.device_count('gpu')} x {gpu.device_kind}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not GPU_CLIENT:
        pytest.skip("needs a GPU or the stand-in")
    if item.get_closest_marker("standin") and not controls.ACTIVE:
        pytest.skip("needs the stand-in: python -m tests.cuda_standin")


def names_single_tests(config):
    return all("::" in each for each in config.args)


def pytest_configure(config):
    if names_single_tests(config):  # A test that is asked for by name runs, whatever its tier.
        config.option.markexpr = ""


def pytest_xdist_auto_num_workers(config):
    """On a real card, one worker's memory would change what another's tests measure."""
    return 0 if names_single_tests(config) or (GPU_CLIENT and not controls.ACTIVE) else 2


@pytest.hookimpl(tryfirst=True)  # Before -m is applied.
def pytest_collection_modifyitems(items):
    """The stand-in runs gcc for each program, so there the rest of the suite counts as slow."""
    for item in items if controls.ACTIVE else ():
        is_marked = any(map(item.get_closest_marker, ("gpu", "standin", "device")))
        if not is_marked and not any(map(item.path.is_relative_to, DEVICE_TESTS)):
            item.add_marker("slow")


@pytest.fixture
def gpu():
    return jplace.GPUPlace(0)


@pytest.fixture
def other():
    """A second device: another GPU, or with one card a CPU device that is not the default."""
    return jplace.GPUPlace(1) if jplace.device_count("gpu") > 1 else jplace.CPUPlace(1)


@pytest.fixture(params=KINDS)
def kind(request):
    return request.param


@pytest.fixture
def engine(kind):
    with jplace.create_engine(kind) as engine:
        yield engine


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


@pytest.fixture
def transfers(monkeypatch):
    """Runs `before()` and `after(arrays)` inside each transfer, while its bytes are reserved."""
    hook = types.SimpleNamespace(before=lambda: None, after=lambda arrays: None)
    real = plan._run

    def hooked(batches):
        if not any(batch.accounts for batch in batches):  # Nothing is placed.
            return real(batches)
        hook.before()
        made = real(batches)
        hook.after(made)
        return made

    monkeypatch.setattr(plan, "_run", hooked)
    return hook


@pytest.fixture(autouse=True)
def _nothing_left_running():
    gc.collect()
    if not hasattr(sys, "last_value"):  # A failed test's arrays stay until the next test runs.
        gc.freeze()  # Else each collection walks all that earlier tests have imported and cached.
    earlier = set(threading.enumerate())
    yield
    if jplace.DeviceContextPool.is_initialized():
        jplace.DeviceContextPool.instance().shutdown()
    if any(thread.name.startswith("jplace") for thread in threading.enumerate()):
        gc.collect()
    for thread in set(threading.enumerate()) - earlier:
        if thread.name.startswith("jplace"):
            join(thread, 10)
            assert not thread.is_alive(), f"{thread.name} was left running"
