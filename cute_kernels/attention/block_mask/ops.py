"""The mask passes as `torch.library` ops."""

import torch

from cute_kernels.attention.block_mask import plan

pack_mask = torch.library.custom_op("cute_kernels::pack_mask", plan.pack, mutates_args=())
pack_mask.register_fake(plan.new_packed)

transpose_mask = torch.library.custom_op(
    "cute_kernels::transpose_mask", plan.transpose, mutates_args=()
)
transpose_mask.register_fake(plan.new_transposed)
