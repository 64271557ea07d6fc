"""`CUTE_KERNELS`: a decoder's attention on cached keys and values."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.v1.attention.backend import AttentionImpl, AttentionType

from cute_kernels.attention.kernels.config import MAX_DIM
from cute_kernels.integrations.vllm import common
from cute_kernels.integrations.vllm.layer import CACHE_TYPES, RECORDS, Layer, Step


class Backend(common.PagedBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [x for x in CACHE_TYPES if x != RECORDS]
    supports_kv_cache_update_bypass = True

    @staticmethod
    def get_name() -> str:
        return "CUTE_KERNELS"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_DIM and head_size % 8 == 0

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True


@dataclass
class Metadata:
    """The fields have vLLM's usual names, under which its connectors and drafters read them."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int


class Builder(common.PagedBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        return Metadata(
            batch.query_start_loc,
            batch.seq_lens,
            batch.block_table_tensor,
            batch.slot_mapping,
            common.causal_of(batch),
            batch.num_actual_tokens,
            batch.max_query_len,
            batch.max_seq_len,
        )


class Impl(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        common.check_arguments(Backend, attn_type, kv_cache_dtype, unknown)
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.sinks = sinks  # the model's parameter, whose values are loaded later
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.tensor(alibi_slopes, dtype=torch.float32)
        self.layer = Layer(
            head_size,
            self.scale,
            kv_cache_dtype,
            window=sliding_window,
            softcap=logits_soft_cap or None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        self.layer.store(key, value, common.cache_of(layer, kv_cache), slot_mapping)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise common.refusal("a quantized output")
        if (batch := attn_metadata) is None:  # vLLM is measuring its memory, and has no cache yet
            return output.zero_()
        cache = common.cache_of(layer, kv_cache)
        step = Step(batch.query_start_loc, batch.seq_lens, batch.block_table, batch.causal)
        return self.layer.attend(query, cache, step, output, self.sinks, self.alibi_slopes)
