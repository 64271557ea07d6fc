"""Cases, inputs and checks that make a kernel's faults visible.

Every tensor lies in a buffer of NaN, with gaps between its rows: a stray read poisons the result,
and a stray or missing write is found. The largest error against fp64 may be twice PyTorch's own at
the same precision. Each case also runs on small integers, where the answer is exact.
"""

import math
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional

import cute_kernels as ck
from cute_kernels.runtime.gpu import current_gpu

DEVICES = {
    "cpu": "the reference",
    "mock": "the planner, with `mock_kernels` behind it",
    "native": "the GPU's own kernels (227 KiB on Hopper)",
    "sm_80": "the mma.sync kernels within 163 KiB",
    "sm_86": "the mma.sync kernels within 99 KiB",
}
BUDGETS = {"native": "sm_90", "sm_80": "sm_80", "sm_86": "sm_86"}  # names in `TARGETS`
ON_REQUEST = {"sm_89": "the mma.sync kernels with fp8 instructions, within 99 KiB"}

GUARD = 4096  # elements before and after a tensor
# -1 is a NaN in every float type, and none that a GPU makes.
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}


def param(device, *values, id=None):
    """A test parameter that starts with a name from `DEVICES` or `ON_REQUEST`."""
    needs_gpu = device in BUDGETS | ON_REQUEST
    return pytest.param(device, *values, id=id, marks=[pytest.mark.gpu] * needs_gpu)


def on(*devices):
    """Decorator: give the `device` fixture these names only."""
    return pytest.mark.parametrize("device", [param(name) for name in devices], indirect=True)


# Inputs. They are drawn on the CPU, so that every device sees the same values.


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device="cpu").to(dtype).to(device)


def integers(*shape, device, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, device="cpu").to(dtype).to(device)


def blank(shape, dtype, device, order=None, guard=GUARD, shift=0):
    """A tensor of NaN with aligned rows; `order` lists its dimensions from the outermost.

    With `guard=0` there are no gaps to spare, and the allocation ends at the last element.
    """
    innermost, *outer = reversed(order or range(len(shape)))
    gap = 1 if guard else 0
    strides = [1] * len(shape)
    unit = max(8, 16 // dtype.itemsize)
    stride = unit * (math.ceil(shape[innermost] / unit) + gap)
    for dim in outer:
        strides[dim] = stride
        stride *= shape[dim] + gap
    span = 1 + sum(max(size - 1, 0) * step for size, step in zip(shape, strides, strict=True))
    bits = torch.full((span + 2 * guard + shift,), -1, dtype=_BITS[dtype.itemsize], device=device)
    return bits.view(dtype).as_strided(shape, strides, guard + shift)


def place(values, order=None, guard=GUARD, shift=0):
    """A copy of `values` inside a `blank`."""
    return blank(values.shape, values.dtype, values.device, order, guard, shift).copy_(values)


def poison_free_memory(device, *sizes):
    """Leave NaN in the blocks that the allocator will hand out next for these byte counts."""
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size in sizes]
    blocks.clear()


# The values of a (batch, seq, heads, dim) tensor, or some of them, as users may hold them.
VIEWS = {
    "one element in": lambda x: place(x, shift=1),
    "odd pitch": lambda x: torch.cat([x, x[..., :1]], dim=3)[..., :-1],
    "no unit stride": lambda x: x.repeat_interleave(2, dim=3)[..., ::2],
    "dim outermost": lambda x: place(x, (3, 0, 1, 2)),
    "unbound": lambda x: torch.stack([x, x, x], dim=2).unbind(2)[1],
    "heads first": lambda x: place(x, ORDERS["bhsd"]),
    "broadcast batch": lambda x: x[:1].expand_as(x),
    "broadcast seq": lambda x: x[:, :1].expand_as(x),
    "broadcast heads": lambda x: x[:, :, :1].expand_as(x),
    "negative bit": torch._neg_view,
}


def clean(view):
    """A contiguous, aligned copy."""
    return torch.empty(view.shape, dtype=view.dtype, device=view.device).copy_(view)


