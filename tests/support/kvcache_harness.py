"""The harness for `flash_attention_kvcache`: cases, the cache that a call must leave, and checks.

Caches lie between guard bands, in shuffled pages. All that is past a length has every bit set,
which is NaN, and the page table holds nonsense there. Packed tokens outside every sequence are NaN
too. Expectations are computed on the CPU.
"""

import math
from contextlib import nullcontext
from dataclasses import dataclass, fields, replace
from itertools import accumulate, pairwise

import torch

import cute_kernels as ck
from cute_kernels.attention.kernels.params import FUNCTIONS
from tests.support.harness import (
    GUARD,
    ORDERS,
    blank,
    check_equal,
    check_error,
    check_guards,
    integers,
    normal,
    place,
)
from tests.support.harness_8bit import check_bounds
from tests.support.mock_kvcache import encode
from tests.support.option_harness import formula, geometry, guarded_allocations, pattern

STORED = "k_cache", "v_cache", "k_scale", "v_scale", "k_zero", "v_zero"
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
_ORDERS = ORDERS | {"hbsd": (2, 0, 1, 3)}
_LOOKUP_SCALE = 64
_ENOUGH_KEYS, _ENOUGH_VALUES = 32, 512  # for one sequence's ratio of errors not to be luck


def bits(tensor):
    return tensor.view(_BITS[tensor.itemsize])


