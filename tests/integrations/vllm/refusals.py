"""Asks vLLM's own checks and layers for what the backends lack. It needs a process of its own."""

from tests.integrations.vllm import cpu_engine  # noqa: F401  # isort: skip  # before vLLM

import pytest
import torch
from vllm.config import CacheConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.selector import AttentionSelectorConfig

from cute_kernels.integrations.vllm import dense, latent, register

REASONS = {
    "head_size": {"head_size": 584},
    "dtype": {"dtype": torch.float32},
    "kv_cache_dtype": {"kv_cache_dtype": "nvfp4"},
    "block_size": {"block_size": 24},
    "sparse": {"use_sparse": True},
    "multimodal": {"use_mm_prefix": True},
    "encoder_only": {"attn_type": "encoder_only"},
    "DCP": {"use_dcp": True},
    "PCP": {"use_pcp": True},
    "R-SWA": {"use_rswa": True},
}


def reasons(backend, major=9, **changes):
    config = AttentionSelectorConfig(128, torch.bfloat16, "auto", 16, backend.is_mla())
    fields = config._replace(**changes)._asdict()
    return backend.validate_configuration(device_capability=DeviceCapability(major, 0), **fields)


def builder(dim=64, cache="auto", marks=(), **options):
    """Of a layer that names its backend, which skips the checks above."""
    config = VllmConfig()
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16):
        options |= {"cache_config": CacheConfig(cache_dtype=cache), "attn_backend": dense.Backend}
        layer = Attention(4, dim, 1.0, prefix="layers.0", **options)
    vars(layer).update(marks)
    spec = layer.get_kv_cache_config(config).spec
    return dense.Builder(spec, ["layers.0"], config, torch.device("cpu"), 8)


def check():
    register()
    for backend in dense.Backend, latent.Backend:
        assert not reasons(backend) and not reasons(backend, major=8)
        assert reasons(backend, major=7) == ["compute capability not supported"]
        for word, changes in REASONS.items():
            (reason,) = reasons(backend, **changes)
            assert word in reason
    refused = {
        "type encoder": {"attn_type": "encoder"},
        "cache of int8_per_token_head": {"cache": "int8_per_token_head"},
        "with temperature": {"temperature": 2.0},
        "heads of 72 bytes": {"dim": 72, "cache": "fp8"},
        "heads of 40 bytes": {"head_size_v": 20, "cache": "bfloat16"},
        "float16 under a model in": {"cache": "float16"},
        "bidirectional ranges": {"marks": {"doc_range_segments": True}, "cache": "bfloat16"},
    }
    for words, options in refused.items():
        with pytest.raises(NotImplementedError, match=words):
            builder(**options)
    offsets, ones = torch.arange(3), torch.ones(2, dtype=torch.int32)
    batch = CommonAttentionMetadata(offsets, offsets, ones, 2, 2, 1, 1, ones[:, None], ones, ones)
    with pytest.raises(NotImplementedError, match="only some requests are causal"):
        builder(cache="bfloat16").build(0, batch)