@contextmanager
def fp32_precision(name):
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def wait_for_autograd(device):
    """A device's autograd thread lets go of a backward's results only after it has returned."""
    with torch.enable_grad():
        torch.ones((), device=device, requires_grad=True).exp().backward()


# Checks.


def check_guards(tensor):
    """Nothing but the elements of this view of a `blank` has been written."""
    bits = torch.empty(0, dtype=_BITS[tensor.itemsize], device=tensor.device)
    bits = bits.set_(tensor.untyped_storage()).clone()
    bits.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).fill_(-1)
    stray = (bits != -1).nonzero().flatten() - tensor.storage_offset()
    assert not len(stray), f"{len(stray)} writes outside the output, at {stray[:8].tolist()}"


def check_equal(actual, expected, **options):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, **options)


def check_error(actual, exact, baseline, floor=0.0):
    """The largest error is at most twice the baseline's, or `floor`."""
    assert actual.shape == exact.shape
    if exact.numel():
        allowed = max(2 * (baseline.double() - exact).abs().max().item(), floor)
        torch.testing.assert_close(actual.double(), exact, rtol=0, atol=allowed)


def check_exact_product(actual, a, b):
    """`actual` is `a @ b` rounded once. The inputs are `integers`, so no sum rounds."""
    check_equal(actual, (a.double() @ b.double()).to(actual.dtype))


def check_product(actual, a, b):
    floor = 0.0
    if actual.dtype == torch.float32:
        # With no final rounding, the error depends on the order of the sum alone, and PyTorch's
        # can be 0 by luck. This is the usual bound for any order: sqrt(K) u |a| |b|.
        floor = a.shape[-1] ** 0.5 * 2**-24 * (a.double().abs() @ b.double().abs()).max().item()
    left, right = (t.to(actual.dtype).contiguous() for t in (a, b))
    check_error(actual, a.double() @ b.double(), left @ right, floor)


# GEMM.


@dataclass(frozen=True)
class MatmulCase:
    m: int
    n: int
    k: int
    layout: str = "nt"  # of a and b: "n" is row-major, "t" transposed; "nt" is `x @ w.T`
    dtype: torch.dtype = torch.bfloat16
    out_dtype: torch.dtype | None = None
    batch: tuple[int, ...] = ()
    bshd: bool = False  # the last batch dimension lies between rows and columns, as heads do
    out_layout: str = "n"
    guard: int = GUARD

    def order(self, layout):
        *batch, rows, columns = range(len(self.batch) + 2)
        outer, inner = (rows, columns) if layout == "n" else (columns, rows)
        return (*batch[:-1], outer, batch[-1], inner) if self.bshd else (*batch, outer, inner)


def matmul(a, b, out):
    ck.matmul(a, b, out=out)


def check_matmul(fn, case, device="cuda"):
    """`fn(a, b, out)` writes `a @ b`. All three have aligned pointers and pitches."""
    torch.manual_seed(0)
    for draw, check in (integers, check_exact_product), (normal, check_product):
        a = draw(*case.batch, case.m, case.k, dtype=case.dtype, device=device)
        b = draw(*case.batch, case.k, case.n, dtype=case.dtype, device=device)
        shape, dtype = (*case.batch, case.m, case.n), case.out_dtype or case.dtype
        out = blank(shape, dtype, device, case.order(case.out_layout), case.guard)
        left = place(a, case.order(case.layout[0]), case.guard)
        right = place(b, case.order(case.layout[1]), case.guard)
        poison_free_memory(device, a.nbytes, b.nbytes, out.nbytes)
        fn(left, right, out)
        try:
            check(out, a, b)
            check_guards(out)
        except AssertionError as error:
            raise AssertionError(f"{case}, {draw.__name__} inputs: {error}") from None


ACTIVATIONS = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "swiglu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu": lambda x: functional.gelu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
}


