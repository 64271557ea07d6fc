"""A server's step on an 8-bit cache with a `precision`, against the same call without one.

FA4 reads a 16-bit cache that holds the same values. Pages have 16 tokens.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.groups.attention_8bit import TOLERANCES
from benchmarks.groups.attention_serving import STEPS, serving_row
from benchmarks.row import Row
from cute_kernels.runtime.timing import Inputs

DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}
WIDE_INPUTS = 6


def narrow_row(step: str, precision: str, per_token: bool) -> Row:
    row = serving_row(step, STEPS[step], 16, 32, 8, 128)

    def quantized(x: Tensor) -> tuple[Tensor, Tensor]:
        block = (1 if per_token else None, None)
        codes, scale, _ = ck.quantize(x.flatten(0, 2), DTYPES[precision], block=block)
        return codes.view(x.shape), scale.view(*x.shape[:3], 1) if per_token else scale

    def make_inputs() -> Inputs:
        q, k, v, *indices = row.make_inputs()
        sides = quantized(k), quantized(v)
        wide = [(codes.float() * scale).to(q.dtype) for codes, scale in sides]
        return q, *wide, *indices, *sides[0], *sides[1]

    def attend(precision: Any, *inputs: Tensor) -> Tensor:
        q, _, _, lengths, table, offsets, k, k_scale, v, v_scale = inputs
        given: Any = {"page_table": table, "k_scale": k_scale, "v_scale": v_scale}
        return ck.flash_attention_kvcache(
            q, k, v, lengths, return_lse=False, cu_seqlens_q=offsets, precision=precision, **given
        )

    return replace(
        row,
        name=f"{step}, {precision}, {'scales for each token' if per_token else 'one scale'}",
        make_inputs=make_inputs,
        ours={"ours": partial(attend, precision)},
        peers={
            "widened": partial(attend, None),
            "fa4": lambda *inputs: row.peers["fa4"](*inputs[:WIDE_INPUTS]),
        },
        expected=lambda *inputs: row.expected(*inputs[:WIDE_INPUTS]),
        bytes=None,
        bits=8,
        tolerance=TOLERANCES[precision],
    )


ROWS = [
    narrow_row(step, *kind)
    for kind in (("fp8", False), ("fp8", True), ("int8", True))
    for step in list(STEPS)[:3]
]
