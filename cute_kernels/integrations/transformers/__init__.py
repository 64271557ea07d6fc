"""`attn_implementation="cute_kernels"` for the models of Hugging Face's transformers."""

from transformers import AttentionInterface, AttentionMaskInterface

from cute_kernels.integrations.transformers.attention import attend
from cute_kernels.integrations.transformers.batching import NAME, install
from cute_kernels.integrations.transformers.masks import make_mask

__all__ = ["NAME", "register"]


def register() -> None:
    """Call it before a model is loaded with, or set to, `attn_implementation="cute_kernels"`."""
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, make_mask)
    install()