def unfused_matmul(dtype, a, b, *, bias=None, activation=None, alpha=1.0, c=None, beta=1.0):
    """`ck.matmul` as a model would spell it, every step in `dtype`."""
    result = alpha * (clean(a.to(dtype)) @ clean(b.to(dtype)))
    if c is not None and beta != 0:
        result = result + beta * c.to(dtype)
    if bias is not None:
        result = result + bias.to(dtype)
    return ACTIVATIONS[activation](result) if activation else result


def check_fused(actual, a, b, *, exact=False, **epilogue):
    """`exact` is for `integers` and factors that are powers of two, which round only at the end.

    The usual bound then remains for the activations that are not piecewise linear.
    """
    expected = unfused_matmul(torch.float64, a, b, **epilogue)
    if exact and epilogue.get("activation") in (None, "relu"):
        check_equal(actual, expected.to(actual.dtype))
    else:
        check_error(actual, expected, unfused_matmul(actual.dtype, a, b, **epilogue))


def operands(draw, m, n, k, device, dtype=torch.bfloat16):
    """`x` and `w.T`, scaled by a power of two so that their product is where activations bend."""
    scale = 2.0 ** -(k.bit_length() // 2 + 2 * (draw is integers))
    x, weight = (draw(rows, k, device=device, dtype=dtype) for rows in (m, n))
    return place(x * scale), place(weight).T


# Quantized GEMM.

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


class Quantized(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor | None = None
    zero: torch.Tensor | None = None

    def real(self):
        """`scale * (values - zero)` in fp64."""
        result = self.values.double()
        if self.zero is not None:
            result = result - self._per_element(self.zero)
        return result if self.scale is None else result * self._per_element(self.scale)

    def _per_element(self, factor):
        factor = factor.double()
        for dim, (own, size) in enumerate(zip(factor.shape, self.values.shape, strict=False)):
            if own not in (1, size):
                factor = factor.index_select(dim, torch.arange(size, device=factor.device) // 128)
        return factor


def quantized(draw, shape, dtype, device, scale=None, zero=None):
    """`scale` and `zero` give the block that shares one, as `ck.quantize` does, or () for 0-d.

    With `integers` the scales are powers of two. Otherwise int8 takes its whole range.
    """

    def counts(block):
        sizes = zip(shape[-2:], block, strict=False)
        return block and (*shape[:-2], *(math.ceil(n / size) if size else 1 for n, size in sizes))

    def values(shape, dtype):
        wide = dtype == torch.int8 and draw is normal
        drawn = torch.randint(-128, 128, shape) if wide else draw(*shape, device="cpu", dtype=dtype)
        return drawn.to(dtype).to(device)

    if scale is not None and draw is integers:
        scale = (2.0 ** torch.randint(-2, 2, counts(scale))).to(device)
    elif scale is not None:
        scale = ((0.5 + torch.rand(counts(scale))) / (64 if dtype == torch.int8 else 1)).to(device)
    return Quantized(
        values(shape, dtype), scale, None if zero is None else values(counts(zero), dtype)
    )


def scaled_matmul(a, b, **options):
    return ck.scaled_matmul(
        a.values, b.values, a.scale, b.scale, zero_a=a.zero, zero_b=b.zero, **options
    )


def check_scaled(actual, a, b, *, exact=False, rounds=False, bias=None, activation=None):
    """`actual` is the product of two `Quantized`; see `check_real_product` for the rest."""
    dtypes = a.values.dtype, b.values.dtype
    check_real_product(actual, a.real(), b.real(), dtypes, exact, rounds, bias, activation)


def check_real_product(actual, a, b, dtypes, exact, rounds=False, bias=None, activation=None):
    """`a` and `b` are what operands of `dtypes` stand for, in fp64.

    The baseline multiplies them in fp32. With `rounds`, it rounds them to 16 bits first.
    """

    def finish(product):
        product = product if bias is None else product + bias.to(product.dtype)
        return ACTIVATIONS[activation](product) if activation else product

    expected = finish(a @ b)
    if exact and activation in (None, "relu"):
        return check_equal(actual, expected.to(actual.dtype))
    half = dtypes[0] if dtypes[0].itemsize == 2 else torch.bfloat16
    left, right = (x.to(half if rounds else torch.float32).float() for x in (a, b))
    # The bound of `check_product`, and a rounding for each scale.
    relative = (a.shape[-1] ** 0.5 + 2) * 2**-24
    if dtypes[0] in (E4M3, E5M2) and a.is_cuda and current_gpu(a.device.index).fp8_cores:
        relative = 2**-11  # four instructions to a run of 128, each of which keeps 13 or 14 bits
    floor = relative * (a.abs() @ b.abs()).max().item() if expected.numel() else 0.0
    check_error(actual, expected, finish((left @ right).to(actual.dtype)), floor)


@dataclass(frozen=True)
class ScaledCase(MatmulCase):
    """`dtype` is a's. Scales and zero points are blocks, as `quantized` takes them."""

    b_dtype: torch.dtype | None = None
    scale_a: tuple | None = None
    scale_b: tuple | None = None
    zero_a: tuple | None = None
    zero_b: tuple | None = None
    bias: bool = False
    activation: str | None = None
    fast_accum: bool = False
    rounds: bool = False  # scaled values are rounded to 16 bits
    bshd_out: bool = False  # even if the inputs are not

    def draw(self, values, device):
        a = (*self.batch, self.m, self.k), self.dtype, device, self.scale_a, self.zero_a
        b_dtype = self.b_dtype or self.dtype
        b = (*self.batch, self.k, self.n), b_dtype, device, self.scale_b, self.zero_b
        return quantized(values, *a), quantized(values, *b)

    def placed(self, operand, layout):
        """Scales lie by columns and zero points by rows."""
        return Quantized(
            *(
                x if x is None or not x.ndim else place(x, self.order(own), self.guard)
                for x, own in zip(operand, (layout, "t", "n"), strict=True)
            )
        )


def check_scaled_matmul(case, device="cuda", fn=scaled_matmul):
    torch.manual_seed(0)
    order = replace(case, bshd=case.bshd or case.bshd_out).order(case.out_layout)
    for draw in integers, normal:
        a, b = case.draw(draw, device)
        bias = place(draw(case.n, device=device), guard=case.guard) if case.bias else None
        shape, dtype = (*case.batch, case.m, case.n), case.out_dtype or torch.bfloat16
        out = blank(shape, dtype, device, order, case.guard)
        epilogue = {"bias": bias, "activation": case.activation}
        placed = list(map(case.placed, (a, b), case.layout))
        poison_free_memory(device, a.values.nbytes, b.values.nbytes, out.nbytes)
        fn(*placed, out=out, fast_accum=case.fast_accum, **epilogue)
        try:
            check_scaled(out, a, b, exact=draw is integers, rounds=case.rounds, **epilogue)
            check_guards(out)
        except AssertionError as error:
            raise AssertionError(f"{case}, {draw.__name__} inputs: {error}") from None


# Attention.

ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}
_LOOKUP_SCALE = 64


@dataclass(frozen=True)
class AttentionCase:
    q_len: int
    k_len: int
    dim: int = 64
    v_dim: int | None = None
    causal: bool | str = False
    scale: float | None = None
    batch: int = 2
    heads: int = 2
    kv_heads: int | None = None
    dtype: torch.dtype = torch.bfloat16
    order: str = "bshd"
    guard: int = GUARD
    deterministic: bool = False

    def draw(self, values, device):
        kv = (self.batch, self.k_len, self.kv_heads or self.heads)
        q = (self.batch, self.q_len, self.heads, self.dim)
        shapes = q, (*kv, self.dim), (*kv, self.v_dim or self.dim)
        return [values(*shape, dtype=self.dtype, device=device) for shape in shapes]

    def with_enough_values(self):
        """More batches of a tiny problem: the ratio of two largest errors among few is luck."""
        return replace(self, batch=max(self.batch, 32 // min(self.q_len, self.k_len, self.dim)))

    def draw_incoming(self, values, device):
        """Gradients for the output and the LSE."""
        shape = self.batch, self.q_len, self.heads, self.v_dim or self.dim
        dout = values(*shape, dtype=self.dtype, device=device)
        return dout, values(self.batch, self.heads, self.q_len, dtype=torch.float32, device=device)


def visible_keys(q_len, k_len, causal):
    """How many keys, counted from the first, each query sees."""
    if not causal:
        return torch.full((q_len,), k_len)
    first = 1 if causal == "top_left" else k_len - q_len + 1
    return (first + torch.arange(q_len)).clamp(0, k_len)


def unfused_attention(q, k, v, causal=False, scale=None):
    """The output and LSE as a model would spell them, in the inputs' precision."""
    counts = visible_keys(q.shape[1], k.shape[1], causal).to(q.device)[:, None]
    visible = torch.arange(k.shape[1], device=q.device) < counts
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], dim=2) for t in (k, v))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) * scale).where(visible, -math.inf)
    weights = scores.softmax(3).where(counts > 0, 0)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), scores.logsumexp(3)


