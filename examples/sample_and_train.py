"""Sample from a small transformer, and compare its log-probabilities with the training forward's.

    python -m examples.sample_and_train

Reinforcement learning takes the two to be equal. They are, bit for bit, inside `batch_invariant()`.
The sampler prefills in chunks and decodes a batch on a cache; the trainer takes each text whole.
PyTorch's operators here work on one element or one row at a time, whatever the batch.
"""

import sys
from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm

import cute_kernels as ck

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 1000, 2, 8, 2, 64
WIDTH = HEADS * DIM
BATCH, PROMPT, CHUNK, NEW_TOKENS = 3, 1100, 300, 24


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = ck.nn.Linear(WIDTH, WIDTH + 2 * KV_HEADS * DIM)
        self.project = ck.nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            ck.nn.Linear(WIDTH, 8 * WIDTH, activation="swiglu"), ck.nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, cache: Tensor | None, start: int) -> Tensor:
        qkv = self.qkv(layer_norm(x, [WIDTH])).unflatten(2, (-1, DIM))
        q, k, v = qkv.split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        if cache is None:
            mixed = ck.flash_attention(q, k, v, causal=True)
        else:
            mixed = ck.flash_attention_kvcache(q, cache[0], cache[1], start, k=k, v=v)
        x = x + self.project(mixed.flatten(2))
        return x + self.mlp(layer_norm(x, [WIDTH]))


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(PROMPT + NEW_TOKENS, WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.head = ck.nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, caches: Tensor | None = None, start: int = 0) -> Tensor:
        x = self.embed(tokens) + self.positions[start : start + tokens.shape[1]]
        for i, block in enumerate(self.blocks):
            x = block(x, None if caches is None else caches[i], start)
        return layer_norm(x, [WIDTH])

    def log_probabilities(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        return -ck.linear_cross_entropy(hidden, self.head.weight, tokens, reduction="none")


@torch.no_grad()
def sample(model: Transformer, texts: Tensor) -> tuple[Tensor, Tensor]:
    """The longer texts, and the new tokens' log-probabilities."""
    caches = model.positions.new_empty(LAYERS, 2, BATCH, PROMPT + NEW_TOKENS, KV_HEADS, DIM)
    step, found = partial(model, caches=caches), []
    for start in range(0, PROMPT, CHUNK):
        hidden = step(texts[:, start : start + CHUNK], start=start)[:, -1:]
    for start in range(PROMPT, PROMPT + NEW_TOKENS):
        tokens = model.head(hidden[:, 0]).float().softmax(1).multinomial(1)
        found.append(model.log_probabilities(hidden, tokens))
        texts, hidden = torch.cat([texts, tokens], 1), step(tokens, start=start)
    return texts, torch.cat(found, 1)


def trained(model: Transformer, text: Tensor) -> Tensor:
    """The same, from a forward that can be differentiated."""
    return model.log_probabilities(model(text[None, :-1]), text[None, 1:])[0, -NEW_TOKENS:]


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    model = Transformer().to(device, torch.bfloat16)
    prompts = torch.randint(VOCABULARY, (BATCH, PROMPT), device=device)
    for name, mode in ("default", nullcontext()), ("batch-invariant", ck.batch_invariant()):
        with mode:
            texts, sampled = sample(model, prompts)
            gaps = (torch.stack([trained(model, text) for text in texts]) - sampled).abs()
        differing = f"{gaps.count_nonzero()} of {gaps.numel()} log-probabilities differ"
        print(f"{name}: {differing}, by at most {gaps.max():.1e}, on {device}")
    if gaps.any() and device == "cuda":  # a CPU runs PyTorch's products, which promise nothing
        sys.exit("The sampler and the trainer disagree.")


if __name__ == "__main__":
    main()
