"""Stand-ins for the kernels that copy an operand into the form that a product takes."""

import torch
from torch.nn.functional import pad

from cute_kernels.gemm.kernels.config import PART_DEPTH
from cute_kernels.reference.quantize import quantize
from cute_kernels.runtime.staging import has_aligned_rows

BLOCKS = {"line": (1, None), "block": (1, 128), "square": (128, 128)}


def restage(config, x, out):
    assert x.ndim == 4 and x.numel() and x.shape[:3] == out.shape[:3]
    assert has_aligned_rows(x if config.k_major else x.mT) and has_aligned_rows(out)
    assert out.shape[3] * out.itemsize % 16 == 0
    out.copy_(parts_of(x) if config.splits else pad(x, (0, out.shape[3] - x.shape[3])))


def parts_of(x):
    x = pad(x, (0, -x.shape[-1] % PART_DEPTH)).contiguous()
    first = (x.view(torch.int32) & -(2**16)).view(torch.float32)
    second = (x - first).bfloat16().float()
    parts = [y.unflatten(-1, (-1, PART_DEPTH)) for y in (first, second, x - first - second)]
    return torch.stack(parts, -2).flatten(-3).bfloat16()


def joined(parts, depth):
    """The reverse. The other parts of an infinity are NaN, which the kernel leaves out."""
    assert has_aligned_rows(parts) and parts.shape[-1] == 3 * (depth + -depth % PART_DEPTH)
    first, *others = parts.float().unflatten(-1, (-1, 3, PART_DEPTH)).unbind(-2)
    return (first + sum(others).nan_to_num()).flatten(-2)[..., :depth].contiguous()


def both_ways(config, x, sides, end):
    assert x.ndim == 3 and x.numel() and has_aligned_rows(x)
    assert (end is None) == (config.span == "line") and (end is not None or len(x) == 1)
    x = x.float() if end is None else x.float().where(torch.arange(x.shape[1])[:, None] < end, 0)
    for side, (values, scale, *more) in zip(config.sides, sides, strict=True):
        lines = x.mT if side else x
        if more:
            assert more[0].shape == lines.shape[1:2] and not more[0].any()
            lines = lines * more[1]
        codes, units, _ = quantize(lines, torch.float8_e4m3fn, block=BLOCKS[config.span])
        assert has_aligned_rows(values) and values.shape[2] % 16 == 0 and scale.shape == units.shape
        values[..., : codes.shape[2]], scale[:] = codes.view(torch.uint8), units
