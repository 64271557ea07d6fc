"""The kernels that a model is likely to need for generation, once it has attended causally."""

from collections.abc import Callable

import torch
from torch import Tensor

from cute_kernels.attention.heuristics.decode import LONG_KEYS
from cute_kernels.attention.kernels.params import BLOCK_SPARSE, Options
from cute_kernels.runtime import ahead, compiler
from cute_kernels.runtime.gpu import Gpu

Prepare = Callable[[Gpu, Tensor, Tensor, Tensor, Options], object]

SHORT_PROMPT = 64


def order(prepare: Prepare, gpu: Gpu, q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """`q`, `k` and `v` are (batch, seq, heads, dim)."""
    if compiler.COLD.plans and options.causal != "none" and options.cu_seqlens_q is None:
        key = q.dtype, q.shape[2:], v.shape[2:], options.names
        ahead.guess(gpu, key, _generation, prepare, q, k, v, options)


def _generation(
    gpu: Gpu, prepare: Prepare, q: Tensor, k: Tensor, v: Tensor, options: Options
) -> None:
    """A step against many keys and against few, and a prompt; with any padding, and without."""
    plain = options._replace(**dict.fromkeys((*BLOCK_SPARSE, "seed", "dropout_p")))
    steps = (1, LONG_KEYS), (1, SHORT_PROMPT)
    calls = [(plain, x) for x in (*steps, (SHORT_PROMPT,) * 2, (q.shape[1], k.shape[1]))]
    if options.kv_valid is not None:
        calls = [(plain._replace(kv_valid=options.kv_valid), x) for x in steps] + calls
    for chosen, (q_len, k_len) in calls:
        prepare(gpu, _with_length(q, q_len), _with_length(k, k_len), _with_length(v, k_len), chosen)


def _with_length(x: Tensor, length: int) -> Tensor:
    return torch.empty(x.shape[0], length, *x.shape[2:], dtype=x.dtype, device="meta")
