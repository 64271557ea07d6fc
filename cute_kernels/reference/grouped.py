"""What `grouped_matmul` computes. This reads the offsets on the host."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cute_kernels.reference.gemm import matmul
from cute_kernels.reference.scaled import in_fp64


def grouped_matmul(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """One `matmul` for each group."""
    out_dtype = out_dtype or (a.dtype if a.itemsize > 1 else torch.bfloat16)
    if b.itemsize == 1:
        a, b = in_fp64(a, scale_a), in_fp64(b, scale_b)
    if offs is None:
        return matmul(a, b, c=None if bias is None else bias.unsqueeze(-2), out_dtype=out_dtype)
    if a.ndim == 3:
        return grouped_matmul(b.T, a.mT, offs, out_dtype=out_dtype).T

    m, n, length = len(a), b.shape[-1], len(a) if b.ndim == 3 else len(b)
    ends = offs.clamp(0, length).cummax(0).values.tolist()
    out = a.new_zeros((m, n) if b.ndim == 3 else (len(ends), m, n), dtype=out_dtype)
    for g, (start, end) in enumerate(pairwise([0, *ends])):
        part, own = slice(start, end), None if bias is None else bias.expand(len(ends), n)[g]
        if b.ndim == 3:
            out[part] = matmul(a[part], b[g], bias=own, out_dtype=out_dtype)
        else:
            out[g] = matmul(a[:, part], b[part], bias=own, out_dtype=out_dtype)
    return out
