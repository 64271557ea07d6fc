"""What the two backends share: their abilities, their refusals and their part in vLLM's warm-up."""

from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from vllm.model_executor.warmup.jit_warmup import VllmJitKernel
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    MultipleOf,
)

from cute_kernels.gemm.blocks.sizes import ceil_div
from cute_kernels.integrations.vllm import startup
from cute_kernels.integrations.vllm.layer import Cache
from cute_kernels.integrations.vllm.plugin import log
from cute_kernels.integrations.vllm.startup import Limits, Outline, Workload
from cute_kernels.runtime.layout import ALIGNMENT


class PagedBackend(AttentionBackend):
    """It names no layout of the cache, because the kernels read each in place."""

    forward_includes_kv_cache_update = False

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability.major >= 8

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class PagedBuilder(AttentionMetadataBuilder):
    """Its metadata is the runner's own buffers, from which the kernels plan on the device."""

    _cudagraph_support: ClassVar[Any] = AttentionCGSupport.ALWAYS
    requires_block_table_width: ClassVar[bool] = True
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: Any,
        device: torch.device,
        block_table_width: int | None = None,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = vllm_config.compilation_config.static_forward_context
        for name in layer_names:
            _check_layer(name, layers[name], kv_cache_spec.dtype)
        scheduler, model = vllm_config.scheduler_config, vllm_config.model_config
        pages = block_table_width or ceil_div(model.max_model_len, kv_cache_spec.block_size)
        limits = Limits(scheduler.max_num_batched_tokens, scheduler.max_num_seqs, pages)
        WARMUP.register_warmup([layers[name] for name in layer_names], limits)

    def update_draft_decode_metadata(self, metadata: Any) -> None:
        """Nothing in it is derived from the buffers, so nothing goes stale."""


class CuteKernelsAttention(VllmJitKernel):
    """vLLM runs this once the caches exist, and shows its name meanwhile."""

    def get_warmup_keys(self, layers: list[Any], limits: Limits) -> list[Workload]:
        return [_workload(layer, limits) for layer in layers if layer.kv_cache.numel()]

    def compile(self, compile_key: Workload) -> None:
        self.compile_many([compile_key])

    def compile_many(self, compile_keys: Iterable[Workload]) -> None:
        try:
            startup.build(compile_keys)
        except OSError as error:
            log.warning("%s Until then, each kernel compiles at its first use.", error)


WARMUP = CuteKernelsAttention()


def cache_of(layer: Any, pages: torch.Tensor) -> Cache:
    return Cache(pages, layer._k_scale, layer._v_scale)


def causal_of(batch: Any) -> bool:
    if isinstance(batch.causal, torch.Tensor):
        raise refusal("batches in which only some requests are causal")
    return batch.causal


def refusal(what: str) -> NotImplementedError:
    return NotImplementedError(f"cute_kernels does not serve {what}; choose another backend")


def check_arguments(
    backend: Any, attn_type: str, kv_cache_dtype: str, unknown: dict[str, Any]
) -> None:
    """A model that names its backend skips vLLM's own checks."""
    if attn_type != AttentionType.DECODER:
        raise refusal(f"attention of the type {attn_type}")
    if not backend.supports_kv_cache_dtype(kv_cache_dtype):
        raise refusal(f"a cache of {kv_cache_dtype} in {backend.get_name()}")
    if given := [name for name, value in unknown.items() if value is not None]:
        raise refusal(f"attention with {', '.join(given)}")


def _check_layer(name: str, layer: Any, stored: torch.dtype) -> None:
    if getattr(layer, "doc_range_segments", False):
        raise refusal(f"the bidirectional ranges of {name}")
    if stored.itemsize > 1 and stored != layer.act_dtype:
        raise refusal(f"a cache of {stored} under a model in {layer.act_dtype}")
    # Such a cache would be copied whole in every call.
    for dim in layer.head_size, layer.impl.layer.rank or layer.head_size_v:
        if dim * stored.itemsize % ALIGNMENT:
            raise refusal(f"heads of {dim * stored.itemsize} bytes, which is no multiple of 16")


def _workload(layer: Any, limits: Limits) -> Workload:
    impl, cache = layer.impl, tuple(map(Outline.of, cache_of(layer, layer.kv_cache)))
    has = impl.sinks is not None, impl.alibi_slopes is not None
    return Workload(impl.layer, impl.num_heads, layer.act_dtype, cache, limits, *has)
