"""Our attention and experts for the models of Hugging Face's transformers, as "cute_kernels"."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.moe import ExpertsInterface

from cute_kernels.attention.quantized.worth import check_precision
from cute_kernels.integrations.transformers.attention import attend
from cute_kernels.integrations.transformers.batching import NAME, install
from cute_kernels.integrations.transformers.experts import run_experts
from cute_kernels.integrations.transformers.masks import make_mask
from cute_kernels.reference.attention import Precision

__all__ = ["NAME", "register"]


def register(*, precision: Precision | None = None) -> None:
    """Call it before a model is loaded with, or set to, "cute_kernels".

    That name is then an `attn_implementation`, and an `experts_implementation`.

    Args:
        precision: for the calls that need no gradient, and are long enough to gain from 8 bits.
            It holds for all models, until the next `register`.
    """
    check_precision(precision)
    AttentionInterface.register(NAME, partial(attend, registered_precision=precision))
    AttentionMaskInterface.register(NAME, make_mask)
    ExpertsInterface.register(NAME, run_experts)
    install()
