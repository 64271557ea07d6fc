"""The harness for `flash_attention_kvcache`: cases, the cache that a call must leave, and checks.

Caches lie between guard bands, in shuffled pages. All that is past a length has every bit set,
which is NaN, and the page table holds nonsense there. Expectations are computed on the CPU.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

import cute_kernels as ck
from tests.support.harness import (
    GUARD,
    ORDERS,
    check_equal,
    check_error,
    check_guards,
    integers,
    normal,
    place,
)
from tests.support.mock_kvcache import encode
from tests.support.option_harness import formula, geometry, guarded_allocations

STORED = "k_cache", "v_cache", "k_scale", "v_scale", "k_zero", "v_zero"
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_LOOKUP_SCALE = 64
_ENOUGH_KEYS, _ENOUGH_VALUES = 32, 512  # for one sequence's ratio of errors not to be luck


def bits(tensor):
    return tensor.view(_BITS[tensor.itemsize])


@dataclass(frozen=True)
class Case:
    """Kernels are compiled for the first group of fields, and for whether rows exceed 16."""

    dim: int = 128
    v_dim: int | None = None
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    scales: str = ""  # per "token", "head" or "tensor", or per head and "expanded"
    zeros: bool = False
    page_size: int | None = 16  # only whether it is None
    softcap: float | None = None
    alibi: str = ""  # the slopes' dimensions, "h" or "bh"

    lengths: tuple[int, ...] = (130, 0, 1, 333, 77, 64)
    capacity: int | None = None  # by default, some more than is used
    q_len: int = 1
    added: int = 0
    heads: int = 8
    kv_heads: int = 2
    causal: bool | str = True
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    sinks: bool = False
    shared_pages: int = 0  # that all sequences start with
    bad_pages: bool = False  # a third of the indices are out of range
    order: str = "bshd"
    guard: int = GUARD
    shift: int = 0  # of every pointer, in elements

    def having(self, **fields):
        return replace(self, **fields)

    def draw(self, values=normal):
        """The arguments of a call, on the CPU."""
        torch.manual_seed(0)
        batch, dims = len(self.lengths), (self.dim, self.v_dim or self.dim)
        call = {"cache_seqlens": torch.tensor(self.lengths, dtype=torch.int32)}
        call["q"] = values(batch, self.q_len, self.heads, self.dim, device="cpu", dtype=self.dtype)
        shape = batch, self.capacity or max(self.lengths) + self.added + 3, self.kv_heads
        if self.page_size:
            width = math.ceil(shape[1] / self.page_size)
            shape = batch * width + 2, self.page_size, self.kv_heads
            call["page_table"] = self._table(batch, width, shape[0])
        for side, dim in zip("kv", dims, strict=True):
            stored = self._stored(values, (*shape, dim))
            call |= {f"{side}_{name}": x for name, x in stored.items()}
            if self.added:
                new = batch, self.added, self.kv_heads, dim
                call[side] = values(*new, device="cpu", dtype=self.dtype)
        fill_unused(call, -1)
        return call | self._options()

    def _table(self, batch, width, pages):
        table = torch.randperm(pages)[: batch * width].view(batch, width)
        table[:, : self.shared_pages] = table[0, : self.shared_pages].clone()
        nonsense = torch.tensor([-1, pages, 2**31 - 1, -(2**31), pages + 1])
        ends = torch.tensor(self.lengths).clamp(min=0) + self.added
        wrong = torch.arange(width) * self.page_size >= ends[:, None]
        if self.bad_pages:
            wrong |= (torch.arange(width) + torch.arange(batch)[:, None]) % 3 == 0
        return nonsense[torch.randint(5, table.shape)].where(wrong, table).int()

    def _stored(self, values, shape):
        """With `integers`, scales are powers of two and the cache holds the values exactly."""
        real, dtype = values(*shape, device="cpu", dtype=self.dtype), self.cache_dtype
        if not self.scales:
            return {"cache": real.to(dtype or self.dtype)}
        own = {"token": (*shape[:3], 1), "tensor": ()}.get(self.scales, (shape[2], 1))
        if values is integers:
            scale, zero = 2.0 ** torch.randint(-2, 1, own), torch.randint(-116, 116, own)
        else:
            unit = 1 / 32 if dtype == torch.int8 else 1 / 100
            scale, zero = unit * (0.75 + torch.rand(own)), torch.randint(-30, 30, own)
        stored = {"cache": encode(real, dtype, scale, zero * self.zeros), "scale": scale}
        return stored | ({"zero": zero.to(torch.int8)} if self.zeros else {})

    def _options(self):
        options = {name: getattr(self, name) for name in ("causal", "window", "scale", "softcap")}
        if self.alibi:
            shape = (len(self.lengths), self.heads)[-len(self.alibi) :]
            options["alibi_slopes"] = 2.0 ** -torch.randint(3, 9, shape)
        if self.sinks:
            options["sinks"] = (3 + 2 * torch.randn(self.heads)).to(self.dtype).float()
        return options

    def placed(self, call, device):
        """A copy of the call on `device`, with each tensor in a `blank`."""

        def move(name, x):
            if not torch.is_tensor(x):
                return x
            if x.ndim == 0 or x.numel() == 0:
                return x.to(device, copy=True)
            order = ORDERS[self.order] if x.ndim == 4 else None
            x = place(bits(x).to(device), order, self.guard, self.shift).view(x.dtype)
            if self.scales == "expanded" and name in STORED[2:]:
                return x.expand(*call["k_cache"].shape[:3], 1)
            return x

        return {name: move(name, x) for name, x in call.items()}


def rows_of(call, i):
    """For each position of a sequence: its page, its slot, and whether that page exists."""
    pages, page_size = call["k_cache"].shape[:2]
    table = call["page_table"][i].long() if "page_table" in call else torch.tensor([i])
    page, slot = table.repeat_interleave(page_size), torch.arange(page_size).repeat(len(table))
    return page.clamp(0, pages - 1), slot, (page >= 0) & (page < pages)


def lengths_of(call, added=0):
    capacity = len(rows_of(call, 0)[0])
    return (call["cache_seqlens"].long().clamp(0, capacity) + added).clamp(max=capacity).tolist()


def fill_unused(call, pattern):
    """Sets the bits of each row that holds no cached token."""
    unused = torch.ones(call["k_cache"].shape[:2], dtype=torch.bool)
    for i, length in enumerate(lengths_of(call)):
        page, slot, exists = (x[:length] for x in rows_of(call, i))
        unused[page[exists], slot[exists]] = False
    for name in STORED:
        if name in call and call[name].ndim == 4:
            bits(call[name])[unused] = pattern


def appended(call):
    """The call that reads the same tokens from the cache as this one must leave it."""
    after = {name: x.clone() if name in STORED else x for name, x in call.items()}
    if "k" not in call:
        return after
    ends = lengths_of(call, call["k"].shape[1])
    for side in "kv":
        new, values = after.pop(side), after[f"{side}_cache"]
        scale, zero = after.get(f"{side}_scale"), after.get(f"{side}_zero")
        if scale is not None and scale.ndim == 4:
            parts = ck.reference.quantize(
                new, values.dtype, block=(1, None), symmetric=zero is None
            )
        elif values.itemsize == 1:
            factors = torch.ones(()) if scale is None else scale, 0 if zero is None else zero
            parts = [encode(new, values.dtype, *factors)]
        else:
            parts = [new]
        for i, (start, end) in enumerate(zip(lengths_of(call), ends, strict=True)):
            page, slot, exists = (x[start:end] for x in rows_of(call, i))
            for tensor, part in zip((values, scale, zero), parts, strict=False):
                if part is not None:
                    tensor[page[exists], slot[exists]] = part[i, : end - start][exists]
    return after | {"cache_seqlens": torch.tensor(ends)}


def sequences(call):
    """What each sequence's keys and values stand for, as batches of one in fp64."""
    for i, length in enumerate(lengths_of(call)):
        page, slot, exists = (x[:length] for x in rows_of(call, i))
        real = []
        for side in "kv":
            values = call[f"{side}_cache"]
            scale, zero = (
                call.get(f"{side}_{name}", torch.tensor(default)).expand(*values.shape[:3], 1)
                for name, default in (("scale", 1), ("zero", 0))
            )
            tokens = (values[page, slot].double() - zero[page, slot]) * scale[page, slot]
            real.append(tokens.where(exists[:, None, None], 0)[None])
        yield real


