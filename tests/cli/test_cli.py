import json
import textwrap

import pytest

import jplace
from jplace._cli.main import main
from tests.processes import run


def command(*args, **options):
    return run("-m", "jplace", *args, **options)


@pytest.fixture
def write(tmp_path):
    def write(source, name="program.py"):
        (tmp_path / name).write_text(textwrap.dedent(source))
        return tmp_path / name

    return write


def test_info_is_the_default_and_calls_virtual_gpus_virtual():
    text = command("--virtual_gpus", "1", "--jplace_fraction_of_gpu_memory_to_use=50%").stdout
    (row,) = (line for line in text.splitlines() if line.startswith("gpu:0"))
    assert "virtual GPU" in row and "512.0 MiB" in row
    assert "--jplace_fraction_of_gpu_memory_to_use" in text and "No GPU" not in text


def test_info_does_not_preallocate_but_reports_the_setting(write):
    program = write(
        """
        import os, sys, jax.extend.backend
        from jplace._cli.main import main
        def spy():
            print("at start:", os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], file=sys.stderr)
        jax.extend.backend.register_backend_factory("spy", spy)
        main(["info", "--json", "--preallocate"])
        assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "true"
        """
    )
    done = run(program)
    info = json.loads(done.stdout)
    assert "at start: false" in done.stderr
    assert " ".join(info) == (
        "format_version versions places settings why_no_gpu problems fast_paths_off other_processes"
    )
    assert info["settings"]["preallocate"] == {"value": True, "source": "--preallocate"}


def test_info_points_out_what_jax_would_misread():
    variables = {
        "XLA_CLIENT_MEM_FRACTION": "50%",
        "XLA_PYTHON_CLIENT_MEM_FRACTION": "50",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "FALSE",
        "XLA_PYTHON_CLIENT_ALLOCATOR": "async",
        "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB": "1.5",
        "JAX_PJRT_CLIENT_CREATE_OPTIONS": "memory_fraction:0.5",
    }
    text = command(JAX_PLATFORMS="cpu", **variables).stdout
    assert "No GPU. JAX_PLATFORMS" in text and text.count("Warning:") == 7
    for part in (
        "both set",
        "no number",
        "not a percentage",
        "'FALSE' as on",
        "unknown",
        "ignores",
    ):
        assert part in text


def test_info_explains_when_jax_cannot_start():
    done = command("info", code=1, JAX_PLATFORMS="cuda", CUDA_VISIBLE_DEVICES="")
    assert "JAX could not start" in done.stdout and "CUDA_VISIBLE_DEVICES" in done.stdout


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["inf"], "Did you mean 'info'"),
        (["info", "extra"], "takes no argument"),
        (["--virtual_gpu=1"], "Did you mean"),
        (["--fraction_of_gpu_memory_to_use=50"], "give 0.5"),
        (["--cpu_devices"], "Missing value"),
        (["--nojson=1"], "takes no value"),
        (["--json=maybe"], "true or false"),
        (["---json"], "Did you mean '--json'"),
        (["-", "--json"], "not a command"),
        (["--engine_type=naive", "--jplace_engine_type=pooled"], "disagree"),
        (["demo", "--json"], "not a flag of demo"),
        (["run"], "needs a program"),
        (["run", "-m"], "needs a program"),
        (["run", "missing.py"], "no file"),
        (["run", "--place=gpu:99", __file__], "not available"),
    ],
)
def test_usage_errors_exit_with_2(args, message, capsys):
    assert main(args) == 2
    assert message in capsys.readouterr().err


def test_a_bad_variable_is_a_usage_error_too():
    done = command("info", code=2, real=True, JPLACE_FRACTION_OF_GPU_MEMORY_TO_USE="50")
    assert done.stderr.startswith("jplace: JPLACE_FRACTION") and "Traceback" not in done.stderr


