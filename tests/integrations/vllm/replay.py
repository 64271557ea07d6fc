"""Replays the batches that vLLM's runner made, on random tensors, beside a plain model of them.

`steps.json` has, for each layer of some engines, its cache's shape and strides and its batches.
All of a cache that no token has been stored in is NaN.
"""

import json
from dataclasses import dataclass
from itertools import pairwise

import torch

import cute_kernels as ck
from cute_kernels.integrations.vllm.layer import CACHE_TYPES, RECORDS, Cache, Layer, Step
from tests.integrations.vllm.cases import STEPS
from tests.support.harness import GUARD, check_equal, check_error, normal
from tests.support.mock_kvcache import encode

RECORDED = json.loads(STEPS.read_text())
HEADS, RANK = 8, 512


@dataclass(frozen=True)
class Options:
    cache_type: str = "auto"
    dtype: torch.dtype = torch.bfloat16
    by_head: bool = False  # of the scales
    sinks: bool = False
    alibi: bool = False
    softcap: float | None = None
    invariant: bool = False


class Replay:
    """Of one layer. `run` makes the calls on the tensors that `load` has filled."""

    def __init__(self, recorded, options, device):
        self.options, self.device, self.steps = options, device, recorded["steps"]
        shape, strides = list(recorded["shape"]), recorded["strides"]
        latent, kind = len(shape) == 3, options.cache_type
        self.kv_heads, self.page_size = 1 if latent else shape[1], shape[-2]
        dim = shape[-1] if latent else shape[-1] // 2
        self.dims = (RANK, dim - RANK) if latent else (dim, dim)
        named = {"window": recorded["window"], "softcap": options.softcap}
        named |= {"rank": RANK if latent else None, "batch_invariant": options.invariant}
        self.layer = Layer(dim, 0.9 * dim**-0.5, kind, **named)
        if kind == RECORDS:
            shape[-1], strides = 656, [x // dim * 656 or 1 for x in strides]
        stored = options.dtype if CACHE_TYPES[kind] is None else torch.uint8

        def memory(device):
            size = 2 * GUARD + 1 + sum((n - 1) * x for n, x in zip(shape, strides, strict=True))
            raw = torch.full((size * stored.itemsize,), 255, dtype=torch.uint8, device=device)
            return raw, raw.view(stored).as_strided(shape, strides, GUARD)

        (self.raw, pages), (self.wanted_raw, self.wanted_pages) = memory(device), memory("cpu")
        factors = 1 + torch.arange(self.kv_heads) / 2 if options.by_head else torch.tensor(1.0)
        self.scales = 3 / 128 * factors, (3 / 128 if latent else 5 / 64) * factors
        self.cache = Cache(pages, *[x.to(device) for x in self.scales])
        self.sinks = (2 + normal(HEADS, device="cpu")).to(options.dtype) if options.sinks else None
        self.slopes = 2.0 ** -torch.arange(1.0, HEADS + 1) if options.alibi else None
        self.by_head = [x if x is None else x.to(device) for x in (self.sinks, self.slopes)]
        # By slot, what the cache stands for.
        self.held = torch.zeros(shape[0] * self.page_size, self.kv_heads, sum(self.dims)).double()
        self.tensors, self.results = {}, []

    def load(self, step):
        """Into the tensors of the step before, where the shapes allow."""
        columns = HEADS * self.layer.dim + self.kv_heads * sum(self.dims)
        self.step = step
        self.fused = normal(step["tokens"], columns, device="cpu", dtype=self.options.dtype)
        new = {x: torch.tensor(step[x], dtype=torch.int32) for x in Step._fields[:3]}
        new |= {"fused": self.fused, "slots": torch.tensor(step["slots"])}
        new["out"] = self.fused.new_full((step["tokens"], HEADS, self.dims[0]), torch.nan)
        for name, x in new.items():
            if name in self.tensors and self.tensors[name].shape == x.shape:
                self.tensors[name].copy_(x)
            else:
                self.tensors[name] = x.to(self.device, copy=True)

    def split(self, fused):
        """q, k and v are views of one projection."""
        shapes = (HEADS, self.layer.dim), *[(self.kv_heads, dim) for dim in self.dims]
        parts = fused.split([heads * dim for heads, dim in shapes], 1)
        return [x.unflatten(1, shape) for x, shape in zip(parts, shapes, strict=True)]

    def run(self):
        tensors = self.tensors
        q, k, v = self.split(tensors["fused"])
        self.layer.store(k, v, self.cache, tensors["slots"])
        step = Step(*[tensors[name] for name in Step._fields[:3]])
        self.layer.attend(q, self.cache, step, tensors["out"], *self.by_head)

    def check_step(self):
        """Every byte in and around the cache, and the tokens that pad the batch."""
        q, k, v = self.split(self.fused)
        slots, out = torch.tensor(self.step["slots"]), self.tensors["out"].cpu()
        (real,) = (slots >= 0).nonzero(as_tuple=True)
        stored, self.held[slots[real]] = self._encoded(k[real], v[real])
        page, row = slots[real] // self.page_size, slots[real] % self.page_size
        if self.layer.rank:
            self.wanted_pages[page, row] = stored[:, 0]
        else:
            self.wanted_pages[page, :, row] = stored
        check_equal(self.raw.cpu(), self.wanted_raw)
        assert not out[self.step["offsets"][-1] :].any()
        for i, (start, end) in enumerate(pairwise(self.step["offsets"])):
            if end > start:
                wanted = [self._attended(q[start:end], i, x) for x in (torch.float64, q.dtype)]
                self.results.append((out[start:end].clone(), *wanted))

    def check_outputs(self):
        check_error(*map(torch.cat, zip(*self.results, strict=True)))

    def _encoded(self, k, v):
        """The tokens' rows in the cache, and what those stand for."""
        kind, dtype = self.options.cache_type, self.options.dtype
        if CACHE_TYPES[kind] is None:
            return torch.cat([k, v], -1), torch.cat([k, v], -1).double()
        if kind == RECORDS:
            codes, scale, _ = ck.reference.quantize(k, torch.float8_e4m3fn, block=(1, 128))
            fields = codes, scale, v
            real = codes.float() * scale.to(dtype).float().repeat_interleave(128, -1)
            reals = real.to(dtype).double(), v.double()
        else:
            scales = [x.view(-1, 1) for x in self.scales]
            fields = [
                encode(x, CACHE_TYPES[kind], s, 0) for x, s in zip((k, v), scales, strict=True)
            ]
            reals = [x.double() * scale for x, scale in zip(fields, scales, strict=True)]
        raw = [x.flatten().view(torch.uint8).view(len(k), self.kv_heads, -1) for x in fields]
        return torch.cat(raw, -1), torch.cat(reals, -1)

    def _attended(self, q, i, dtype):
        """Of request `i`, with every step in `dtype`."""
        layer, positions = self.layer, torch.arange(self.step["lengths"][i])
        pages = torch.tensor(self.step["page_table"][i])[positions // self.page_size]
        held = self.held[pages * self.page_size + positions % self.page_size].to(dtype)
        held = held.repeat_interleave(HEADS // self.kv_heads, 1).transpose(0, 1)
        k, v = (held, held[..., :RANK]) if layer.rank else held.chunk(2, -1)
        scores = q.to(dtype).transpose(0, 1) @ k.mT * layer.scale
        distance = positions[-len(q) :, None] - positions
        if layer.softcap:
            scores = layer.softcap * (scores / layer.softcap).tanh()
        if self.slopes is not None:
            scores = scores - (self.slopes[:, None, None] * distance).to(dtype)
        hidden = (distance < 0) | (distance >= (layer.window or len(positions)))
        scores = scores.masked_fill(hidden, -torch.inf)
        if self.sinks is not None:
            scores = torch.cat([scores, self.sinks.view(-1, 1, 1).expand(-1, len(q), 1)], -1)
        return (scores.softmax(-1)[..., : len(positions)] @ v).transpose(0, 1)