def _unfused(call, i, k, v, dtype):
    q = call["q"][i : i + 1]
    if k.shape[1] == 0:
        lse = torch.full(q.transpose(1, 2).shape[:3], -math.inf, dtype=dtype)
        return torch.zeros(*q.shape[:3], v.shape[3], dtype=dtype), lse
    names = "causal", "window", "scale", "softcap", "sinks", "alibi_slopes"
    options = {name: call[name] for name in names if name in call}
    if "alibi_slopes" in call:
        options["alibi_slopes"] = call["alibi_slopes"].expand(len(call["q"]), -1)[i]
    return formula(q, k, v, *geometry(q, k, options), None, dtype, **options)


def check_results(out, lse, call):
    """For a call that appends nothing. Long sequences, whose errors are small, get own bounds."""
    out, lse, dtype = out.cpu(), lse.cpu(), call["q"].dtype
    results = [
        (*_unfused(call, i, k, v, torch.float64), _unfused(call, i, k, v, dtype)[0])
        for i, (k, v) in enumerate(sequences(call))
    ]
    exact, exact_lse, baseline = map(torch.cat, zip(*results, strict=True))
    capping = 2**-11 * (call.get("softcap") or 0)  # the hardware's tanh is good to 11 bits
    torch.testing.assert_close(lse, exact_lse.float(), rtol=1e-5, atol=1e-4 + capping)
    assert out.dtype == dtype
    assert not out[exact_lse.mT == -math.inf].any(), "a query that sees nothing must give 0"
    check_error(out, exact, baseline)
    unmasked = call.get("window") is None and call.get("causal") != "top_left"
    for i, length in enumerate(lengths_of(call)):
        if unmasked and length >= _ENOUGH_KEYS + out.shape[1] and out[i].numel() >= _ENOUGH_VALUES:
            check_error(out[i], exact[i], baseline[i])


