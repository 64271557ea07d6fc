"""The small random transformer that generates tokens in the examples, and a check of its logits."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 256, 2, 4, 2, 64
WIDTH = HEADS * DIM
POSITIONS = 256
TOLERANCE = 0.05  # for logits that spread by about 0.6, in bf16

# (layer, q, k, v), each (..., tokens, heads, dim). It also applies the rotary embedding.
Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        qkv = nn.Linear(WIDTH, WIDTH + 2 * KV_HEADS * DIM)
        nn.init.normal_(qkv.weight, std=1.5 * WIDTH**-0.5)  # So that single keys matter.
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), qkv)
        self.project = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 2 * WIDTH), nn.GELU(), nn.Linear(2 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor, layer: int, attention: Attention) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=-2)
        x = x + self.project(attention(layer, q, k, v).flatten(-2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))
        angles = torch.arange(POSITIONS)[:, None] * 10000 ** -(torch.arange(0, DIM, 2) / DIM)
        self.cos, self.sin = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, attention: Attention) -> Tensor:
        x = self.embed(tokens)
        for layer, block in enumerate(self.blocks):
            x = block(x, layer, attention)
        return self.predict(x)


def recompute(model: Transformer, text: Tensor) -> Tensor:
    """The logits after every token, from PyTorch alone and without a cache."""
    cos, sin = model.cos[: len(text)], model.sin[: len(text)]

    def rotated(x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=-1)

    def sdpa(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        q, k = rotated(q), rotated(k)
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return model(text[None], sdpa)[0]


def check(model: Transformer, texts: Sequence[Tensor], logits: Sequence[Tensor]) -> None:
    """`logits` has those after each text's last few tokens. It leaves the model in fp32."""
    model.float()
    errors = [
        own - recompute(model, text)[-len(own) :] for text, own in zip(texts, logits, strict=True)
    ]
    error, device = torch.cat(errors).abs().max().item(), texts[0].device.type
    if not error <= TOLERANCE:
        sys.exit(f"The logits differ from full recomputation by {error:.3f}.")
    print(f"The logits agree with full recomputation in fp32 within {error:.3f}, on {device}.")
