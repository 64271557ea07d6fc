"""Tensor and context parallelism on `torch.distributed`.

Importing this package lets `matmul`, `linear`, `linear_cross_entropy`, the attention functions and
`prepare_mask` take DTensors.
"""

from torch.distributed.tensor import DTensor

from cute_kernels.integrations.distributed import attention_rule, gemm_rule, head_rule
from cute_kernels.integrations.distributed.all_to_all import all_to_all_attention
from cute_kernels.integrations.distributed.ring import ring_attention
from cute_kernels.integrations.distributed.sequence import shard_sequence, unshard_sequence
from cute_kernels.runtime.dispatch import SUBCLASS_RULES

SUBCLASS_RULES["matmul", DTensor] = gemm_rule.matmul
SUBCLASS_RULES["linear", DTensor] = gemm_rule.linear
SUBCLASS_RULES["linear_cross_entropy", DTensor] = head_rule.linear_cross_entropy
SUBCLASS_RULES["flash_attention", DTensor] = attention_rule.attention
SUBCLASS_RULES["prepare_mask", DTensor] = attention_rule.prepared_mask

__all__ = ["all_to_all_attention", "ring_attention", "shard_sequence", "unshard_sequence"]
