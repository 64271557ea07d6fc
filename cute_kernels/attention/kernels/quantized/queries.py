"""A query's codes. The four threads of a quad share its elements."""

from collections.abc import Sequence
from functools import reduce

from cutlass import Float32, Int32, cute

from cute_kernels.attention.kernels.quantized.config import CODES, E4M3, LARGEST
from cute_kernels.attention.kernels.quantized.steps import larger
from cute_kernels.device.integers import select
from cute_kernels.gemm.blocks.fragments import over_quad
from cute_kernels.gemm.blocks.quantize import codes

TINY = 1e-35  # below this, a step has no reciprocal


def reciprocal(step: Float32) -> Float32:
    return select(step > TINY, cute.arch.rcp_approx(step), Float32(0.0))


def scaling(precision: str, values: Sequence[Float32]) -> tuple[Float32, Float32]:
    """What a code stands for, and its reciprocal."""
    top = over_quad(larger, reduce(larger, map(cute.math.absf, values)))
    factor = top * (1 / LARGEST[CODES[precision]])
    return factor, reciprocal(factor)


def packed(precision: str, four: Sequence[Float32]) -> Int32:
    """Also for keys."""
    if precision == "fp8":
        return codes.pack_fp8(E4M3, four, True)
    return codes.pack_int8(list(map(codes.nearest_integer, four)))
