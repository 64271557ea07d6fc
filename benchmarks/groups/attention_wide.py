"""Head dim 512, as in Gemma 4's global layers and in a diffusion VAE.

The peer is SDPA's efficient kernel. It takes no grouped heads, so its time includes repeating K and
V, as a model's does. "Train" is forward plus backward.
"""

from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn.attention import SDPBackend

from benchmarks.attention import Shape, forward_row, sdpa
from benchmarks.groups.attention_train import with_backward
from benchmarks.row import Row


def efficient(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    group = q.shape[2] // k.shape[2]
    k, v = (x.unsqueeze(3).expand(-1, -1, -1, group, -1).flatten(2, 3) for x in (k, v))
    return sdpa(q, k, v, causal=causal, backend=SDPBackend.EFFICIENT_ATTENTION)


def wide_row(shape: Shape) -> Row:
    peer = partial(efficient, causal=shape.causal)
    return replace(forward_row(shape), name=shape.long_name, peers={"efficient": peer})


def wide_train_row(shape: Shape) -> Row:
    return replace(with_backward(wide_row(shape), shape), name=f"{shape.long_name} train")


GLOBAL_LAYER = Shape(2, 4096, 8, 2, 512, causal=True)
VAE = Shape(1, 16384, 1, 1, 512, causal=False)
ROWS = [wide_row(GLOBAL_LAYER), wide_train_row(GLOBAL_LAYER), wide_row(VAE)]
