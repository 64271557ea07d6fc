"""fp8 and int8 linear layers with a bf16 result and no fast accumulation."""

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.groups.gemm_fused import compiled
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Inputs


def int_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return (torch._int_mm(a, b) * scale_a * scale_b).to(torch.bfloat16)


def compiled_int_mm(*inputs: Tensor) -> Tensor:
    return compiled(int_mm)(*inputs)


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
    return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=torch.bfloat16, use_fast_accum=False)


def values(kind: str, *shape: int) -> Tensor:
    if kind == "int8":
        return (32 * normal(*shape)).round().clamp(-127, 127).to(torch.int8)
    return normal(*shape).to(torch.float8_e4m3fn)


def scales(kind: str, m: int, n: int, k: int) -> Inputs:
    """Laid out as `torch._scaled_mm` demands. Blocks are 1 x 128 in `a` and 128 x 128 in `b`."""

    def draw(*shape: int) -> Tensor:
        return 0.5 + normal(*shape).float().sigmoid()

    if kind == "fp8 tensor":
        return draw(), draw()
    if kind == "fp8 block":
        return draw(k // 128, m).T, draw(n // 128, k // 128).T
    return draw(m, 1), draw(1, n)


def scaled_row(m: int, n: int, k: int, kind: str) -> Row:
    def expected(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor) -> Tensor:
        own = scale_a[sampled(m)] if scale_a.ndim else scale_a
        return ck.reference.scaled_matmul(a[sampled(m)], b, own, scale_b, out_dtype=torch.float32)

    return Row(
        name=f"{m}x{n}x{k} {kind}",
        make_inputs=lambda: (values(kind, m, k), values(kind, n, k).T, *scales(kind, m, n, k)),
        ours={"ours": ck.scaled_matmul},
        peers={"torch": compiled_int_mm if kind == "int8" else scaled_mm},
        expected=expected,
        sample=lambda out: out[sampled(m)],
        flops=2 * m * n * k,
        bytes=m * k + n * k + 2 * m * n,
        bits=8,
    )


KINDS = ("fp8 tensor", "fp8 row", "fp8 block", "int8")
ROWS = [
    scaled_row(*sizes, kind)
    for kind in KINDS
    for sizes in ((8192, 8192, 8192), (4096, 7168, 2048), (64, 7168, 16384))
]
