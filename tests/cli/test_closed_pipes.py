"""As in `jplace info | head -1`: no traceback, whichever stream nobody reads."""

import contextlib
import os
import subprocess
import sys

import pytest

from jplace._cli import bench
from jplace._cli.main import main
from tests.processes import environment
from tests.support import TIMEOUT


@contextlib.contextmanager
def closed_pipe(buffering=-1):
    """Closing it flushes, and so fails as the interpreter's exit would."""
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w", buffering=buffering) as pipe:
        yield pipe


@pytest.mark.parametrize("buffering", [1, -1], ids=["at a print", "at the last flush"])
@pytest.mark.parametrize("args", ["info", "info --json", "bench", "--help", "run -h", "--version"])
def test_a_closed_stdout_ends_the_command_quietly(args, buffering, capsys, monkeypatch):
    monkeypatch.setattr(bench, "_directions", lambda device: [])
    with closed_pipe(buffering) as pipe, contextlib.redirect_stdout(pipe):
        assert main(args.split()) == 141
    assert not capsys.readouterr().err


def test_a_usage_error_keeps_its_code_without_a_stderr(capsys):
    with closed_pipe() as pipe:
        for stream in (pipe, None):
            with contextlib.redirect_stderr(stream):
                assert main(["inf"]) == 2
    assert not capsys.readouterr().out


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
@pytest.mark.parametrize("buffering", [1, -1], ids=["at a print", "at the last flush"])
def test_a_full_disk_is_reported(buffering, capsys):
    with open("/dev/full", "w", buffering=buffering) as full, contextlib.redirect_stdout(full):
        assert main(["--version"]) == 1
    assert "could not be written: No space left" in capsys.readouterr().err


def command(*args, **streams):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | streams
    words = [sys.executable, "-m", "jplace", *args]
    return subprocess.run(words, env=environment(), text=True, timeout=TIMEOUT, **pipes)


def test_the_interpreters_exit_is_quiet_too():
    with closed_pipe() as pipe:
        done = command("--help", stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


def test_runs_own_messages_neither_stop_the_program_nor_change_its_code(tmp_path):
    (tmp_path / "program.py").write_text(
        "import os\nos.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = '1'\nprint('went on')\nexit(7)"
    )
    with closed_pipe() as pipe:
        done = command("run", "--report", "--nopreallocate", tmp_path / "program.py", stderr=pipe)
    assert (done.returncode, done.stdout) == (7, "went on\n")
