"""What attention with a `precision` rounds to 8 bits."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

E4M3 = torch.float8_e4m3fn
_PRECISIONS = {torch.int8: "int8", E4M3: "fp8"}


class Rounding(NamedTuple):
    precision: str
    given: str  # those of "qkv" that came in 8 bits, and stay as they are


def precision_of(precision: Any, q: Tensor, k: Tensor) -> Any:
    """8-bit queries or keys imply it."""
    implied = _PRECISIONS.get(q.dtype) or _PRECISIONS.get(k.dtype)
    return implied if precision is None else precision


def out_dtype_of(out_dtype: Any, *inputs: Tensor) -> Any:
    wide = [x.dtype for x in inputs if x.itemsize > 1]
    return out_dtype or (wide[0] if wide else torch.bfloat16)


def scaled(
    inputs: Sequence[Tensor], scales: Sequence[Any], precision: str
) -> tuple[list[Tensor], Rounding]:
    """What q, k and v stand for, in at least fp32."""
    given = "".join([name for name, x in zip("qkv", inputs, strict=True) if x.itemsize == 1])
    if inputs[2].dtype != E4M3 or (scales[2] is not None and scales[2].shape[-3:-2] > (1,)):
        given = given.replace("v", "")
    wide = torch.promote_types(out_dtype_of(None, *inputs), torch.float32)
    pairs = zip(inputs, scales, strict=True)
    values = [x.to(wide) * (1 if scale is None else scale) for x, scale in pairs]
    return values, Rounding(precision, given)


def rounds_on_cache(precision: Any, k_cache: Tensor, v_cache: Tensor, indices: Any) -> bool:
    is_narrow = k_cache.dtype in _PRECISIONS and max(k_cache.shape[3], v_cache.shape[3]) <= 256
    return precision is not None and is_narrow and indices is None


def varies(scale: Tensor | None) -> bool:
    """Whether a cache's scale differs among the tokens of a head."""
    sizes = [] if scale is None else zip(scale.shape[:-2], scale.stride()[:-2], strict=True)
    return any(size > 1 and stride != 0 for size, stride in sizes)


def cached_rounding(k_cache: Tensor, v_scale: Tensor | None) -> Rounding:
    keeps_values = k_cache.dtype == E4M3 and not varies(v_scale)
    return Rounding(_PRECISIONS[k_cache.dtype], "k" + "v" * keeps_values)


def rounded_products(q: Tensor, k: Tensor, valid: Tensor | None, rounding: Rounding) -> Tensor:
    """`q @ k.mT` for (batch, heads, seq, dim). The keys that are not `valid` are zeros."""
    if 0 in k.shape[2:]:
        return q @ k.mT
    if "k" in rounding.given:
        return (q if "q" in rounding.given else _rounded(q, _largest(q, 3), rounding)) @ k.mT
    real = torch.ones_like(k[..., :1]) if valid is None else valid.bool()[:, None, :, None].to(k)
    centre = k.sum(2, keepdim=True) / real.sum(2, keepdim=True).clamp(min=1)
    k = (k - centre) * real
    ranges = _largest(k, 2)
    widest, shift = _largest(ranges, 3), q @ centre.mT
    if "q" in rounding.given:
        return q @ _rounded(k, widest, rounding).mT + shift
    steps = ranges.sqrt() * widest.sqrt()
    q = _rounded(q * steps, _largest(q * steps, 3), rounding)
    return q @ _rounded(k / steps, k.new_ones(()), rounding).mT + shift


def rounded_output(weights: Tensor, v: Tensor, rounding: Rounding) -> Tensor:
    """`weights @ v` in e4m3, where a row's largest weight counts as 64."""
    if 0 in v.shape[2:]:
        return weights @ v
    if "v" not in rounding.given:
        unit = (_largest(_largest(v, 2), 3) / 448).log2().ceil().exp2()
        v = (v / unit).to(E4M3).to(v) * unit
    unit = _largest(weights, 3) / 64
    return (weights / unit).to(E4M3).to(v) * unit @ v


def _largest(x: Tensor, dim: int) -> Tensor:
    return x.abs().amax(dim, keepdim=True).clamp(min=1e-30)


def _rounded(x: Tensor, largest: Tensor, rounding: Rounding) -> Tensor:
    if rounding.precision == "int8":
        return (x / largest * 127).round() * (largest / 127)
    return (x / largest * 448).clamp(-448, 448).to(E4M3).to(x) * (largest / 448)
