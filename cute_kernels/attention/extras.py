"""What an attention call hands its kernels beyond q, k and v. Pure Python."""

from typing import Any, NamedTuple

OPEN = 2**29  # a window's side without a limit


class Window(NamedTuple):
    """Query `i` sees the keys from `d - left` to `d + right`, where `d` is its diagonal.

    That is `i`, or `i + k_len - q_len` with `bottom_right`. A causal mask has `right = 0`.
    """

    left: Any = OPEN
    right: Any = OPEN
    bottom_right: Any = 1


class Extras(NamedTuple):
    """Each is None when unused. Tensors have any strides, and a dimension of size 1 broadcasts."""

    cu_seqlens_q: Any = None  # int32 (sequences + 1,); the batch is 1 then
    cu_seqlens_k: Any = None
    q_valid: Any = None  # uint8 (batch, q_len)
    kv_valid: Any = None  # uint8 (batch, k_len)
    segment_ids: Any = None  # int32 (batch, q_len)
    mask_bits: Any = None  # int32 (batch, heads, rows, words, 4), with the walk's rows
    mask_cells: Any = None  # uint8 (batch, heads, rows / 64, cols / 64), likewise
    bias: Any = None  # fp16, bf16 or fp32 (batch, heads, q_len, k_len)
    alibi_slopes: Any = None  # fp32 (batch or sequences, heads)
    sinks: Any = None  # fp32 (heads,)
    seed: Any = None  # int64 (1,), with `dropout_p`
    dropout_p: Any = None  # a float in (0, 1]
    softcap: Any = None  # a positive float
