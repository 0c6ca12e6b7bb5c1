"""Several jobs on one machine: claims, no GPU at all, and unified memory."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from tests.backend import fake_nvml
from tests.processes import environment, run, script
from tests.support import GIB, TIMEOUT, claims_cards
from tools.cuda_standin import controls

FOUR_CARDS = """
from tests.backend import fake_nvml
cards = [fake_nvml.Handle(fake_nvml.uuid("GPU", n), free << 30, 16 << 30) for n, free in FREE]
fake_nvml.install(cards)
"""
JOB = """
import os, sys, jax, jplace
{prepare}
print("ready", flush=True)
input()
jplace.configure(selected_gpus="auto")
card = None
{work}
print(card or jax.config.values["jax_cuda_visible_devices"], flush=True)
input()
"""


def fake_cards(*free):
    return f"FREE = {list(zip('1234', free, strict=False))}" + FOUR_CARDS


@pytest.fixture
def jobs():
    """Starts jobs that choose at the same moment. Gives them by the card that each chose."""
    with contextlib.ExitStack() as stack:

        def start(count, prepare="", work="", **env):
            command = [sys.executable, "-c", JOB.format(prepare=prepare, work=work)]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            started = []
            for _ in range(count):
                job = stack.enter_context(
                    subprocess.Popen(command, env=environment(**env), **pipes)
                )
                stack.callback(job.kill)
                started.append(job)
            assert [job.stdout.readline() for job in started] == ["ready\n"] * count
            for job in started:
                print(file=job.stdin, flush=True)
            return sorted(
                ((job.stdout.readline().strip(), job) for job in started), key=lambda p: p[0]
            )

        yield start


@pytest.mark.standin
@claims_cards
def test_four_jobs_on_four_cards_get_one_each(jobs):
    work = "assert jax.device_count() == 1 and jplace.copy(1) + 1 == 2\n"
    work += "card = jplace.memory_usage().total >> 20"  # NVML counts 64 MiB more.
    started = jobs(4, work=work, STANDIN_GPUS="128,130,132,134")
    assert [card for card, _ in started] == ["192", "194", "196", "198"]


@pytest.mark.standin
def test_a_card_other_than_the_first_computes_here_and_in_a_child():
    check = "assert jplace.memory_usage().total >> 20 == 64 + {} and jplace.copy(1) + 1 == 2"
    child, other = (f"import jplace; {check.format(size)}" for size in (128, 130))
    script(
        f"""
        import subprocess
        jplace.configure(selected_gpus=2, gpu_memory_limit="64MiB")
        {check.format(128)}
        assert jplace.memory_stats().limit_bytes == 64 << 20
        subprocess.run([sys.executable, "-c", {child!r}], check=True)
        os.environ["JPLACE_SELECTED_GPUS"] = "1"
        subprocess.run([sys.executable, "-c", {other!r}], check=True)
        """,
        STANDIN_GPUS="128,130,132,134",
        CUDA_VISIBLE_DEVICES="3,1,0",
    )


def test_jobs_spread_evenly_over_the_cards_with_room_and_a_killed_one_frees_its_card(jobs):
    cards = fake_cards(14, 1, 16)
    started = jobs(4, cards)
    assert [card for card, _ in started] == ["0", "0", "2", "2"]
    started[0][1].send_signal(signal.SIGKILL)
    started[0][1].wait(TIMEOUT)
    assert jobs(1, cards)[0][0] == "0"


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
@pytest.mark.slow
def test_claims_hold_between_users(jobs):
    cards = fake_cards(16, 15)
    assert jobs(1, cards)[0][0] == "0"
    assert jobs(1, cards + "os.setuid(65534)")[0][0] == "1"


@pytest.mark.slow
def test_a_claim_is_kept_by_later_settings_and_ends_when_withdrawn(jobs):
    cards = fake_cards(16, 15, 14)
    assert jobs(1, cards, "jplace.configure(preallocate=False)")[0][0] == "0"
    assert jobs(1, cards, "jplace.configure(selected_gpus=2)")[0][0] == "2"
    assert jobs(1, cards)[0][0] == "1"


@pytest.mark.slow
def test_a_forked_child_does_not_keep_the_claim(jobs):
    cards = fake_cards(16, 15)
    # The child stays until the test closes its input.
    work = textwrap.dedent("""
        done, tell = os.pipe()
        if not os.fork():
            os.write(tell, b"x"), sys.stdin.read(), os._exit(0)
        os.read(done, 1)
    """)
    ((_, job),) = jobs(1, cards, work)
    job.kill()
    job.wait(TIMEOUT)
    assert jobs(1, cards)[0][0] == "0"


@pytest.mark.slow
def test_a_claim_that_cannot_be_made_never_fails_the_job(jobs):
    refuse = textwrap.dedent("""
        import socket
        class Refusing(socket.socket):
            def bind(self, name):
                raise PermissionError(13, "Permission denied")
        socket.socket = Refusing
    """)
    assert [card for card, _ in jobs(2, fake_cards(15, 16) + refuse)] == ["1", "1"]


def test_none_keeps_the_process_off_every_gpu():
    script(
        """
        from jplace._backend.cuda import driver
        jplace.configure(virtual_gpus=2, gpu_memory_limit="1MiB")
        jplace.configure(selected_gpus=" None")
        assert [str(each) for each in jplace.places()] == ["cpu"]
        assert jax.default_backend() == "cpu" and driver.card(0) is None
        assert "CUDA_VISIBLE_DEVICES" not in os.environ or os.environ["CUDA_VISIBLE_DEVICES"]
        with pytest.warns(jplace.FallbackWarning):
            jplace.put(np.ones(2), jplace.PreferredMemory.parse("gpu"))
        """,
        JAX_PLATFORMS="cuda",
    )
    text = run("-m", "jplace", "info", "--selected_gpus=none").stdout
    assert "selected_gpus is 'none'" in text and "gpu:0" not in text


def test_none_can_be_withdrawn():
    script(
        f"""
        jplace.configure(selected_gpus="none")
        jplace.configure(selected_gpus=None)
        assert jax.default_backend() == "gpu" or not {controls.ACTIVE}
        assert not jax.config.jax_platforms
        """
    )


def test_info_lists_the_other_processes():
    program = f"""
        from tests.backend import fake_nvml
        from jplace._cli.main import main
        fake_nvml.CARDS[1].processes = {{os.getpid(): 1, {os.getpid()}: {GIB}, 2**22 + 1: None}}
        fake_nvml.install()
        main(sys.argv[1:])
        """
    info = json.loads(script(program, "--json", JAX_PLATFORMS="cpu").stdout)
    first, second = info["other_processes"]
    assert (first["card"], first["uuid"]) == (1, fake_nvml.CARDS[1].uuid)
    assert (first["pid"], first["nbytes"]) == (os.getpid(), GIB) and first["name"]
    assert (second["nbytes"], second["name"], second["user"]) == (None, None, None)
    rows = [line.split()[:4] for line in script(program, JAX_PLATFORMS="cpu").stdout.splitlines()]
    assert ["1", str(os.getpid()), "1.0", "GiB"] in rows


@pytest.mark.standin
def test_info_lists_a_process_on_a_standin_card():
    info = json.loads(
        run("-m", "jplace", "info", "--json", real=True, STANDIN_GPUS="64,2048:1024").stdout
    )
    (other,) = info["other_processes"]
    assert (other["card"], other["pid"], other["nbytes"]) == (1, os.getpid(), GIB)


@pytest.mark.parametrize(
    ("flags", "gets", "reason"),
    [
        (
            ["--cpu_devices=2", "--selected_gpus=none"],
            2,
            "the program gets 2: cpu_devices outranks",
        ),
        (["--virtual_gpus=1"], 1, "gives 1, since virtual GPUs"),
        (["--place=cpu", "--selected_gpus=none"], 1, "gives 1: JAX had started"),
        (["--selected_gpus=none"], 4, None),
        pytest.param([], 2, "gives 2, the accelerators", marks=pytest.mark.standin),
    ],
)
def test_run_says_when_xla_flags_ask_for_more_devices(tmp_path, flags, gets, reason):
    (tmp_path / "program.py").write_text(
        "import os\nos.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=4'\n"
        "import jax\nprint(len(jax.devices()))"
    )
    done = run("-m", "jplace", "run", *flags, tmp_path / "program.py")
    assert int(done.stdout) == gets
    assert done.stderr.count("XLA_FLAGS ask for 4 CPU devices") == (reason is not None)
    assert (reason or "") in done.stderr


def test_a_fraction_above_one_needs_unified_memory():
    script(
        """
        def refused(reason, **settings):
            before = jplace.settings(), dict(os.environ)
            pytest.raises(jplace.SettingsError, jplace.configure, **settings).match(reason)
            assert (jplace.settings(), dict(os.environ)) == before
        jplace.configure(virtual_gpus=1, virtual_gpu_memory="4MiB")
        refused("With unified_memory on", fraction_of_gpu_memory_to_use=1.5)
        refused("turn unified_memory on", gpu_memory_limit="6MiB")
        refused("give 0.5", unified_memory=True, fraction_of_gpu_memory_to_use=50)
        refused("whole card", unified_memory=True, fraction_of_gpu_memory_to_use=0.5)
        refused("allocator='cuda_async'", unified_memory=True, allocator="cuda_async")
        jplace.configure(unified_memory="on", gpu_memory_limit="6MiB")
        assert os.environ["TF_FORCE_UNIFIED_MEMORY"] == "true"
        refused("more than the GPU's", unified_memory=None)
        assert jplace.memory_stats().limit_bytes == 6 << 20
        assert jplace.put(np.ones(5 << 20, np.uint8), "gpu:0").all()
        """
    )


def test_xlas_own_variable_allows_it_too_unless_the_setting_is_off():
    script(
        """
        assert vars(jplace.settings()["unified_memory"]) == {
            "value": True, "source": "TF_FORCE_UNIFIED_MEMORY"
        }
        jplace.configure(fraction_of_gpu_memory_to_use="150%")
        pytest.raises(jplace.SettingsError, jplace.configure, unified_memory=False)
        jplace.configure(unified_memory=False, fraction_of_gpu_memory_to_use=None)
        assert "TF_FORCE_UNIFIED_MEMORY" not in os.environ
        """,
        TF_FORCE_UNIFIED_MEMORY="1",
    )


@pytest.mark.standin
@pytest.mark.parametrize(
    "setting", ["fraction_of_gpu_memory_to_use=3", "gpu_memory_limit='192MiB'"]
)
def test_limits_and_estimates_above_the_card(setting):
    """On the stand-in only: asking a real card for more than it has free can hang it."""
    script(
        f"""
        MIB = 1 << 20
        jplace.configure(unified_memory=True, {setting})
        assert jplace.memory_stats().limit_bytes == jplace.max_alloc_size() == 192 * MIB
        kept = jplace.put(np.ones(80 * MIB, np.uint8), "gpu:0")
        assert jplace.memory_usage() == (112 * MIB, 192 * MIB)
        assert jplace.PreferredMemory.parse("gpu").resolve("100MiB") == jplace.GPUPlace()
        assert jplace.estimate_memory(lambda x: x + 1, kept).fits
        assert not jplace.estimate_memory(lambda x: (x + 1, x * 3), kept).fits
        assert jplace.to_numpy(jax.jit(lambda x: x + 1)(kept))[-1] == 2
        with pytest.raises(jplace.OutOfMemoryError, match="192.0 MiB limit"):
            jplace.put(np.ones(120 * MIB, np.uint8), "gpu:0")
        """,
        STANDIN_GPUS="64",
    )