def check_cache(placed, expected):
    """Bit for bit, and nothing beside it has been written."""
    for name in STORED:
        if name in expected:
            actual = bits(placed[name]).cpu()
            wanted = bits(expected[name]).expand_as(actual)
            check_equal(actual, wanted, msg=lambda text, name=name: f"{name}: {text}")
            if expected[name].ndim:
                check_guards(bits(placed[name]))


def run(case, call, device):
    """The output and the LSE, having checked what became of the cache."""
    placed = case.placed(call, device)
    with guarded_allocations() if case.guard else nullcontext():
        results = ck.flash_attention_kvcache(**placed, return_lse=True)
    check_cache(placed, appended(call))
    check_equal(placed["cache_seqlens"].cpu(), call["cache_seqlens"])
    return results


def _check_lookup(case, device):
    """Keys spell their position in ±1, and each query spells one that it can see."""
    lengths = tuple(min(max(length, 0) + case.added, 2**31 - 1) for length in case.lengths)
    case = case.having(lengths=lengths, added=0, scale=_LOOKUP_SCALE)
    call = case.draw(integers)
    places = torch.arange(max(max(lengths_of(call)) - 1, 1).bit_length())
    if len(places) > case.dim:
        return

    def spelled(positions):
        return (positions[..., None] >> places & 1) * 2 - 1

    q, keys = call["q"].zero_(), call["k_cache"]
    scale, zero = (
        call.get(name, torch.tensor(default)).expand(*keys.shape[:3], 1)
        for name, default in (("k_scale", 1), ("k_zero", 0))
    )
    expected = q.new_zeros(*q.shape[:3], call["v_cache"].shape[3])
    for i, (k, v) in enumerate(sequences(call)):
        page, slot, _ = (x[: k.shape[1]] for x in rows_of(call, i))
        if not len(page):
            continue
        codes = spelled(torch.arange(len(page))[:, None]) / scale[page, slot] + zero[page, slot]
        keys[..., -len(places) :][page, slot] = codes.to(keys.dtype)
        seen = geometry(q[i : i + 1], k, call)[0][0].transpose(0, 1)
        wanted = (seen * (1 + torch.rand(seen.shape))).argmax(2)
        q[i, ..., -len(places) :] = spelled(wanted)
        heads = torch.arange(case.heads) // (case.heads // case.kv_heads)
        expected[i] = v[0, wanted, heads].where(seen.any(2, keepdim=True), 0)
    check_equal(run(case, call, device)[0].cpu(), expected)


def check_case(case, device):
    call = case.draw()
    check_results(*run(case, call, device), appended(call))
    if not (case.softcap or case.alibi or case.sinks or case.bad_pages):
        _check_lookup(case, device)


def check_cases(device, *cases):
    """Checks all the cases before it fails, because which ones pass says much about a fault."""
    faults = []
    for case in cases:
        try:
            check_case(case, device)
        except AssertionError as error:
            faults.append(f"{case}: {error}")
    assert not faults, "\n\n".join([f"{len(faults)} of {len(cases)} cases failed", *faults[:4]])