@dataclass(frozen=True)
class Case:
    """Kernels are compiled for the first group of fields, and for whether rows exceed 16."""

    dim: int = 128
    v_dim: int | None = None
    latent: bool = False  # the values are the keys' leading columns, and `k` is appended alone
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    scales: str = ""  # per "token", "head" or "tensor", or per head and "expanded"
    zeros: bool = False
    page_size: int | None = 16  # only whether it is None, and a multiple of 8
    softcap: float | None = None
    alibi: str = ""  # the slopes' dimensions, "h" or "bh"
    q_lens: tuple[int, ...] | None = None  # of packed sequences; only whether it is None
    bias: str = ""  # its dimensions, of "bhqk"; a 1 broadcasts
    mask: str = ""  # likewise
    score_mod: object = None
    mask_mod: object = None
    tree: str = ""  # a mask for "each" sequence, or one that is "shared"
    precision: str | None = None

    lengths: tuple[int, ...] = (130, 0, 1, 333, 77, 64)
    capacity: int | None = None  # by default, some more than is used
    q_len: int = 1
    added: int = 0  # packed sequences gain their queries if it is not 0
    margins: tuple[int, int] = (0, 0)  # tokens before the first offset and after the last
    columns: int | None = None  # of a packed tree mask; by default, the most queries
    pairs: int = 0  # that rotary tables turn
    interleaved: bool = False
    table_dtype: torch.dtype = torch.float32
    positions: int | None = None  # of the tables; by default, the capacity
    heads: int = 8
    kv_heads: int = 2
    causal: bool | str = True
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    sinks: bool = False
    shared_pages: int = 0  # that all sequences start with
    bad_pages: bool = False  # a third of the indices are out of range
    unseen_nan: bool = False  # in the keys and values that no query sees
    halves: bool = False  # the caches share one last dimension
    out: str = ""  # an order, "shifted" or "q"
    order: str = "bshd"
    guard: int = GUARD
    shift: int = 0  # of every pointer, in elements

    def __str__(self):
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        settings = [f"{name}={repr(getattr(self, name))[:200]}" for name in changed]
        return f"Case({', '.join(settings)})"

    def having(self, **changes):
        return replace(self, **changes)

    def mixing(self, *sequences, **changes):
        """Packed sequences, each given as its queries and its cached tokens."""
        q_lens, lengths = zip(*sequences, strict=True)
        return replace(self, q_lens=q_lens, lengths=lengths, **changes)

    @property
    def ends(self):
        """The lengths after the append, were there room."""
        gains = self.q_lens if self.q_lens and self.added else [self.added] * len(self.lengths)
        return [max(length, 0) + gain for length, gain in zip(self.lengths, gains, strict=True)]

    def draw(self, values=normal):
        """The arguments of a call, on the CPU."""
        torch.manual_seed(0)
        batch, dims = len(self.lengths), (self.dim, self.v_dim or self.dim)
        call = {"cache_seqlens": torch.tensor(self.lengths, dtype=torch.int32)}
        if self.q_lens:
            offsets = list(accumulate(self.q_lens, initial=self.margins[0]))
            call["cu_seqlens_q"] = torch.tensor(offsets, dtype=torch.int32)
        call["q"] = self._tokens(values, self.q_len, self.heads, self.dim)
        capacity = self.capacity or max(self.ends) + 3
        shape = batch, capacity, self.kv_heads
        if self.page_size:
            width = math.ceil(shape[1] / self.page_size)
            shape = batch * width + 2, self.page_size, self.kv_heads
            call["page_table"] = self._table(batch, width, shape[0])
        for side, dim in zip("k" if self.latent else "kv", dims, strict=False):
            stored = self._stored(values, (*shape, dim))
            call |= {f"{side}_{name}": x for name, x in stored.items()}
            if self.added:
                call[side] = self._tokens(values, self.added, self.kv_heads, dim)
        if self.latent:
            call |= values_in_keys(call, dims[1])
        fill_unused(call, -1)
        call |= self._options() | self._tree(call) | self._rotary(values, capacity)
        if self.unseen_nan:
            fill_unseen(call)
        return call

    def _tokens(self, values, length, heads, dim):
        if not self.q_lens:
            return values(len(self.lengths), length, heads, dim, device="cpu", dtype=self.dtype)
        tokens = values(sum(self.q_lens), heads, dim, device="cpu", dtype=self.dtype)
        before, after = (tokens.new_full((n, heads, dim), math.nan) for n in self.margins)
        return torch.cat([before, tokens, after])

    def _tree(self, call):
        """Any pattern, above the diagonal too. No query sees the second column."""
        if not self.tree:
            return {}
        shape = 1 if self.tree == "shared" else len(self.lengths), self.q_len, self.q_len
        if self.q_lens:
            shape = len(call["q"]), self.columns or max(self.q_lens)
        mask = torch.rand(shape) < 0.5
        mask[..., 1:2] = False
        return {"tree_mask": mask}

    def _rotary(self, values, capacity):
        """With `integers`, quarter turns."""
        if not self.pairs:
            return {}
        angles = 2 * math.pi * torch.rand(self.positions or capacity, self.pairs)
        cos, sin = angles.cos(), angles.sin()
        if values is integers:
            quarters, wave = torch.randint(4, angles.shape), torch.tensor([1, 0, -1, 0])
            cos, sin = wave[quarters], wave[quarters - 1]
        tables = {"rotary_cos": cos.to(self.table_dtype), "rotary_sin": sin.to(self.table_dtype)}
        return tables | {"rotary_interleaved": self.interleaved}

    def _table(self, batch, width, pages):
        table = torch.randperm(pages)[: batch * width].view(batch, width)
        table[:, : self.shared_pages] = table[0, : self.shared_pages].clone()
        nonsense = torch.tensor([-1, pages, 2**31 - 1, -(2**31), pages + 1])
        ends = torch.tensor(self.ends)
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
        sizes = {"b": len(self.lengths), "h": self.heads, "1": 1}
        sizes |= {"q": max(self.q_lens or [self.q_len]), "k": max(*self.ends, 1)}
        if self.bias:
            options["bias"] = torch.randn([sizes[dim] for dim in self.bias]).to(self.dtype)
        if self.mask:
            options["attn_mask"] = pattern("blocks", [sizes[dim] for dim in self.mask])
        options |= {name: x for name in (*FUNCTIONS, "precision") if (x := getattr(self, name))}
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
            order = _order(self.order, x) if x.ndim == 4 or name in ("q", "k", "v") else None
            x = place(bits(x).to(device), order, self.guard, self.shift).view(x.dtype)
            if self.scales == "expanded" and name in STORED[2:]:
                return x.expand(*call["k_cache"].shape[:3], 1)
            return x

        placed = {name: move(name, x) for name, x in call.items()}
        if self.latent:
            placed |= values_in_keys(placed, call["v_cache"].shape[3])
        if self.halves:
            caches = [bits(call[name]) for name in STORED[:2]]
            joined = move("", torch.cat(caches, 3)).view(call["k_cache"].dtype)
            placed["k_cache"], placed["v_cache"] = joined.split([x.shape[3] for x in caches], 3)
        if self.out == "q":
            placed["out"] = placed["q"]
        elif self.out:
            q, shift = call["q"], int(self.out == "shifted")
            shape, order = (*q.shape[:-1], call["v_cache"].shape[3]), "bshd" if shift else self.out
            placed["out"] = blank(shape, q.dtype, device, _order(order, q), self.guard, shift)
        return placed


