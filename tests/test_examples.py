"""The programs in examples/."""

import json
import re

import numpy as np
import pytest

import jplace
from tests.processes import run, script
from tests.support import ROOT, library


def example(name, *args, **options):
    return run(ROOT / "examples" / f"{name}.py", *args, **options)


def download(repository):
    pytest.importorskip("tokenizers")
    pytest.importorskip("huggingface_hub")
    fetch = f"""
from huggingface_hub import hf_hub_download
try:
    for name in ("tokenizer.json", "model.safetensors"):
        hf_hub_download("{repository}", name)
except Exception as error:
    print(f"{repository} cannot be downloaded: {{error}}")
"""
    if problem := run("-c", fetch).stdout:
        pytest.skip(problem)


@pytest.fixture(scope="module")
def _gpt2():
    download("openai-community/gpt2")


@pytest.mark.download
@pytest.mark.usefixtures("_gpt2")
@pytest.mark.parametrize(("fraction", "place"), [(0.9, "gpu:0"), (0.25, "gpu_pinned")])
def test_place_model(fraction, place):
    done = example(
        "place_model", "--jplace_virtual_gpus=1", f"--fraction_of_gpu_memory_to_use={fraction}"
    )
    assert f"523 MiB, landed on {place}\n" in done.stdout and "bit for bit" in done.stdout
    assert ("of its 256.0 MiB limit" in done.stderr) == (place == "gpu_pinned")


@pytest.mark.standin
@pytest.mark.download
@pytest.mark.usefixtures("_gpt2")
@pytest.mark.parametrize(
    ("limit_mib", "place", "up_mib", "down_mib"),
    [(2048, "gpu:0", 522, 522), (384, "gpu_pinned", 522, 0), (256, "gpu_pinned", 0, 0)],
)
def test_place_model_on_xlas_gpu_client(limit_mib, place, up_mib, down_mib):
    done = script(
        f"""
        from tools.cuda_standin.controls import copies, counting
        from examples import place_model
        with counting() as counts, pytest.raises(SystemExit, check=lambda exit: not exit.code):
            place_model.app.run(place_model.main)
        assert not any("pageable" in name for name in copies(counts))
        assert counts["pinned->device"].nbytes >> 20 == {up_mib}
        assert counts["device->pinned"].nbytes >> 20 == {down_mib}
        """,
        f"--fraction_of_gpu_memory_to_use={limit_mib / 4096}",
    )
    assert f"523 MiB, landed on {place}\n" in done.stdout and "bit for bit" in done.stdout
    assert (f"of its {limit_mib}.0 MiB limit" in done.stderr) == (place == "gpu_pinned")


def test_place_model_with_a_users_file(tmp_path):
    pytest.importorskip("huggingface_hub")
    pytest.importorskip("safetensors.numpy").save_file(
        {"w": np.ones(3, np.float16)}, tmp_path / "w"
    )
    text = example("place_model", "--memory=CPU", "--weights", tmp_path / "w").stdout
    assert "landed on cpu" in text and "bit for bit" in text
    assert "Traceback" not in example("place_model", "--weights", tmp_path / "x", code=1).stderr


@pytest.mark.download
@pytest.mark.usefixtures("_gpt2")
def test_gpt2_offload():
    flags = "--jplace_virtual_gpus=1", "--budget=128MiB", "--tokens=12"
    text = example("gpt2_offload", *flags, "--prompt=The capital of France is").stdout
    assert text.startswith(
        "The capital of France is the capital of the French Republic, and the capital of the\n"
    )
    assert float(re.search(r"\n *([\d.]+) MiB +128.0 MiB", text)[1]) <= 128
    assert text.startswith(example("gpt2_offload", *flags, "--resident").stdout)


@pytest.mark.download
@pytest.mark.usefixtures("_gpt2")
def test_ten_adamw_steps_of_gpt2_match_jits():
    library("optax")

    def losses(flag):
        text = example("gpt2_finetune", "--jplace_virtual_gpus=1", "--length=32", flag).stdout
        return [float(line.split()[-1]) for line in text.splitlines()]

    found = losses("--budget=128MiB")
    assert len(found) == 10
    np.testing.assert_allclose(found, losses("--resident"), rtol=0, atol=1e-4)


