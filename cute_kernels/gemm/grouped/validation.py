"""What `grouped_matmul` accepts. This also runs on fake tensors, with symbolic sizes."""

import torch
from torch import Tensor

from cute_kernels.gemm.scaled.validation import check_factors, check_out_dtype, check_pair
from cute_kernels.gemm.validation import check_addend_dtype, check_devices, result_dtype
from cute_kernels.runtime.checks import check_operands

# What the offsets cut, by the ranks of a and b.
FORMS = {(2, 3): "rows", (2, 2): "depth", (3, 2): "columns", (3, 3): ""}


def validate(
    inputs: dict[str, Tensor], out_dtype: torch.dtype | None
) -> tuple[tuple[int, ...], torch.dtype]:
    """The result's shape and dtype. `inputs` holds the tensors that were given, by name."""
    a, b, offs, bias = inputs["a"], inputs["b"], inputs.get("offs"), inputs.get("bias")
    dtype = _result_dtype(a, b, out_dtype)
    check_devices(a, offs=offs, bias=bias)
    form = FORMS.get((a.ndim, b.ndim))
    if form is None or a.shape[-1] != b.shape[-2] or (not form and a.shape[0] != b.shape[0]):
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b {tuple(b.shape)}; "
            "they must be (M, K) or (groups, M, K), and (K, N) or (groups, K, N)"
        )
    groups = _count_groups(a, b, offs)
    check_factors(inputs)
    m, n = a.shape[-2], b.shape[-1]
    if bias is not None:
        _check_bias(bias, form, groups, n)
    return (groups, m, n) if a.ndim == b.ndim else (m, n), dtype


def _result_dtype(a: Tensor, b: Tensor, out_dtype: torch.dtype | None) -> torch.dtype:
    if a.itemsize > 1 and b.itemsize > 1:
        check_operands(a=a, b=b)
        return result_dtype(a, None, out_dtype)
    check_pair(a, b)
    if out_dtype is None:
        return a.dtype if a.itemsize > 1 else torch.bfloat16
    return check_out_dtype("out_dtype", out_dtype)


def _count_groups(a: Tensor, b: Tensor, offs: Tensor | None) -> int:
    if a.ndim == b.ndim == 3:
        if offs is not None:
            raise ValueError("offs is given, but a and b both have three dimensions; pass None")
        return a.shape[0]
    if offs is None:
        raise ValueError("offs is None, but an operand has two dimensions; pass its groups' ends")
    if offs.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"offs is {offs.dtype}; it must be torch.int32 or torch.int64")
    if offs.ndim != 1:
        raise ValueError(f"offs has shape {tuple(offs.shape)}; it must be (groups,)")
    for name, operand in ("a", a), ("b", b):
        if operand.ndim == 3 and operand.shape[0] != offs.shape[0]:
            raise ValueError(
                f"offs has shape {tuple(offs.shape)} and {name} {tuple(operand.shape)}; "
                f"offs must be ({operand.shape[0]},), the end of each group"
            )
    return offs.shape[0]


def _check_bias(bias: Tensor, form: str, groups: int, n: int) -> None:
    if form == "columns":
        raise ValueError("bias is given, but a 3-D a times a 2-D b takes none; pass bias=None")
    check_addend_dtype("bias", bias)
    if not any(tuple(bias.shape) == shape for shape in ((groups, n), (1, n), (n,))):
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}; it must be {(groups, n)}, {(1, n)} or {(n,)}"
        )
