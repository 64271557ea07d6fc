"""Few and many tokens on an int4 weight, against bf16 cuBLAS and `torch._weight_int4pack_mm`."""

from itertools import cycle

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.row import Row, normal
from cute_kernels.reference import int4
from cute_kernels.runtime.timing import Inputs

GROUP = 128
# Together the inputs dwarf L2, so they come as one set. Each form of the weight is therefore a
# stack of copies, which successive calls take in turn.
COPIES = 4


def packed_for_torch(codes: Tensor, scale: Tensor, zero: Tensor) -> tuple[Tensor, Tensor]:
    """Its elements stand for `(code - 8) * scale + offset`."""
    words = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    factors = torch.stack([scale, (8 - zero.float()) * scale], dim=2)
    return words, factors.transpose(0, 1).bfloat16()


def int4_row(m: int, n: int, k: int) -> Row:
    turns = cycle(range(COPIES))

    def make_inputs() -> Inputs:
        parts = int4.quantize(normal(n, k), GROUP)
        weight = ck.Int4Weight.from_codes(*parts, GROUP)
        forms = weight.words, weight.dequantize(torch.bfloat16), *packed_for_torch(*parts)
        return normal(m, k), *(torch.stack([form.contiguous()] * COPIES) for form in forms)

    def ours(x: Tensor, words: Tensor, *_: Tensor) -> Tensor:
        weight = ck.Int4Weight(n, k, GROUP, device="meta")
        weight.words = words[next(turns)]
        return ck.linear(x, weight)

    def int4pack(x: Tensor, _: Tensor, dense: Tensor, words: Tensor, factors: Tensor) -> Tensor:
        turn = next(turns)
        return torch._weight_int4pack_mm(x, words[turn], GROUP, factors[turn])

    return Row(
        name=f"{m}x{n}x{k} int4",
        make_inputs=make_inputs,
        ours={"ours": ours},
        peers={"cublas": lambda x, _, dense, *rest: x @ dense[next(turns)].T, "int4pack": int4pack},
        expected=lambda x, _, dense, *rest: x.float() @ dense[0].float().T,
        sample=lambda out: out,
        flops=2 * m * n * k,
        bytes=2 * m * k + n * k // 2 + 2 * m * n,
    )


ROWS = [int4_row(m, 28672, 4096) for m in (1, 16, 64, 512, 4096)]
