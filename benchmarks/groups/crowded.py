"""Large problems, while a kernel on another stream holds some of the SMs.

A collective does that when it overlaps compute. "Train" is the forward and the backward.
"""

from dataclasses import replace

from benchmarks.attention import Shape, forward_row
from benchmarks.decode import Step, decode_row
from benchmarks.gemm import gemm_row
from benchmarks.groups import attention_decode
from benchmarks.groups.attention_train import train_row
from benchmarks.groups.gemm_grouped import grouped_row
from benchmarks.groups.gemm_scaled import scaled_row
from benchmarks.row import Row

SHAPE = Shape(2, 8192, 16, 16, 128, causal=True)
STEP = Step(16, 8192, 32, 8, 128)
PROBLEMS = [
    gemm_row((8192, 8192, 8192), "nt"),
    gemm_row((4096, 4096, 4096), "nt"),
    forward_row(SHAPE),
    replace(train_row(SHAPE), name=f"{SHAPE.name} train"),
    scaled_row(8192, 8192, 8192, "fp8 tensor"),
    grouped_row(8, 16384, 14336, 4096),
    replace(decode_row(STEP, attention_decode.PEERS), name=f"{STEP.name} decode"),
]


def crowded_row(row: Row, sms: int) -> Row:
    return replace(row, name=f"{row.name}, {sms} SMs held", held_sms=sms)


ROWS = [crowded_row(row, sms) for sms in (1, 16) for row in PROBLEMS]
