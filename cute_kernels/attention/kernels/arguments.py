"""What attention's launchers take alike, and the fake tensors that stand for it in a compile."""

from typing import Any

from cutlass import Float32, Int32, cute

from cute_kernels.attention.kernels.params import Features, Window
from cute_kernels.device import gmem

EXTRA_TENSORS = {
    "cu_seqlens_q": ("int32", 1),
    "cu_seqlens_k": ("int32", 1),
    "q_valid": ("uint8", 2),
    "kv_valid": ("uint8", 2),
    "segment_ids": ("int32", 2),
    "mask_bits": ("int32", 5),
    "mask_cells": ("uint8", 4),
    "alibi_slopes": ("float32", 2),
    "sinks": ("float32", 1),
    "seed": ("int64", 1),
    "block_lists": ("int32", 4),
    "counter": ("int32", 1),
}


def fake_extras(features: Features) -> tuple[Any, ...] | None:
    def fake(name: str) -> Any:
        if name in ("softcap", "dropout_p"):
            return Float32(0.0)
        dtype, rank = (features.bias_dtype, 4) if name == "bias" else EXTRA_TENSORS[name]
        return gmem.fake_tensor(dtype, rank, align=gmem.DTYPES[dtype].width // 8)

    return tuple(map(fake, features.names)) or None


def fake_window() -> tuple[Int32, ...]:
    return tuple(Int32(0) for _ in Window._fields)


def fake_numbers(features: Features) -> tuple[Any, ...]:
    """What follows the tensors in a call: scale, window, SM count and extras."""
    return Float32(0.0), fake_window(), Int32(0), fake_extras(features)


def per_head(tensor: cute.Tensor) -> cute.Tensor:
    """(seq, dim, heads, batch) from (batch, seq, heads, dim)."""
    return gmem.matrices(tensor, (1, 3, 2, 0))
