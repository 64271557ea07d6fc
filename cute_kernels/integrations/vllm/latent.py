"""`CUTE_KERNELS_MLA`: latent attention, in its absorbed form for prompts and decodes alike.

So a batch is never split on the host, which lets one CUDA graph serve any mix, and gives a token
the same bits in a prompt as in a decode.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonMetadata,
)
from vllm.v1.attention.backend import MLAAttentionImpl

from cute_kernels.attention.kernels.config import MAX_DIM, MAX_LATENT_DIM, RECORD_CODES
from cute_kernels.integrations.vllm import common
from cute_kernels.integrations.vllm.layer import CACHE_TYPES, RECORDS, Cache, Layer, Step


class Backend(common.PagedBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_TYPES)

    @staticmethod
    def get_name() -> str:
        return "CUTE_KERNELS_MLA"

    @staticmethod
    def get_impl_cls() -> type:
        return Impl

    @staticmethod
    def get_builder_cls() -> type:
        return Builder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_LATENT_DIM and head_size % 8 == 0


class Builder(common.PagedBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Any:
        """vLLM absorbs the queries of the tokens that count as decodes, so all do."""
        batch = common_attn_metadata
        return MLACommonMetadata(
            num_reqs=batch.num_reqs,
            num_decodes=batch.num_reqs,
            num_prefills=0,
            num_actual_tokens=batch.num_actual_tokens,
            num_decode_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            max_seq_len=batch.max_seq_len,
            query_start_loc=batch.query_start_loc,
            slot_mapping=batch.slot_mapping,
            causal=common.causal_of(batch),
            decode=MLACommonDecodeMetadata(batch.block_table_tensor, batch.seq_lens, None),
        )


class Impl(MLAAttentionImpl):
    supports_pcp = False

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        q_lora_rank: int | None,
        kv_lora_rank: int,
        qk_nope_head_dim: int,
        qk_rope_head_dim: int,
        qk_head_dim: int,
        v_head_dim: int,
        kv_b_proj: Any,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        unknown["alibi_slopes"] = alibi_slopes
        common.check_arguments(Backend, attn_type, kv_cache_dtype, unknown)
        if kv_lora_rank > MAX_DIM:
            raise common.refusal(f"a kv_lora_rank of {kv_lora_rank}, which is over {MAX_DIM}")
        if kv_cache_dtype == RECORDS and (kv_lora_rank, head_size) != (
            RECORD_CODES,
            MAX_LATENT_DIM,
        ):
            raise common.refusal(f"{RECORDS} for other keys than those of 512 + 64 columns")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, float(scale), kv_cache_dtype
        self.sinks, self.alibi_slopes = sinks, None
        self.layer = Layer(
            head_size,
            self.scale,
            kv_cache_dtype,
            rank=kv_lora_rank,
            window=sliding_window,
            softcap=logits_soft_cap or None,
            batch_invariant=envs.VLLM_BATCH_INVARIANT,
        )

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that the scale is 1."""
        rotated = k_pe if k_pe.ndim == 3 else k_pe[:, None]
        cache = Cache(kv_cache, k_scale, k_scale)
        self.layer.store(kv_c_normed[:, None], rotated, cache, slot_mapping.flatten())

    def forward_mqa(
        self,
        q: Tensor | tuple[Tensor, Tensor],
        kv_c_and_k_pe_cache: Tensor,
        attn_metadata: Any,
        layer: Any,
    ) -> tuple[Tensor, None]:
        batch, cache = attn_metadata, common.cache_of(layer, kv_c_and_k_pe_cache)
        rows = batch.decode
        step = Step(batch.query_start_loc, rows.seq_lens, rows.block_table, batch.causal)
        whole = q if isinstance(q, Tensor) else torch.cat(q, -1)
        return self.layer.attend(whole, cache, step, sinks=self.sinks), None
