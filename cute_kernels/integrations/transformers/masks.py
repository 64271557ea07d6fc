"""The mask interface: runs once in a forward pass, and gives what its layers hand the kernel."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import masking_utils

from cute_kernels.attention.block_mask.api import BlockMask, prepare_mask
from cute_kernels.integrations.transformers.rules import MaskFunction, Rule, recognise
from cute_kernels.integrations.transformers.steps import Step
from cute_kernels.reference.attention import Causal

_NOT_A_TENSOR = (
    'this model computes on its attention mask, which is no tensor with "cute_kernels"; '
    'use attn_implementation="sdpa" or "eager" for it'
)
_NEVER_SKIPPED = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
_INDEXED = "deepseek_sparse_attention", "qwen_sparse_attention"
_COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"  # DeepSeek-V4's layers


@dataclass(frozen=True, eq=False)
class Mask:
    """`flash_attention`'s masks. No tensor, so that a model which would misread one raises."""

    shape: tuple[int, ...]  # (batch, 1, queries, keys)
    causal: Causal = False
    window: tuple[int, int | None] | None = None
    q_valid: Tensor | None = None
    kv_valid: Tensor | None = None
    segment_ids: Tensor | None = None
    attn_mask: BlockMask | None = None
    step: Step | None = None  # in continuous batching, where the keys are
    skipped: int = 0  # leading queries that the other fields cover, and the layer does not pass

    ndim = 4  # transformers passes such a mask on as finished

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Mask":
        """Accelerate calls this for a layer on another device."""

        def move(tensor: Any) -> Any:
            return None if tensor is None else tensor.to(device, non_blocking=non_blocking)

        blocks = self.attn_mask
        return replace(
            self,
            q_valid=move(self.q_valid),
            kv_valid=move(self.kv_valid),
            segment_ids=move(self.segment_ids),
            attn_mask=blocks and BlockMask(blocks.shape, move(blocks.bits), move(blocks.cells)),
        )

    def for_batch(self, batch: int) -> "Mask":
        """A mask that was made for one row serves all. `attn_mask` broadcasts by itself."""
        if self.shape[0] != 1 or batch == 1:
            return self

        def expand(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else tensor.expand(batch, -1)

        return replace(
            self,
            shape=(batch, *self.shape[1:]),
            q_valid=expand(self.q_valid),
            kv_valid=expand(self.kv_valid),
            segment_ids=expand(self.segment_ids),
        )

    def __getitem__(self, index: Any) -> "Mask":
        """Only `[:, :, -n:, :]`: layers that reuse keys need only the queries that give logits."""
        every = slice(None)
        if not isinstance(index, tuple) or [type(x) for x in index] != [slice] * 4:
            self._refuse(index)
        start = index[2].start or 0
        if start > 0 or index != (every, every, slice(index[2].start, None), every):
            self._refuse(index)
        queries = self.shape[2]
        if start == 0 or -start >= queries - self.skipped:
            return self
        if self.step is not None:
            self._refuse(index)
        return replace(self, skipped=queries + start)

    def _refuse(self, other: Any) -> NoReturn:
        raise TypeError(_NOT_A_TENSOR)

    def _lack(self) -> NoReturn:
        raise AttributeError(_NOT_A_TENSOR)  # so that `hasattr` still answers

    __add__ = __radd__ = __and__ = __rand__ = _refuse
    dtype = device = size = dim = masked_fill = logical_not = unsqueeze = property(_lack)


def make_mask(*, mask_function: MaskFunction, **call: Any) -> Mask | Tensor | None:
    """Takes the arguments of `transformers.masking_utils.sdpa_mask`."""
    padding, q_len, k_len = call["attention_mask"], call["q_length"], call["kv_length"]
    if isinstance(padding, Mask) and padding.step is not None:
        return _within_requests(padding, recognise(mask_function, call))
    if isinstance(padding, Mask):  # `generate`, or an outer model, has made it already
        return padding
    if (as_tensor := _tensor_maker(call.get("config"), mask_function)) is not None:
        return as_tensor(mask_function=mask_function, **call | _NEVER_SKIPPED)
    rule, shape = recognise(mask_function, call), (call["batch_size"], 1, q_len, k_len)
    if rule is None or (padding is not None and padding.ndim != 2):
        return _evaluated(shape, mask_function, call)
    if not rule.causal and rule.window is None and rule.segment_ids is None:
        if padding is None and call.get("allow_is_bidirectional_skip"):
            return None
        # These may be the keys of another sequence, so they say nothing about the queries.
        return Mask(shape, kv_valid=_valid(padding, call["kv_offset"], k_len))
    return _along_diagonal(shape, rule, call) or _evaluated(shape, mask_function, call)


def _tensor_maker(config: Any, function: MaskFunction) -> Callable[..., Tensor] | None:
    """For the models that compute on a mask before their layers hand it to `attend`."""
    kind, layers = getattr(config, "model_type", None), getattr(config, "layer_types", None) or ()
    if any(name in layers for name in _INDEXED):  # their indexer ranks the keys under the mask
        return masking_utils.sdpa_mask
    if any(name in layers for name in _COMPRESSED):  # they append columns of 0 and -inf
        return masking_utils.eager_mask
    if kind == "t5gemma2_decoder":  # it joins the masks of self- and cross-attention
        return masking_utils.sdpa_mask
    if kind == "falcon" and config.alibi:  # it writes the slopes into the mask
        return masking_utils.sdpa_mask
    if kind == "bigbird_pegasus" and function is masking_utils.bidirectional_mask_function:
        return masking_utils.eager_mask  # its encoder adds the mask in attention of its own
    return None


def _within_requests(mask: Mask, rule: Rule | None) -> Mask:
    if rule is None or not rule.causal:
        raise ValueError(
            'in continuous batching, "cute_kernels" takes only causal masks and sliding windows; '
            "use generate() for this model"
        )
    return replace(mask, window=rule.window)


def _along_diagonal(shape: tuple[int, ...], rule: Rule, call: dict[str, Any]) -> Mask | None:
    """None unless the queries are the last keys, or the first ones of an empty static cache."""
    (q_len, k_len), padding = shape[2:], call["attention_mask"]
    q_offset, kv_offset = call["q_offset"], call["kv_offset"]
    if isinstance(q_offset, Tensor):  # a static cache keeps its length on the device
        return None
    causal: Causal
    if q_offset + q_len == kv_offset + k_len:
        causal = rule.causal
    elif q_offset == kv_offset and rule.causal and q_len > 1:
        causal = "top_left"
    else:
        return None
    kv_valid = _valid(padding, kv_offset, k_len)
    if q_len == 1:  # the last token, and a sliding cache holds just its window
        window = rule.window if rule.window and rule.window[0] < k_len - 1 else None
        return Mask(shape, window=window, kv_valid=kv_valid)
    q_valid = _valid(padding, q_offset, q_len) if rule.causal else None
    return Mask(shape, causal, rule.window, q_valid, kv_valid, rule.segment_ids)


def _valid(padding: Tensor | None, offset: int, length: int) -> Tensor | None:
    padding = masking_utils.prepare_padding_mask(padding, length, offset)
    return None if padding is None else padding[:, offset : offset + length]


def _evaluated(shape: tuple[int, ...], function: MaskFunction, call: dict[str, Any]) -> Mask:
    visible: Any = masking_utils.sdpa_mask(mask_function=function, **call | _NEVER_SKIPPED)
    if shape[2] == 1:
        return Mask(shape, kv_valid=visible[:, 0, 0])
    return Mask(shape, attn_mask=prepare_mask(visible))
