"""Train one small transformer twice, with `ck.flash_attention` and with SDPA, and compare losses.

    python -m examples.train_transformer

Most tokens repeat the one three places back, which the model can learn only through attention.
"""

import sys
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

import cute_kernels as ck

VOCABULARY, BATCH, LENGTH, LAG = 32, 8, 160, 3
LAYERS, HEADS, KV_HEADS, DIM = 2, 2, 1, 64
WIDTH = HEADS * DIM
STEPS, WINDOW = 200, 10
TOLERANCE = 0.02  # between the two runs' mean losses, in any window of steps

Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # on (batch, seq, heads, dim)
Linear = Callable[[int, int], nn.Module]


def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self, attention: Attention, linear: Linear) -> None:
        super().__init__()
        self.attention = attention
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), linear(WIDTH, WIDTH + 2 * KV_HEADS * DIM))
        self.project = linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), linear(WIDTH, 2 * WIDTH), nn.GELU(), linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(2, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        x = x + self.project(self.attention(q, k, v).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self, attention: Attention, linear: Linear) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.blocks = nn.Sequential(*(Block(attention, linear) for _ in range(LAYERS)))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.predict(self.blocks(self.embed(tokens) + self.positions))


def make_batches() -> Tensor:
    tokens = torch.randint(VOCABULARY, (STEPS, BATCH, LENGTH + 1))
    repeats = torch.rand(tokens.shape) < 0.8
    for i in range(LAG, LENGTH + 1):
        tokens[..., i] = tokens[..., i - LAG].where(repeats[..., i], tokens[..., i])
    return tokens


def train(attention: Attention, device: str, linear: Linear = nn.Linear) -> list[float]:
    """The mean loss of each window of steps, from fixed weights and data."""
    torch.manual_seed(0)
    model, batches = Transformer(attention, linear).to(device), make_batches().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    losses = []
    for batch in batches:
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, WINDOW).mean(1).tolist()


def compare(runs: dict[str, list[float]], device: str, tolerance: float) -> None:
    names, pairs = [f"{name:>7}" for name in runs], list(zip(*runs.values(), strict=True))
    print("step", *names, f"  (mean loss of {WINDOW} steps, on {device})")
    for i, (first, second) in enumerate(pairs, start=1):
        print(f"{i * WINDOW:4} {first:7.4f} {second:7.4f}")
    if not all(abs(first - second) <= tolerance for first, second in pairs):
        sys.exit(f"The losses part by more than {tolerance}.")


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours, theirs = train(partial(ck.flash_attention, causal=True), device), train(sdpa, device)
    compare({"ours": ours, "SDPA": theirs}, device, TOLERANCE)


if __name__ == "__main__":
    main()
