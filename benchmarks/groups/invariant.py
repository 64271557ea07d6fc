"""Calls inside `ck.batch_invariant()`, against the same calls outside it."""

from dataclasses import replace
from typing import Any

import cute_kernels as ck
from benchmarks.attention import Shape, forward_row
from benchmarks.decode import Step, decode_row
from benchmarks.gemm import gemm_row
from benchmarks.groups.attention_serving import STEPS, serving_row
from benchmarks.row import Row

MIXED = "chunk of 1024 and 63 decodes"
PRODUCTS = [(m, 6144, 4096) for m in (1, 64, 8192)] + [(m, 4096, 14336) for m in (16, 256)]
PROBLEMS = [
    *[gemm_row(sizes, "nt") for sizes in PRODUCTS],
    forward_row(Shape(2, 8192, 32, 8, 128, causal=True)),
    decode_row(Step(1, 131072, 32, 8, 128), {}),
    decode_row(Step(128, 2048, 32, 8, 128), {}),
    serving_row(MIXED, STEPS[MIXED], 16, 32, 8, 128),
]


def invariant_row(row: Row) -> Row:
    def invariant(*inputs: Any) -> Any:
        with ck.batch_invariant():
            return row.ours["ours"](*inputs)

    return replace(row, ours={"ours": invariant}, peers={"usual": row.ours["ours"]}, optional={})


ROWS = [invariant_row(row) for row in PROBLEMS]
