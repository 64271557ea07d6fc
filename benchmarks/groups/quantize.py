"""`quantize` against a plain copy of as many bytes: that ratio is its share of copy bandwidth."""

from functools import cache

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.row import Row, normal, sampled
from cute_kernels.reference.quantize import LARGEST, SMALLEST_SCALE, dequantized
from cute_kernels.runtime.timing import Call, Inputs

FP8 = torch.float8_e4m3fn
Block = tuple[int | None, int | None]


def eager(x: Tensor, dtype: torch.dtype, block: Block) -> tuple[Tensor, Tensor]:
    rows, columns = (extent or size for extent, size in zip(block, x.shape, strict=True))
    blocks = x.view(-1, rows, x.shape[1] // columns, columns).float()
    scale = (blocks.abs().amax((1, 3), keepdim=True) / LARGEST[dtype]).clamp(min=SMALLEST_SCALE)
    scaled = blocks / scale
    return (scaled if dtype == FP8 else scaled.round()).to(dtype).view(x.shape), scale[:, 0, :, 0]


@cache  # On first use. Each row starts afresh, or Dynamo would refuse so many variants.
def compiled(*row: object) -> Call:
    torch.compiler.reset()
    return torch.compile(eager, fullgraph=True, dynamic=False)


def quantize_row(m: int, n: int, dtype: torch.dtype, block: Block) -> Row:
    copied = 3 * m // 4  # rows, whose 4 bytes an element match the 3 of quantizing all rows

    def make_inputs() -> Inputs:
        """Powers of two, which fp8 holds within the tolerance."""
        return (normal(m, n).sign() * normal(m, n).round().clamp(-2, 2).exp2(),)

    def poisonable(values: Tensor, scale: Tensor, *_: object) -> tuple[Tensor, Tensor]:
        """The check fills results with NaN, which int8 lacks."""
        return values.view(FP8), scale

    def sample(result: Tensor | tuple[Tensor, Tensor]) -> Tensor:
        if isinstance(result, tuple):
            result = dequantized(result[0].view(dtype), result[1], None)
        return result[:copied][sampled(copied)]

    extents = "x".join(str(extent or "all") for extent in block)
    return Row(
        name=f"{m}x{n} {'fp8' if dtype == FP8 else 'int8'} {extents}",
        make_inputs=make_inputs,
        ours={"ours": lambda x: poisonable(*ck.quantize(x, dtype, block=block))},
        peers={
            "copy": lambda x: x[:copied].clone(),
            "compile": lambda x: poisonable(*compiled(m, n, dtype, block)(x, dtype, block)),
        },
        expected=lambda x: sample(x).float(),
        sample=sample,
        bytes=3 * m * n,
    )


BLOCKS: list[Block] = [(1, 128), (128, 128), (128, 1), (None, 1), (None, None)]
ROWS = [
    *(quantize_row(2**26 // n, n, FP8, (1, None)) for n in (128, 1024, 4096, 32768)),
    quantize_row(8192, 7168, FP8, (1, None)),
    quantize_row(4096, 18432, FP8, (1, None)),
    quantize_row(8192, 8192, torch.int8, (1, None)),
    *(quantize_row(8192, 8192, FP8, block) for block in BLOCKS),
]
