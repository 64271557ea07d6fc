"""Merging a stream of partial results in few passes and bounded memory."""

from collections.abc import Sequence

import torch
from torch import Tensor

from cute_kernels.attention.merge import MAX_SEPARATE, merge_attention

Part = tuple[Tensor, Tensor]  # an output and its LSE


class Merger:
    """Merges parts in groups, and groups in fp32, so the error does not grow with their number."""

    def __init__(self) -> None:
        self.total: Part | None = None  # stays in 16 bits while it is a single group
        self.group: list[Part] = []

    def add(self, out: Tensor, lse: Tensor) -> None:
        if len(self.group) == MAX_SEPARATE:
            merged, self.group = _merged(self.group), []
            wide = torch.promote_types(out.dtype, torch.float32)
            self.total = merged if self.total is None else _merged([self.total, merged], wide)
        self.group.append((out, lse))

    def result(self) -> Part:
        merged, self.group = _merged(self.group), []
        if self.total is None:
            return merged
        out, lse = _merged([self.total, merged], self.total[0].dtype)
        return out.to(merged[0].dtype), lse


def _merged(parts: Sequence[Part], dtype: torch.dtype | None = None) -> Part:
    if len(parts) == 1:
        return parts[0]
    return merge_attention([out.to(dtype) for out, _ in parts], [lse for _, lse in parts])
