"""Long sequences with a `precision`, against peers that compute in 16 bits.

The inputs are bf16, so our time includes rounding them.
"""

from dataclasses import replace
from functools import partial

import cute_kernels as ck
from benchmarks.attention import Shape, forward_row
from benchmarks.row import Row
from cute_kernels.reference.attention import Precision

# For the worst element of the worst row. The tests bound the mean square.
TOLERANCES = {"int8": 0.15, "fp8": 0.3}


def narrow_row(shape: Shape, precision: Precision) -> Row:
    row = forward_row(shape)
    return replace(
        row,
        name=f"{row.name} {precision}",
        ours={"ours": partial(ck.flash_attention, causal=shape.causal, precision=precision)},
        peers={name: row.peers[name] for name in ("cudnn", "fa4")},
        optional={"bf16": row.ours["ours"]},
        bits=8,
        tolerance=TOLERANCES[precision],
    )


VIDEO = Shape(1, 32768, 12, 12, 128, causal=False)
ROWS = [
    narrow_row(VIDEO, "int8"),
    narrow_row(Shape(1, 4608, 24, 24, 128, causal=False), "int8"),
    narrow_row(Shape(2, 8192, 16, 16, 128, causal=True), "int8"),
    narrow_row(Shape(2, 16384, 16, 16, 64, causal=False), "int8"),
    narrow_row(VIDEO, "fp8"),
    narrow_row(Shape(1, 16384, 8, 8, 256, causal=False), "fp8"),
]
