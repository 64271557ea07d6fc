"""What attention's launchers take alike, and the fake tensors that stand for it in a compile."""

from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.attention.kernels.params import OPTIONS, Features, Option, Window
from cute_kernels.device import gmem


def fake_aux(features: Features) -> tuple[Any, ...] | None:
    def fake(option: Option) -> Any:
        if not option.dtype:
            return Float32(0.0)
        dtype = features.bias_dtype if option.dtype == "any" else option.dtype
        return gmem.fake_tensor(dtype, len(option.dims), align=gmem.DTYPES[dtype].width // 8)

    return tuple(fake(OPTIONS[name]) for name in features.names) or None


def fake_window() -> tuple[Int32, ...]:
    return tuple(Int32(0) for _ in Window._fields)


def fake_numbers(features: Features) -> tuple[Any, ...]:
    """What follows the tensors in a call: scale, window, SM count and options."""
    return Float32(0.0), fake_window(), Int32(0), fake_aux(features)


def per_head(tensor: cute.Tensor) -> cute.Tensor:
    """(seq, dim, heads, batch) from (batch, seq, heads, dim)."""
    return gmem.matrices(tensor, (1, 3, 2, 0))