def check_attention_result(out, lse, q, k, v, causal=False, scale=None):
    exact, exact_lse = unfused_attention(q.double(), k.double(), v.double(), causal, scale)
    assert out.dtype == q.dtype
    check_error(out, exact, unfused_attention(q, k, v, causal, scale)[0])
    assert not out[exact_lse.mT == -math.inf].any(), "a query that sees nothing must give 0"
    if lse is not None:
        torch.testing.assert_close(lse, exact_lse.float(), rtol=1e-5, atol=1e-4)


def check_attention(case, device="cuda"):
    torch.manual_seed(0)
    try:
        q, k, v = case.draw(normal, device)
        out, lse = _attend(case, q, k, v, scale=case.scale, return_lse=True)
        check_attention_result(out, lse, q, k, v, case.causal, case.scale)
        if case.k_len <= 2**case.dim:
            check_lookup(case, device)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


def _attend(case, q, k, v, **options):
    q, k, v = (place(t, ORDERS[case.order], case.guard) for t in (q, k, v))
    rows = math.prod(q.shape[:3])
    poison_free_memory(q.device, rows * v.shape[3] * v.itemsize, rows * 4)
    return ck.flash_attention(q, k, v, causal=case.causal, **options)


def _lookup_inputs(case):
    """Attention on integers: keys spell their index in ±1, and each query spells one it can see.

    At `_LOOKUP_SCALE` every other weight underflows. Returns q, k, v and the keys looked up.
    """
    q, k, v = case.draw(integers, "cpu")
    counts = visible_keys(case.q_len, case.k_len, case.causal)[:, None]
    wanted = torch.randint(2**30, q.shape[:3]) % counts.clamp(min=1)
    bits = torch.arange(max(case.k_len - 1, 1).bit_length())
    q.zero_()[..., -len(bits) :] = (wanted[..., None] >> bits & 1) * 2 - 1
    k[..., -len(bits) :] = (torch.arange(case.k_len)[:, None, None] >> bits & 1) * 2 - 1
    return q, k, v, wanted


