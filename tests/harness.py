"""Cases, inputs and checks that make a kernel's faults visible.

Every tensor lies in a buffer of NaN, with gaps between its rows: a stray read poisons the result,
and a stray or missing write is found. The largest error against fp64 may be twice PyTorch's own at
the same precision. Each case also runs on small integers, where the answer is exact.
"""

import math
from dataclasses import dataclass

import pytest
import torch

import cute_kernels as ck

DEVICES = {
    "cpu": "the reference",
    "mock": "the planner, with `mock_kernels` behind it",
    "native": "the GPU's own kernels (227 KiB on Hopper)",
    "sm_80": "the mma.sync kernels within 163 KiB",
    "sm_86": "the mma.sync kernels within 99 KiB",
}
BUDGETS = {"native": "sm_90", "sm_80": "sm_80", "sm_86": "sm_86"}  # names in `TARGETS`

GUARD = 4096  # elements before and after a tensor
_BITS = {2: torch.int16, 4: torch.int32}  # -1 is a NaN in every float type, and none a GPU makes


def param(device, *values, id=None):
    """A test parameter that starts with a name from `DEVICES`."""
    return pytest.param(device, *values, id=id, marks=[pytest.mark.gpu] * (device in BUDGETS))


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
    stride = 8 * (math.ceil(shape[innermost] / 8) + gap)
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


# Attention.

ORDERS = {"bshd": (0, 1, 2, 3), "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)}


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

    def draw(self, values, device):
        kv = (self.batch, self.k_len, self.kv_heads or self.heads)
        q = (self.batch, self.q_len, self.heads, self.dim)
        shapes = q, (*kv, self.dim), (*kv, self.v_dim or self.dim)
        return [values(*shape, dtype=self.dtype, device=device) for shape in shapes]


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
            _check_lookup(case, device)
    except AssertionError as error:
        raise AssertionError(f"{case}: {error}") from None


def _attend(case, q, k, v, **options):
    q, k, v = (place(t, ORDERS[case.order], case.guard) for t in (q, k, v))
    rows = math.prod(q.shape[:3])
    poison_free_memory(q.device, rows * v.shape[3] * v.itemsize, rows * 4)
    return ck.flash_attention(q, k, v, causal=case.causal, **options)


def _check_lookup(case, device):
    """Attention on integers: keys spell their index in ±1, and each query spells one it can see.

    Every other weight underflows, so the output is exactly that row of V.
    """
    q, k, v = case.draw(integers, "cpu")
    counts = visible_keys(case.q_len, case.k_len, case.causal)[:, None]
    wanted = torch.randint(2**30, q.shape[:3]) % counts.clamp(min=1)
    bits = torch.arange(max(case.k_len - 1, 1).bit_length())
    q.zero_()[..., -len(bits) :] = (wanted[..., None] >> bits & 1) * 2 - 1
    k[..., -len(bits) :] = (torch.arange(case.k_len)[:, None, None] >> bits & 1) * 2 - 1
    rows = wanted[..., None].expand(-1, -1, -1, v.shape[3])
    expected = v.repeat_interleave(case.heads // v.shape[2], dim=2).gather(1, rows)
    out = _attend(case, q.to(device), k.to(device), v.to(device), scale=64)
    check_equal(out.cpu(), expected.where(counts[..., None] > 0, 0))