@pytest.mark.download
def test_smollm_chats_under_a_quarter_of_its_size():
    library("flax.nnx")
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    flags = "--jplace_virtual_gpus=1", "--tokens=12", "--context=128"
    flags += "--message=What is the capital of Peru?", "--message=And of Chile?"
    text = example("smollm_chat", *flags, "--budget=64MiB").stdout
    assert "Lima" in text and "Santiago" in text
    assert text == example("smollm_chat", *flags, "--resident").stdout


@pytest.mark.download
def test_lora_steps_of_smollm_recompute_and_match_jits(tmp_path):
    library("flax.nnx"), library("optax")
    download("HuggingFaceTB/SmolLM2-135M-Instruct")
    # One passage, so that every step's loss is on the same tokens.
    (tmp_path / "text").write_text(" ".join(map(str, range(70))))

    def losses(flag):
        done = script(
            f"""
            sys.path.insert(0, {str(ROOT / "examples")!r})
            import smollm, smollm_lora

            smollm.LAYERS = 1
            printed = []
            smollm_lora.print = lambda value, **_: printed.append(value)
            with pytest.raises(SystemExit, check=lambda exit: not exit.code):
                smollm_lora.app.run(smollm_lora.main)
            if not smollm_lora.RESIDENT.value:
                plan = printed.pop(0)
                assert plan.recomputed_flops > 0, plan
            print(*(line.split()[-1] for line in printed))
            """,
            *("--jplace_virtual_gpus=1", "--length=128", "--steps=3"),
            *(f"--text={tmp_path / 'text'}", flag),
        )
        return list(map(float, done.stdout.split()))

    first, second, third = found = losses("--budget=16MiB")
    assert first > second > third
    np.testing.assert_allclose(found, losses("--resident"), rtol=0, atol=1e-4)


def test_pipeline(tmp_path):
    assert "The losses match" in example("pipeline", "--steps=3", cwd=tmp_path).stdout
    events = json.loads((tmp_path / "pipeline_trace.json").read_text())["traceEvents"]
    rows = {event["args"]["name"].rpartition(" ")[0] for event in events if event["ph"] == "M"}
    assert rows >= {"gpu:0 compute", "gpu:0 copy"}
    assert ("gpu:1 compute" in rows) == (jplace.device_count() > 1)


@pytest.mark.slow
def test_train_offload():
    pytest.importorskip("optax")
    pytest.importorskip("sklearn")
    virtual = jplace.settings()["virtual_gpus"].value
    text = example("train_offload", f"--jplace_virtual_gpus={virtual}", "--epochs=3").stdout
    for part in ("Adam's state on gpu_pinned", "traced 1 time", "The losses match"):
        assert part in text


@pytest.mark.slow
def test_train_offload_builds_no_state_on_the_gpu():
    library("optax"), library("sklearn")
    script(
        f"""
        jplace.configure(virtual_gpus={jplace.settings()["virtual_gpus"].value})
        from examples import train_offload as example

        def init(params, real=example.OPTIMIZER.init):
            assert jplace.place_of(state := real(params)) == jplace.CPUPlace()
            return state

        example.OPTIMIZER = example.OPTIMIZER._replace(init=init)
        state = example.initial_state(np.ones(1 << 18, np.float32))
        assert jplace.place_of(state) == example.PINNED
        assert jplace.memory_stats("gpu:0").peak_bytes < 1 << 20
        """
    )


@pytest.mark.slow
def test_hawkes_numpyro():
    library("numpyro")
    text = example("hawkes_numpyro", "--events=500", "--samples=40", "--budget=128KiB").stdout
    plain, offloaded = map(int, re.search(r"(\d+) KiB, or (\d+) KiB offloaded", text).groups())
    assert offloaded <= 3 * 128 < plain and "The posterior covers" in text


@pytest.mark.slow
def test_train_sharded():
    """On virtual GPUs even where there are others: it needs four, and collectives."""
    library("grain"), library("optax")
    text = example("train_sharded", "--jplace_virtual_gpus=4").stdout
    for part in ("4 devices", "no batch lost or repeated", "The losses match"):
        assert part in text