def _order(name, tensor):
    """Packed tokens have no batch."""
    order = _ORDERS[name]
    return order if tensor.ndim == 4 else [dim - 1 for dim in order if dim]


def values_in_keys(call, v_dim):
    """The arguments that make a cache latent."""
    factors = {f"v_{name}": call[f"k_{name}"] for name in ("scale", "zero") if f"k_{name}" in call}
    return factors | {"v_cache": call["k_cache"][..., :v_dim]}


def _appended_sides(call):
    return [side for side in "kv" if side in call]


def spans_of(call):
    """What picks each sequence from `q`, `k`, `v` and the output."""
    if "cu_seqlens_q" not in call:
        return range(len(call["q"]))
    return [slice(*ends) for ends in pairwise(call["cu_seqlens_q"].tolist())]


def rows_of(call, i):
    """For each position of a sequence: its page, its slot, and whether that page exists."""
    pages, page_size = call["k_cache"].shape[:2]
    table = call["page_table"][i].long() if "page_table" in call else torch.tensor([i])
    page, slot = table.repeat_interleave(page_size), torch.arange(page_size).repeat(len(table))
    return page.clamp(0, pages - 1), slot, (page >= 0) & (page < pages)


def lengths_of(call, appending=False):
    capacity = len(rows_of(call, 0)[0])
    added = torch.tensor([len(call["k"][span]) for span in spans_of(call)]) if appending else 0
    return (call["cache_seqlens"].long().clamp(0, capacity) + added).clamp(max=capacity).tolist()


def fill_unused(call, filler):
    """Sets the bits of each row that holds no cached token."""
    unused = torch.ones(call["k_cache"].shape[:2], dtype=torch.bool)
    for i, length in enumerate(lengths_of(call)):
        page, slot, exists = (x[:length] for x in rows_of(call, i))
        unused[page[exists], slot[exists]] = False
    for name in STORED:
        if name in call and call[name].ndim == 4:
            bits(call[name])[unused] = filler


def fill_unseen(call):
    """Puts NaN in the tokens that no query sees, and unlists every other page that has only such.

    New tokens get it only where the append copies their bits.
    """
    page_size, starts = call["k_cache"].shape[1], lengths_of(call)
    copies = "k" in call and call["k_cache"].itemsize == 2 and "rotary_cos" not in call
    for i, (span, end) in enumerate(
        zip(spans_of(call), lengths_of(call, "k" in call), strict=True)
    ):
        unseen = ~_geometry(call, i, span, end)[0][0, 0].any(0)
        page, slot, _ = (x[: starts[i]][unseen[: starts[i]]] for x in rows_of(call, i))
        for name in STORED:
            if name in call and call[name].ndim == 4:
                bits(call[name])[page, slot] = -1
        for side in _appended_sides(call) * copies:
            bits(call[side][span])[: end - starts[i]][unseen[starts[i] :]] = -1
        if "page_table" in call:
            whole = starts[i] // page_size
            freed = unseen[: whole * page_size].view(whole, page_size).all(1)
            call["page_table"][i, :whole][freed & (torch.arange(whole) % 2 == 0)] = -1


def turned(call, tokens, first, sign=1):
    """(tokens, heads, dim) from position `first` on, after the call's rotary tables."""
    if "rotary_cos" not in call:
        return tokens
    positions, pairs = call["rotary_cos"].shape
    rows = (first + torch.arange(len(tokens))).clamp(0, positions - 1)
    cos, sin = call["rotary_cos"][rows, None].float(), sign * call["rotary_sin"][rows, None].float()
    pair = torch.arange(pairs)
    real, imaginary = (
        (2 * pair, 2 * pair + 1) if call["rotary_interleaved"] else (pair, pair + pairs)
    )
    x, y, result = tokens[..., real].float(), tokens[..., imaginary].float(), tokens.clone()
    result[..., real] = (x * cos - y * sin).to(tokens.dtype)
    result[..., imaginary] = (x * sin + y * cos).to(tokens.dtype)
    return result


