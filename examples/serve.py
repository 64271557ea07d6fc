"""Serve requests of different lengths with chunked prefill, inside one CUDA graph.

    python -m examples.serve

Every step packs up to `BUDGET` tokens: one for each request that decodes, and chunks of prompts in
the rest. Only the contents of four small tensors change, so one graph serves every mix. The logits
are then checked against a pass over each whole text, without a cache.
"""

import math
from collections import deque
from dataclasses import dataclass, field
from itertools import accumulate, count

import torch
from torch import Tensor

import cute_kernels as ck
from examples.generate import captured
from examples.model import DIM, KV_HEADS, LAYERS, POSITIONS, VOCABULARY, Transformer, check

BUDGET, SLOTS = 48, 4  # the tokens and the requests of a step
PAGES, PAGE_SIZE = 18, 16  # too few for all requests at once
# The step at which a request arrives, the length of its prompt, and the tokens that it wants.
LOAD = (0, 5, 12), (0, 37, 6), (2, 150, 8), (3, 1, 9), (5, 90, 5), (6, 16, 7), (22, 60, 3)


@dataclass(eq=False)
class Request:
    arrival: int
    tokens: list[int]  # the prompt, and then what is generated
    length: int  # that it will reach
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    logits: list[Tensor] = field(default_factory=list)  # that chose each new token

    @property
    def pending(self) -> int:
        return len(self.tokens) - self.cached


Batch = list[tuple[Request, int]]  # with the number of tokens that each brings


class Scheduler:
    """First come, first served. A request starts once there are pages for all of its tokens."""

    def __init__(self) -> None:
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.free = list(range(PAGES))

    def admit(self) -> None:
        while self.waiting and len(self.running) < SLOTS:
            needed = math.ceil(self.waiting[0].length / PAGE_SIZE)
            if needed > len(self.free):
                return
            request = self.waiting.popleft()
            request.pages = [self.free.pop() for _ in range(needed)]
            self.running.append(request)

    def next_batch(self) -> Batch:
        """Decodes go first, so that a long prompt does not stall them."""
        batch, room = [], BUDGET
        for request in sorted(self.running, key=lambda request: request.pending > 1):
            if taken := min(request.pending, room):
                batch.append((request, taken))
                room -= taken
        return batch

    def advance(self, batch: Batch, logits: Tensor) -> None:
        for (request, taken), row in zip(batch, logits, strict=True):
            request.cached += taken
            if not request.pending:  # or more of its prompt follows
                request.tokens.append(int(row.argmax()))
                request.logits.append(row)
            if len(request.tokens) == request.length:
                self.running.remove(request)
                self.free += request.pages


class Engine:
    """The cache, the graph, and the tensors that tell the graph about a step."""

    def __init__(self, model: Transformer) -> None:
        def zeros(*shape: int) -> Tensor:
            return model.embed.weight.new_zeros(shape, dtype=torch.int32)

        self.model = model
        self.caches = model.embed.weight.new_empty(LAYERS, 2, PAGES, PAGE_SIZE, KV_HEADS, DIM)
        self.tokens, self.offsets, self.lengths = zeros(BUDGET), zeros(SLOTS + 1), zeros(SLOTS)
        self.table = zeros(SLOTS, POSITIONS // PAGE_SIZE)
        # The offsets are all 0, so the step that runs before the capture writes nothing.
        self.step = captured(self.forward) if self.caches.is_cuda else self.forward

    def attention(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        k_cache, v_cache = self.caches[layer]
        return ck.flash_attention_kvcache(
            q,
            k_cache,
            v_cache,
            self.lengths,
            k=k,
            v=v,
            page_table=self.table,
            cu_seqlens_q=self.offsets,
            rotary_cos=self.model.cos,
            rotary_sin=self.model.sin,
        )

    def forward(self) -> Tensor:
        return self.model(self.tokens, self.attention)

    def run(self, batch: Batch) -> Tensor:
        """The logits after each request's last token. Idle slots get no token."""
        counts = [taken for _, taken in batch] + [0] * (SLOTS - len(batch))
        offsets = [0, *accumulate(counts)]
        tokens = [token for x, taken in batch for token in x.tokens[x.cached : x.cached + taken]]
        fill(self.offsets, offsets)
        fill(self.tokens, tokens)
        fill(self.lengths, [request.cached for request, _ in batch])
        for row, (request, _) in zip(self.table, batch, strict=False):
            fill(row, request.pages)
        return self.step()[self.offsets[1 : len(batch) + 1] - 1]


def fill(tensor: Tensor, values: list[int]) -> None:
    """What earlier steps left after them has no effect."""
    tensor[: len(values)].copy_(torch.tensor(values, dtype=tensor.dtype))


def serve(model: Transformer, requests: list[Request]) -> None:
    scheduler, engine = Scheduler(), Engine(model)
    for step in count():
        scheduler.waiting += [request for request in requests if request.arrival == step]
        scheduler.admit()
        if batch := scheduler.next_batch():
            parts = [f"#{requests.index(x)} {x.cached}+{taken}" for x, taken in batch]
            print(f"step {step:2}, {len(scheduler.free):2} free pages:", ", ".join(parts))
            scheduler.advance(batch, engine.run(batch))
        elif all(request.arrival <= step for request in requests):
            return


@torch.no_grad()
def main(device: str) -> None:
    torch.manual_seed(0)
    model = Transformer().to(device, torch.bfloat16)
    requests = [
        Request(arrival, torch.randint(VOCABULARY, (prompt,)).tolist(), prompt + wanted)
        for arrival, prompt, wanted in LOAD
    ]
    print("Each request is shown with its cached + new tokens.")
    serve(model, requests)
    texts = [torch.tensor(request.tokens[:-1], device=device) for request in requests]
    check(model, texts, [torch.stack(request.logits) for request in requests])


if __name__ == "__main__":
    main("cuda" if torch.cuda.is_available() else "cpu")
