"""`attn_implementation="cute_kernels"` for the models of Hugging Face's transformers."""

from functools import partial

from transformers import AttentionInterface, AttentionMaskInterface

from cute_kernels.attention.quantized.worth import check_precision
from cute_kernels.integrations.transformers.attention import attend
from cute_kernels.integrations.transformers.batching import NAME, install
from cute_kernels.integrations.transformers.masks import make_mask
from cute_kernels.reference.attention import Precision

__all__ = ["NAME", "register"]


def register(*, precision: Precision | None = None) -> None:
    """Call it before a model is loaded with, or set to, `attn_implementation="cute_kernels"`.

    Args:
        precision: for the calls that need no gradient, and are long enough to gain from 8 bits.
            It holds for all models, until the next `register`.
    """
    check_precision(precision)
    AttentionInterface.register(NAME, partial(attend, registered_precision=precision))
    AttentionMaskInterface.register(NAME, make_mask)
    install()