def appended(call):
    """The call that reads the same tokens from the cache as this one must leave it."""
    after = {name: x.clone() if name in STORED else x for name, x in call.items()}
    if "k" not in call:
        return after
    spans, starts, ends = spans_of(call), lengths_of(call), lengths_of(call, appending=True)
    after["k"] = call["k"].clone()
    for span, start in zip(spans, starts, strict=True):
        after["k"][span] = turned(call, call["k"][span], start)
    if "v" not in call:
        after |= values_in_keys(after, call["v_cache"].shape[3])
    for side in _appended_sides(call):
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
        for i, (span, start, end) in enumerate(zip(spans, starts, ends, strict=True)):
            page, slot, exists = (x[start:end] for x in rows_of(call, i))
            for tensor, part in zip((values, scale, zero), parts, strict=False):
                if part is not None:
                    tensor[page[exists], slot[exists]] = part[span][: end - start][exists]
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


def _geometry(call, i, span, k_len):
    """Who sees whom in one sequence (1, heads, q, k), and ALiBi's term."""
    q = call["q"][span][None]
    q_len, options = q.shape[1], {name: call.get(name) for name in ("causal", "window")}
    if "alibi_slopes" in call:
        options["alibi_slopes"] = call["alibi_slopes"].expand(len(call["cache_seqlens"]), -1)[i]
    if "tree_mask" in call:
        tree = call["tree_mask"].expand(*call["q"].shape[:-2], -1)[span]
        options["causal"] = q_len > tree.shape[1]
        if not options["causal"]:
            drafts = min(q_len, k_len)
            options["attn_mask"] = torch.ones(q_len, k_len, dtype=torch.bool)
            options["attn_mask"][:, k_len - drafts :] = tree[:, q_len - drafts : q_len]
    seen, alibi = geometry(q, torch.empty(1, k_len), options | _own(call, i, q_len, k_len))
    if "attn_mask" in call:
        seen &= _part(call["attn_mask"], i, q_len, k_len)
    return seen, alibi


def _part(x, i, q_len, k_len):
    return x[min(i, len(x) - 1), None, :, :q_len, :k_len]


def _own(call, i, q_len, k_len):
    """The bias and the functions, for one sequence as a batch of one."""

    def placed(function):
        def shifted(*arguments):
            *score, b, h, q_idx, kv_idx = arguments
            return function(*score, b + i, h, (q_idx + k_len - q_len).clamp(min=0), kv_idx)

        return shifted

    own = {name: placed(call[name]) for name in FUNCTIONS if name in call}
    return own | ({"bias": _part(call["bias"], i, q_len, k_len)} if "bias" in call else {})


def _unfused(call, i, span, k, v):
    """One sequence's output and LSE in fp64, and its output in `q`'s precision."""
    q, k_len = call["q"][span], k.shape[1]
    q = turned(call, q, k_len - len(q))[None]
    seen, alibi = _geometry(call, i, span, k_len)
    used = seen[0].any(0).any(0)[:, None, None]
    options = {name: call[name] for name in ("scale", "softcap", "sinks") if name in call}
    options |= _own(call, i, q.shape[1], k_len)
    arguments = q, k.where(used, 0), v.where(used, 0), seen, alibi, None
    exact, lse = formula(*arguments, torch.float64, **options)
    return exact[0], lse[0], formula(*arguments, q.dtype, **options)[0][0]


def check_results(out, lse, call):
    """For a call that appends nothing. Long sequences, whose errors are small, get own bounds."""
    out, lse, q, spans = out.cpu(), lse.cpu(), call["q"], spans_of(call)
    exact, baseline = torch.zeros(2, *q.shape[:-1], call["v_cache"].shape[3], dtype=torch.float64)
    exact_lse = torch.full(q.shape[:-1], -math.inf, dtype=torch.float64)
    for i, (span, (k, v)) in enumerate(zip(spans, sequences(call), strict=True)):
        if k.shape[1] and len(q[span]):
            exact[span], own_lse, baseline[span] = _unfused(call, i, span, k, v)
            exact_lse[span] = own_lse.T
    if "precision" in call:
        return check_bounds((out, lse), (exact, exact_lse.mT), call["precision"])
    capping = 2**-11 * (call.get("softcap") or 0)  # the hardware's tanh is good to 11 bits
    torch.testing.assert_close(lse, exact_lse.mT.float(), rtol=1e-5, atol=1e-4 + capping)
    assert out.dtype == q.dtype
    assert not out[exact_lse == -math.inf].any(), "a query that sees nothing must give 0"
    check_error(out, exact, baseline)
    unmasked = call.get("window") is None and call.get("causal") != "top_left"
    unmasked &= "attn_mask" not in call and "mask_mod" not in call
    for span, length in zip(spans, lengths_of(call), strict=True):
        own = out[span]
        if unmasked and length >= _ENOUGH_KEYS + len(own) and own.numel() >= _ENOUGH_VALUES:
            check_error(own, exact[span], baseline[span])


