"""Linear layers with their activation. N counts the weight's rows: SwiGLU gives half as many."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, silu

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.runtime.timing import Call, Inputs


def eager_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return gelu(linear(x, weight, bias), approximate="tanh")


def cublaslt_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return torch._addmm_activation(bias, x, weight.T, use_gelu=True)


def eager_swiglu(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = linear(x, weight).chunk(2, dim=-1)
    return silu(gate) * up


@cache  # On first use, because importing the compiler takes seconds.
def compiled(function: Call) -> Call:
    return torch.compile(function, fullgraph=True, dynamic=False)


def fused_row(m: int, n: int, k: int, activation: str, peers: dict[str, Call], bias: bool) -> Row:
    def make_inputs() -> Inputs:
        return (normal(m, k), normal(n, k), normal(n)) if bias else (normal(m, k), normal(n, k))

    return Row(
        name=f"{m}x{n}x{k} {activation.removesuffix('_tanh')}",
        make_inputs=make_inputs,
        ours={"ours": partial(ck.linear, activation=activation)},
        peers=peers,
        expected=lambda x, *rest: peers["eager"](x[sampled(m)].float(), *(t.float() for t in rest)),
        sample=lambda out: out[sampled(m)],
        flops=2 * m * n * k,
        bytes=2 * (m * k + n * k + m * (n // 2 if activation == "swiglu" else n)),
    )


GELU_PEERS: dict[str, Call] = {"eager": eager_gelu, "cublaslt": cublaslt_gelu}
SWIGLU_PEERS: dict[str, Call] = {
    "eager": eager_swiglu,
    "compile": lambda x, weight: compiled(eager_swiglu)(x, weight),
}
ROWS = [
    fused_row(16384, 3072, 768, "gelu_tanh", GELU_PEERS, bias=True),
    fused_row(8192, 28672, 4096, "swiglu", SWIGLU_PEERS, bias=False),
]