def test_help_and_version(capsys):
    for args in (["--help"], ["help"], ["run", "-h"]):
        assert main(args) == 0
        text = capsys.readouterr().out
        assert all(f"--{name}" in text for name in jplace.settings())
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"jplace {jplace.__version__}\n"


@pytest.mark.parametrize("how", [["program.py"], ["-m", "program"], ["--", "program.py"]])
def test_run_leaves_an_absl_programs_flags_arguments_and_exit_code_alone(write, tmp_path, how):
    write("ANSWER = 7", "beside.py")
    write(
        """
        import beside, jax, jax.numpy as jnp
        from absl import app, flags
        for name in ("place", "report", "virtual_gpus", "json"):
            flags.DEFINE_string(name, "mine", "Ours too.")
        def main(argv):
            print(flags.FLAGS.place, flags.FLAGS.report, argv[1:], jnp.ones(1).device.id)
            return beside.ANSWER
        if __name__ == "__main__":
            app.run(main)
        """
    )
    ours = "run", "--virtual_gpus=2", "--place", "CUDA:1"
    done = command(*ours, *how, "--place=there", "x", cwd=tmp_path, code=7)
    assert done.stdout == "there mine ['x'] 1\n"


def test_run_lets_the_program_start_jax_and_reports_the_peak(write):
    program = write(
        """
        import os, time, jax, jax.numpy as jnp
        jax.config.update("jax_num_cpu_devices", 3)
        os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] = "0.9"
        large = jnp.ones(8 << 20, jnp.uint8).block_until_ready()
        time.sleep(1)  # A step of a program that knows nothing of jplace.
        del large
        kept = jnp.ones(1 << 20, jnp.uint8)
        """
    )
    done = command("run", "--report", "--virtual_gpus=1", "--gpu_memory_limit=64m", program)
    (row,) = (line for line in done.stderr.splitlines() if line.startswith("gpu:0"))
    assert row.split()[3:9] == ["~1.0", "MiB", "~8.0", "MiB", "-", "64.0"]
    assert "cpu:2" in done.stderr and "program.py:8" in done.stderr and not done.stdout
    assert "XLA_PYTHON_CLIENT_MEM_FRACTION='0.9' is ignored" in done.stderr


def test_run_explains_a_lack_of_memory(write):
    program = write(
        """\
        import jax.numpy as jnp
        a = jnp.ones(3 << 20, jnp.uint8)
        def main():
            b = jnp.ones(2 << 20, jnp.uint8)
            c = jnp.ones(1 << 20, jnp.uint8)
            jnp.ones((1 << 23, 1 << 23), jnp.uint8).block_until_ready()
        main()
        """
    )
    text = command("run", "--virtual_gpus=1", "--place=auto", program, code=1).stderr
    assert "JaxRuntimeError: RESOURCE_EXHAUSTED" in text and "runpy" not in text
    live = text.partition("Largest live arrays")[2]
    rows = [line.split() for line in live.splitlines() if "uint8[" in line]
    assert [(row[0], row[2], row[5].rpartition("/")[2]) for row in rows[:3]] == [
        ("3.0", "gpu:0", "program.py:2"),
        ("2.0", "gpu:0", "program.py:4"),
        ("1.0", "gpu:0", "program.py:5"),
    ]


def test_demo():
    text = command("demo").stdout
    assert text.count("\nok ") + text.startswith("ok ") == 7 and "FAILED" not in text


@pytest.mark.slow
def test_bench(capsys):
    # It takes the freest GPU, and earlier tests may have grown the first one's pool.
    pinned = str(jplace.GPUPinnedPlace(jplace.auto_place().device_id))
    assert main(["bench", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["results"]
    directions = {(row["from"], row["to"]) for row in rows}
    for other in ("numpy", "cpu", pinned):
        assert any(a == other for a, _ in directions) and any(b == other for _, b in directions)
    assert all(row["jplace_seconds"] > 0 < row["jax_seconds"] for row in rows)
    assert "virtual GPU" in command("bench", "--virtual_gpus=1", "--virtual_gpu_memory=1m").stdout