def check_cache(placed, expected):
    """Bit for bit, and nothing beside it has been written."""
    for name in STORED:
        if name in expected:
            actual = bits(placed[name]).cpu()
            wanted = bits(expected[name]).expand_as(actual)
            if not torch.equal(actual, wanted):
                check_equal(actual, wanted, msg=lambda text, name=name: f"{name}: {text}")
    check_bands(placed)


def check_bands(placed):
    """Nothing has been written beside the caches, their scales and `out`."""
    written = {name: bits(placed[name]) for name in (*STORED, "out") if name in placed}
    k, v = written["k_cache"], written["v_cache"]
    if k.data_ptr() == v.data_ptr():
        del written["v_cache"]
    elif k.untyped_storage().data_ptr() == v.untyped_storage().data_ptr():
        written["k_cache"] = k.as_strided((*k.shape[:3], k.shape[3] + v.shape[3]), k.stride())
        del written["v_cache"]
    for tensor in written.values():
        if tensor.ndim:
            check_guards(tensor)


def run(case, call, device):
    """The output and the LSE, having checked what became of the cache."""
    placed = case.placed(call, device)
    with guarded_allocations() if case.guard else nullcontext():
        results = ck.flash_attention_kvcache(**placed, return_lse=True)
    assert results[0] is placed.get("out", results[0])
    check_cache(placed, appended(call))
    for name in {"cache_seqlens", "q", "k"} & set(call) - {case.out}:
        assert torch.equal(bits(placed[name]).cpu(), bits(call[name])), f"{name} has changed"
    return results


def _check_lookup(case, device):
    """Keys spell their position in ±1, and each query spells one that it can see.

    That is its first or its last one for half of the queries.
    """
    lengths, unseen_nan = tuple(min(end, 2**31 - 1) for end in case.ends), case.unseen_nan
    case = case.having(lengths=lengths, added=0, scale=_LOOKUP_SCALE, unseen_nan=False)
    call = case.draw(integers)
    places = torch.arange(max(max(lengths_of(call)) - 1, 1).bit_length())
    if len(places) > case.dim:
        return

    def spelled(positions):
        return (positions[..., None] >> places & 1) * 2 - 1

    q, keys = call["q"], call["k_cache"]
    scale, zero = (
        call.get(name, torch.tensor(default)).expand(*keys.shape[:3], 1)
        for name, default in (("k_scale", 1), ("k_zero", 0))
    )
    expected = q.new_zeros(*q.shape[:-1], call["v_cache"].shape[3])
    for i, (span, (k, v)) in enumerate(zip(spans_of(call), sequences(call), strict=True)):
        page, slot, _ = (x[: k.shape[1]] for x in rows_of(call, i))
        own, positions = q[span].zero_(), torch.arange(len(page))
        if not (len(page) and len(own)):
            continue
        codes = spelled(positions[:, None]) / scale[page, slot] + zero[page, slot]
        keys[..., -len(places) :][page, slot] = codes.to(keys.dtype)
        seen = _geometry(call, i, span, len(page))[0][0, 0]
        counts = seen.sum(1, keepdim=True)
        ranks = ((2 * torch.rand(own.shape[:2]) - 0.5).clamp(0, 1) * (counts - 1)).round().long()
        wanted = torch.searchsorted(seen.cumsum(1), ranks + 1).clamp(max=len(page) - 1)
        own[..., -len(places) :] = spelled(wanted)
        own.copy_(turned(call, own, len(page) - len(own), sign=-1))
        heads = torch.arange(case.heads) // (case.heads // case.kv_heads)
        expected[span] = v[0, wanted, heads].where(counts[..., None] > 0, 0)
    if unseen_nan:
        fill_unseen(call)
    check_equal(run(case, call, device)[0].cpu(), expected)


def check_case(case, device):
    call = case.draw()
    check_results(*run(case, call, device), appended(call))
    changes_scores = case.softcap or case.alibi or case.sinks or case.bias or case.score_mod
    if not (changes_scores or case.bad_pages or "h" in case.mask):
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
