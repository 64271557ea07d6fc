"""Which attention calls are batch-invariant, and which cannot be."""

from cute_kernels.attention.kernels.params import Options
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.invariance import MODE, refuse

_FUNCTION = "a function's tiles are skipped or simplified by their place; pass attn_mask or bias"
_REASONS = {
    "dropout_p": "what is dropped follows a token's place in the batch",
    "segment_ids": "a segment's keys would be summed by their place in the row; pack the sequences "
    "for flash_attention_varlen",
    "tree_mask": "a draft's keys lie elsewhere than they will once it is accepted",
    "precision": "its scales are shared among tokens",
    "score_mod": _FUNCTION,
    "mask_mod": _FUNCTION,
}


def is_invariant(gpu: Gpu, options: Options) -> bool:
    return gpu.is_invariant or options.batch_invariant is not None


def check_invariance(options: Options) -> None:
    if MODE.is_on or options.batch_invariant is not None:
        for name, reason in _REASONS.items():
            if getattr(options, name) is not None:
                refuse(f"attention with {name}", reason)