def check_lookup(case, device, **options):
    """The output is exactly the row of V that was looked up."""
    q, k, v, wanted = _lookup_inputs(case)
    rows = wanted[..., None].expand(-1, -1, -1, v.shape[3])
    expected = v.repeat_interleave(case.heads // v.shape[2], dim=2).gather(1, rows)
    out = _attend(case, q.to(device), k.to(device), v.to(device), scale=_LOOKUP_SCALE, **options)
    sees = visible_keys(case.q_len, case.k_len, case.causal)[:, None, None] > 0
    check_equal(out.cpu(), expected.where(sees, 0))


# Attention's gradients.


def gradients(fn, inputs, incoming):
    """Of `fn(*inputs)`, whose results get the `incoming` gradients, or none for a None."""
    leaves = [t.detach().requires_grad_() for t in inputs]
    pairs = [pair for pair in zip(fn(*leaves), incoming, strict=True) if pair[1] is not None]
    outputs, given = zip(*pairs, strict=True)
    return torch.autograd.grad(outputs, leaves, given, materialize_grads=True)


def attention_gradients(q, k, v, dout, dlse=None, **options):
    attend = partial(ck.flash_attention, return_lse=True, **options)
    return gradients(attend, (q, k, v), (dout, dlse))


def _unfused_gradients(dtype, q, k, v, dout, dlse, causal, scale):
    *inputs, dout, dlse = (t if t is None else t.to(dtype) for t in (q, k, v, dout, dlse))
    return gradients(partial(unfused_attention, causal=causal, scale=scale), inputs, (dout, dlse))


def check_gradients_result(actual, q, k, v, dout, dlse=None, causal=False, scale=None):
    exact, baseline = (
        _unfused_gradients(dtype, q, k, v, dout, dlse, causal, scale)
        for dtype in (torch.float64, q.dtype)
    )
    floors = [cancellation_floor(q, k, v, dout, scale)] * 2 + [0.0]
    for name, *gradient, floor in zip("qkv", actual, exact, baseline, floors, strict=True):
        assert gradient[0].dtype == q.dtype
        try:
            check_error(*gradient, floor)
        except AssertionError as error:
            raise AssertionError(f"d{name}: {error}") from None
    counts = visible_keys(q.shape[1], k.shape[1], causal)
    assert not actual[0][:, counts.to(q.device) == 0].any(), "a query that sees nothing has dQ 0"
    assert not any(t[:, counts.max() :].any() for t in actual[1:]), "an unseen key has dK, dV 0"


def cancellation_floor(q, k, v, dout, scale):
    """With one key, dQ and dK are 0: dout·v less dout·out, which is the same product.

    PyTorch subtracts one number from itself. A fused kernel sums the two in different orders, each
    within sqrt(dim) u |dout| |v|, and dK adds up such differences from a whole group's queries.
    """
    if dout is None:
        return 0.0
    terms = v.shape[3] * q.shape[1] * q.shape[2] // k.shape[2]
    lengths = math.prod(t.float().norm(dim=3).max().item() for t in (dout, v))
    scale = q.shape[3] ** -0.5 if scale is None else abs(scale)
    return terms**0.5 * 2**-24 * lengths * scale * max(q.abs().max().item(), k.abs().max().item())


def check_gradients(case, device="cuda"):
    """On normal inputs through the output alone, then on a lookup through the LSE as well."""
    torch.manual_seed(0)
    try:
        q, k, v = case.draw(normal, device)
        dout, _ = case.draw_incoming(normal, device)
        actual = _differentiate(case, q, k, v, dout, None, case.scale)
        check_gradients_result(actual, q, k, v, dout, None, case.causal, case.scale)
        if case.k_len <= 2**case.dim:
            _check_lookup_gradients(case, device)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


def _differentiate(case, q, k, v, dout, dlse, scale):
    *inputs, dout = (place(t, ORDERS[case.order], case.guard) for t in (q, k, v, dout))

    def attend(q, k, v):
        options = {"causal": case.causal, "scale": scale, "deterministic": case.deterministic}
        results = ck.flash_attention(q, k, v, return_lse=True, **options)
        # Enough for the gradients and any workspace, which the allocator cuts from larger blocks.
        poison_free_memory(q.device, *[t.nbytes for t in (q, k, v)] * 2, 4 * q.nbytes, 2**19)
        return results

    return gradients(attend, inputs, (dout, dlse))


def _check_lookup_gradients(case, device):
    """Every weight is 0 or 1, so the gradients are sums of small integers."""
    inputs = [t.to(device) for t in _lookup_inputs(case)[:3]]
    inputs += [t.clamp(-1, 1) for t in case.draw_incoming(integers, device)]
    exact = _unfused_gradients(torch.float64, *inputs, case.causal, _LOOKUP_SCALE)
    check_equal(_differentiate(case, *inputs, _LOOKUP_SCALE), [t.to(case.dtype) for t in exact])
