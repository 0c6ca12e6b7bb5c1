"""The same GPT-2 in PyTorch, under Accelerate's offload and resident."""

import functools
import sys
import tempfile

import accelerate
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.offload.gpt2_steps import TOKENS
from benchmarks.pairs import interleave, report, skip
from benchmarks.peers.gpt2_by_hand import seeded_weights
from examples import gpt2


class Layer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": nn.Linear(width, 3 * width), "c_proj": nn.Linear(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": nn.Linear(width, 4 * width), "c_proj": nn.Linear(4 * width, width)}
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        qkv = self.attn["c_attn"](self.ln_1(x)).view(1, len(x), 3, gpt2.HEADS, -1)
        attended = functional.scaled_dot_product_attention(
            *qkv.permute(2, 0, 3, 1, 4), is_causal=True
        )
        x = x + self.attn["c_proj"](attended.transpose(1, 2).reshape(x.shape))
        hidden = functional.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + self.mlp["c_proj"](hidden)


class GPT2(nn.Module):
    def __init__(self, weights: gpt2.Weights) -> None:
        super().__init__()
        self.wte = nn.Embedding(gpt2.VOCABULARY, gpt2.WIDTH)
        self.wpe = nn.Embedding(gpt2.CONTEXT, gpt2.WIDTH)
        self.h = nn.Sequential(*(Layer(gpt2.WIDTH) for _ in range(gpt2.LAYERS)))
        self.ln_f = nn.LayerNorm(gpt2.WIDTH)
        self.load_state_dict(
            {
                k: torch.tensor(w).t() if k.startswith("h.") else torch.tensor(w)
                for k, w in weights.items()
            }
        )
        self.head = nn.Linear(gpt2.WIDTH, gpt2.VOCABULARY, bias=False)
        self.head.weight = self.wte.weight

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(len(tokens), device=tokens.device))
        return self.head(self.ln_f(self.h(x)[-1]))


@torch.no_grad()
def compare(weights: gpt2.Weights, tokens: np.ndarray, device: str) -> None:
    """On the CPU, `cpu_offload` has nothing to copy. `disk_offload` copies from the page cache."""
    with tempfile.TemporaryDirectory() as folder:
        models = {
            "resident": GPT2(weights).to(device),
            "cpu_offload": accelerate.cpu_offload(GPT2(weights), torch.device(device)),
            "disk_offload": accelerate.disk_offload(GPT2(weights), folder, torch.device(device)),
        }

        def forward(model: nn.Module, count: int) -> None:
            model(torch.tensor(tokens[:count], device=device)).cpu()

        for work, count in (("256 tokens", 256), ("one token", 1)):
            calls = (functools.partial(forward, model, count) for model in models.values())
            resident, *others = interleave(*calls, rounds=9)
            for name, seconds in zip(list(models)[1:], others, strict=True):
                report(f"`{name}`, {work}", seconds, "resident PyTorch", resident, is_cost=True)


if __name__ == "__main__":
    if "--gpu" in sys.argv and not torch.cuda.is_available():
        skip("Accelerate", "this PyTorch cannot use the GPU")
    else:
        compare(seeded_weights(), TOKENS[:256], "cuda" if "--gpu" in sys.argv else "cpu")
