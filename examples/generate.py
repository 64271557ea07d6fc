"""Generate tokens from a small random transformer with a paged cache, inside one CUDA graph.

    python -m examples.generate

The logits of every step are then checked against a pass over the whole text, without a cache.
"""

import sys
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck

VOCABULARY, LAYERS, HEADS, KV_HEADS, DIM = 256, 2, 4, 2, 64
WIDTH = HEADS * DIM
PROMPTS, STEPS = (5, 37, 16, 60), 24  # in tokens
PAGE_SIZE, MAX_PAGES = 16, 6
TOLERANCE = 0.05  # for logits that spread by about 0.6, in bf16

Attention = Callable[[int, Tensor, Tensor, Tensor], Tensor]  # (layer, q, k, v)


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
        q, k, v = self.qkv(x).unflatten(2, (-1, DIM)).split([HEADS, KV_HEADS, KV_HEADS], dim=2)
        x = x + self.project(attention(layer, q, k, v).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(MAX_PAGES * PAGE_SIZE, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))
        self.predict = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: Tensor, starts: Tensor, attention: Attention) -> Tensor:
        positions = starts[:, None] + torch.arange(tokens.shape[1], device=tokens.device)
        x = self.embed(tokens) + self.positions(positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, layer, attention)
        return self.predict(x)


def generate(model: Transformer, prompts: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The greedy tokens that follow each prompt, and the logits that each of them gives."""
    batch, weight = len(prompts), model.embed.weight
    pages, device = batch * MAX_PAGES, weight.device
    caches = weight.new_empty(LAYERS, 2, pages, PAGE_SIZE, KV_HEADS, DIM)
    table = torch.randperm(pages, dtype=torch.int32, device=device).view(batch, MAX_PAGES)
    lengths = torch.zeros(batch, dtype=torch.int32, device=device)
    tokens = torch.zeros(batch, 1, dtype=torch.int64, device=device)

    def feed(new: Tensor, rows: slice = slice(None)) -> Tensor:
        """Gives some sequences their `new` tokens, and leaves the next ones in `tokens`."""

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            k_cache, v_cache = caches[layer]
            return ck.flash_attention_kvcache(
                q, k_cache, v_cache, lengths[rows], k=k, v=v, page_table=table[rows]
            )

        logits = model(new, lengths[rows], attention)[:, -1]
        lengths[rows] += new.shape[1]
        tokens[rows] = logits.argmax(1, keepdim=True)
        return logits

    step = captured(lambda: feed(tokens)) if weight.is_cuda else lambda: feed(tokens)
    lengths.zero_()  # Forgets the step that ran before the capture.
    for i, prompt in enumerate(prompts):
        feed(prompt[None], slice(i, i + 1))
    fed, logits = zip(*((tokens.clone(), step().clone()) for _ in range(STEPS)), strict=True)
    return torch.cat(fed, dim=1), torch.stack(logits, dim=1)


def captured(step: Callable[[], Tensor]) -> Callable[[], Tensor]:
    step()  # Compiling and loading kernels cannot be captured.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


def recompute(model: Transformer, text: Tensor) -> Tensor:
    def sdpa(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        out = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2)

    return model(text[None], text.new_zeros(1), sdpa)[0]


@torch.no_grad()
def main(device: str) -> None:
    torch.manual_seed(0)
    model = Transformer().to(device, torch.bfloat16)
    prompts = [torch.randint(VOCABULARY, (length,)).to(device) for length in PROMPTS]
    generated, logits = generate(model, prompts)
    model.float()
    expected = []
    for prompt, tokens in zip(prompts, generated, strict=True):
        print(f"after {len(prompt):2} tokens:", *tokens.tolist())
        expected.append(recompute(model, torch.cat([prompt, tokens]))[-STEPS:])
    error = (logits - torch.stack(expected)).abs().max().item()
    if not error <= TOLERANCE:
        sys.exit(f"The logits differ from full recomputation by {error:.3f}.")
    print(f"The logits agree with full recomputation in fp32 within {error:.3f}, on {device}.")


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
