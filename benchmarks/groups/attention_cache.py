"""Paged and 8-bit caches against our own contiguous 16-bit one; uneven lengths against a read."""

from dataclasses import replace
from random import Random
from typing import Any

import torch
from torch import Tensor

import cute_kernels as ck
from benchmarks.decode import LONG, Step, contiguous, decode_row, exact
from benchmarks.row import Row
from cute_kernels.reference.quantize import dequantized
from cute_kernels.runtime.timing import Inputs

PAGE_SIZE = 16
FP8 = torch.float8_e4m3fn


def paged_row(step: Step) -> Row:
    def make_inputs() -> Inputs:
        _, k, v, _ = inputs = step.make_inputs()
        order = torch.randperm(step.batch * step.length // PAGE_SIZE, device=k.device)
        pages = (x.view(-1, PAGE_SIZE, *x.shape[2:])[order] for x in (k, v))
        return *inputs, *pages, order.argsort().int().view(step.batch, -1)

    def ours(*inputs: Tensor) -> Tensor:
        q, _, _, lengths, k, v, table = inputs
        return ck.flash_attention_kvcache(q, k, v, lengths, page_table=table)

    row = decode_row(step, {"contiguous": contiguous})
    name = f"pages of {PAGE_SIZE} {step.name}"
    return replace(row, name=name, make_inputs=make_inputs, ours={"ours": ours})


def quantized_row(step: Step, dtype: torch.dtype) -> Row:
    """The 16-bit cache holds what the 8-bit one stands for, so both have one right answer."""

    def make_inputs() -> Inputs:
        q, k, v, lengths = step.make_inputs()
        sides = [ck.quantize(x, dtype, block=(1, None), symmetric=dtype == FP8) for x in (k, v)]
        k, v = (dequantized(*side).to(q.dtype) for side in sides)
        parts = [x for pair in zip(*sides, strict=True) for x in pair if x is not None]
        return q, k, v, lengths, *parts

    def ours(*inputs: Tensor) -> Tensor:
        q, _, _, lengths, k, v, *rest = inputs
        factors: Any = dict(zip(("k_scale", "v_scale", "k_zero", "v_zero"), rest, strict=False))
        return ck.flash_attention_kvcache(q, k, v, lengths, return_lse=False, **factors)

    row = decode_row(step, {"16-bit": contiguous})
    name = f"{'fp8' if dtype == FP8 else 'int8'} {step.name}"
    return replace(
        row, name=name, make_inputs=make_inputs, ours={"ours": ours}, bytes=step.bytes / 2
    )


def log_uniform_lengths(batch: int, shortest: int, longest: int) -> list[int]:
    """With both ends, and the same in every run."""
    random = Random(0)
    shares = [0, 1, *(random.random() for _ in range(batch - 2))]
    random.shuffle(shares)
    return [round(shortest * (longest / shortest) ** share) for share in shares]


def uneven_row(step: Step, shortest: int) -> Row:
    """The peers sum as many contiguous bytes as the live keys and values have, in two ways."""
    lengths = log_uniform_lengths(step.batch, shortest, step.length)
    words = sum(lengths) * step.kv_heads * step.dim  # of 4 bytes: a key's element and a value's
    known: dict[str, Tensor] = {}

    def make_inputs() -> Inputs:
        q, k, v, _ = step.make_inputs()
        return q, k, v, q.new_tensor(lengths, dtype=torch.int32)

    def live(k: Tensor) -> Tensor:
        """Two bf16 numbers read as an fp32 near the second."""
        return k.view(-1).view(torch.float32)[:words]

    def expected(*inputs: Tensor) -> Tensor:
        known.update(out=exact(*inputs), total=live(inputs[1]).sum(dtype=torch.float64))
        return known["out"]

    def sample(result: Tensor) -> Tensor:
        """A read is as right as its total."""
        return result if result.ndim == 4 else known["out"] * (result.sum() / known["total"])

    return Row(
        name=f"lengths from {shortest} {step.name}, {4 * words / 1e6:.0f} MB",
        make_inputs=make_inputs,
        ours={"ours": contiguous},
        peers={
            "read": lambda q, k, *_: live(k).sum(),
            "read rows": lambda q, k, *_: live(k).view(sum(lengths), -1).sum(1),
        },
        expected=expected,
        sample=sample,
        bytes=4 * words,
    )


ROWS = [
    *(paged_row(step) for step in LONG),
    uneven_row(Step(32, 65536, 32, 8, 128), shortest=100),
    *(quantized_row(step, dtype) for dtype in (torch.int8, FP8) for step in LONG),
]
