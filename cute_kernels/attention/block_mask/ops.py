"""The mask passes as `torch.library` ops."""

import torch
from torch import Tensor

from cute_kernels.attention.block_mask import plan

pack_mask = torch.library.custom_op("cute_kernels::pack_mask", plan.pack, mutates_args=())


@pack_mask.register_fake
def _(mask: Tensor) -> tuple[Tensor, Tensor]:
    if not torch.compiler.is_exporting() or all(type(size) is int for size in mask.shape[2:]):
        return plan.new_packed(mask)
    # A tracer asks of each size whether it is 1. For a count of blocks, the answer would tie the
    # program to lengths on one side of a block's, so these counts are left unknown.
    groups, rows, cols = (torch.library.get_ctx().new_dynamic_size() for _ in range(3))
    bits = mask.new_empty((*mask.shape[:3], groups, 4), dtype=torch.int32)
    return bits, mask.new_empty((*mask.shape[:2], rows, cols), dtype=torch.uint8)


transpose_mask = torch.library.custom_op(
    "cute_kernels::transpose_mask", plan.transpose, mutates_args=()
)
transpose_mask.register_fake(plan.new_transposed)
