"""What the GEMM kernels ask of scales, zero points and groups, and what they compute with them."""

import torch

from cute_kernels.gemm.kernels.config import FP8, FP32, PARTS, TF32

HALF = ("float16", "bfloat16")


def aux_of(call):
    """The names in a kernel's last argument."""
    terms = call.epilogue
    names = ["alpha"] * terms.alpha + ["c", "beta"] * bool(terms.c) + ["bias"] * bool(terms.bias)
    return *names, *["offs"] * bool(call.groups), *call.quantization.aux(call.dtypes)


def check_aux(call, a, b, more):
    quantization, (left, right) = call.quantization, call.dtypes
    if a.itemsize == 1:
        assert left == right == "int8" or (left in FP8 and right in FP8)
        assert call.a_k_major and call.b_k_major
    elif a.itemsize == 4:
        assert left == right == TF32 or {left, right} == {FP32, PARTS}
        assert (call.a_k_major and left != FP32) or (call.b_k_major and right != FP32)
    else:
        assert left in HALF and right in (left, "int8", *FP8)
    assert quantization.is_fused(call.dtypes) and (left in FP8 or not quantization.fast_accum)
    assert set(more) == {*quantization.aux(call.dtypes), *["offs"] * bool(call.groups)}
    for name, tensor in more.items():
        assert tensor.device == a.device and not tensor.is_neg()
        assert tensor.dtype == (torch.float32 if name in quantization.given else torch.int32)
        if name == "offs":
            assert tensor.shape == (call.batches,) and a.shape[0] == 1
            continue
        operand = a if name[-1] == "a" else b
        assert operand.itemsize == 1 and tensor.ndim == operand.ndim
        assert all(n in (1, size) for n, size in zip(tensor.shape[:-2], a.shape, strict=False))
        if name.startswith("sums"):
            assert tensor.shape[-2:] == ((call.m, 1) if operand is a else (1, call.n))
            continue
        assert name.startswith("scale") or (operand.dtype == torch.int8 and not call.groups)
        for own, size, kind in zip(
            tensor.shape[-2:], operand.shape[-2:], _kinds(call, name), strict=True
        ):
            assert own == {"one": 1, "each": size, "blocks": -(-size // 128)}[kind]
            assert (own == 1) == (kind == "one")


def _kinds(call, name):
    granularity = call.quantization.given[name]
    return (
        (granularity.across, granularity.along)
        if name[-1] == "a"
        else (granularity.along, granularity.across)
    )


def _factor(call, name, more, default):
    """Read by its `Granularity`, as a kernel does, and broadcastable to its operand."""
    if name not in more:
        return default
    factor, sizes = more[name], (call.m, call.k) if name[-1] == "a" else (call.k, call.n)
    for dim, size, kind in zip((-2, -1), sizes, _kinds(call, name), strict=True):
        if kind == "blocks":
            factor = factor.index_select(dim, torch.arange(size) // 128)
    return factor


def _decoded(call, a, b, more):
    """Two fp32 factors, and the scale of their product."""
    scale_a, scale_b = (_factor(call, f"scale_{side}", more, 1.0) for side in "ab")
    if a.itemsize == 1:
        return a.float() * scale_a, b.float() * scale_b, 1.0
    centred, granularity = b.float() - _factor(call, "zero_b", more, 0.0), call.quantization.scale_b
    inside, after = (scale_b, 1.0) if granularity and granularity.along != "one" else (1.0, scale_b)
    return a.float(), (centred * inside).to(a.dtype).float(), after


def product(call, a, b, more):
    """In fp32."""
    if a.dtype == torch.int8 and not call.quantization.staged(call.dtypes, (1, 1, 1)):
        zero_a, zero_b = (
            _factor(call, f"zero_{side}", more, torch.zeros(())).long() for side in "ab"
        )
        sums = (a.double() @ b.double()).long() + call.k * zero_a * zero_b
        sums = sums - zero_a * more.get("sums_b", 0) - zero_b * more.get("sums_a", 0)
        scale_a, scale_b = (_factor(call, f"scale_{side}", more, 1.0) for side in "ab")
        return sums.int().float() * scale_a * scale_b
    left, right, scale = _decoded(call, a, b, more)
    return left.contiguous() @ right.contiguous() * scale


def write_groups(call, a, b, out, bias, more):
    by_rows, start = call.groups == "rows", 0
    assert by_rows or call.groups == "depth"
    assert call.batches == 1 or a.stride(1) == (out if by_rows else b).stride(1) == 0
    left, right, scale = _decoded(call, a, b, more)
    left, right = left[0], (right * scale)[0]
    biases = (torch.zeros(()) if bias is None else bias.float()).expand(call.batches, call.n)
    for g, end in enumerate(more["offs"].clamp(0, call.m if by_rows else call.k).tolist()):
        part, start = slice(start, end), end
        if by_rows:
            out[0, g, part] = left[g, part] @ right[g] + biases[g]
        else:
            out[0, g] = left[g, :, part] @ right[g, part] + biases[g]
    if by_rows:
        out[0, 0, start:] = 0
