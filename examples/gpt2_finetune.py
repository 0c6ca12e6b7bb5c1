"""Fine-tunes all of GPT-2 with AdamW, a step that takes 2 GiB, under a far smaller device budget.

python examples/gpt2_finetune.py --jplace_virtual_gpus=1 --budget=128MiB --text=my_novel.txt
"""

import logging
import sys
from pathlib import Path
from typing import Any

import gpt2
import jax
import numpy as np
import optax
from absl import app, flags
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jplace
import jplace.flags

TEXT = flags.DEFINE_string("text", gpt2.__file__, "A UTF-8 file to learn from.")
STEPS = flags.DEFINE_integer("steps", 10, "How many steps to take.", lower_bound=1)
LENGTH = flags.DEFINE_integer("length", 128, "Tokens in a step.", 1, gpt2.CONTEXT)
BUDGET = flags.DEFINE_string("budget", "128MiB", "The most that it may take on the device.")
RESIDENT = flags.DEFINE_bool("resident", False, "Keep everything on the device instead.")
OPTIMIZER = optax.adamw(5e-5)


def train_step(params: Any, state: Any, tokens: jax.Array) -> tuple[Any, Any, jax.Array]:
    loss, gradients = jax.value_and_grad(gpt2.loss)(params, tokens)
    updates, state = OPTIMIZER.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


def train(tokens: np.ndarray) -> None:
    checkpoint = jplace.open_safetensors(hf_hub_download(gpt2.REPOSITORY, "model.safetensors"))
    # Adam's moments are made where the parameters are.
    params = jplace.put(gpt2.parameters(checkpoint), None if RESIDENT.value else "cpu")
    state = OPTIMIZER.init(params)
    if RESIDENT.value:
        step = jax.jit(train_step, donate_argnums=(0, 1))
    else:
        step = jplace.offload(train_step, budget=BUDGET.value, donate_argnums=(0, 1))

    rng = np.random.default_rng(0)
    for n in range(STEPS.value):
        start = rng.integers(len(tokens) - LENGTH.value)
        params, state, loss = step(params, state, tokens[start : start + LENGTH.value + 1])
        print(f"step {n + 1}: loss {loss:.6f}", flush=True)


def main(argv: list[str]) -> None:
    if argv[1:]:
        raise app.UsageError(f"Unexpected {argv[1:]}. Name a file with --text.")
    logging.getLogger().setLevel(logging.WARNING)  # absl would print each HTTP request.
    try:
        text = Path(TEXT.value).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise app.UsageError(f"--text={TEXT.value} must be a UTF-8 file: {error}") from None
    tokenizer = Tokenizer.from_file(hf_hub_download(gpt2.REPOSITORY, "tokenizer.json")).compile()
    tokens = np.array(tokenizer.encode(text).ids, np.int32)
    if len(tokens) <= LENGTH.value:
        raise app.UsageError(f"{TEXT.value} has {len(tokens)} tokens. Give a --length below that.")
    try:
        train(tokens)
    except jplace.JplaceError as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    app.run(main)
