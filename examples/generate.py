"""Generate tokens from a small random transformer with a paged cache, inside one CUDA graph.

    python -m examples.generate

The logits of every step are then checked against a pass over the whole text, without a cache.
"""

from collections.abc import Callable

import torch
from torch import Tensor

import cute_kernels as ck
from examples.model import DIM, KV_HEADS, LAYERS, VOCABULARY, Transformer, check

PROMPTS, STEPS = (5, 37, 16, 60), 24  # in tokens
PAGE_SIZE, MAX_PAGES = 16, 6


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
                q,
                k_cache,
                v_cache,
                lengths[rows],
                k=k,
                v=v,
                page_table=table[rows],
                rotary_cos=model.cos,
                rotary_sin=model.sin,
            )

        logits = model(new, attention)[:, -1]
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


@torch.no_grad()
def main(device: str) -> None:
    torch.manual_seed(0)
    model = Transformer().to(device, torch.bfloat16)
    prompts = [torch.randint(VOCABULARY, (length,)).to(device) for length in PROMPTS]
    generated, logits = generate(model, prompts)
    texts = []
    for prompt, tokens in zip(prompts, generated, strict=True):
        print(f"after {len(prompt):2} tokens:", *tokens.tolist())
        texts.append(torch.cat([prompt, tokens]))
    check(model, texts, logits.unbind())


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
