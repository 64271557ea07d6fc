"""What the passes of a mixture of experts are compiled for.

A *pair* is one of a token's choices, and its *slot* is its row once the pairs are sorted by expert.
Foreign pairs, whose id is no expert's, come last in that order but have the slot -1.
"""

from dataclasses import dataclass

# Of each activation: the function of the gate. The last also clamps, and adds 1 to the other half.
GATE_FUNCTIONS = {"swiglu": "silu", "geglu": "gelu", "geglu_tanh": "gelu_tanh"}
GATE_FUNCTIONS |= {"clamped_swiglu": "silu"}
CLAMP, SHARPNESS = 7.0, 1.702  # gpt-oss's
MAX_EXPERTS = 8192
MOST_SORTERS = 128  # CTAs; each adds up the counts of all


@dataclass(frozen=True)
class SortKernel:
    """Called as `kernel(ids, top, (ends, order, tokens, slots), counts)`, on vectors with pairs.

    `order` has each slot's pair, and `tokens` its token. `counts` is scratch space of
    (CTAs, experts + 1).
    """

    dtype: str
    experts: int  # at most

    program = "cute_kernels.gemm.kernels.moe.sort:Sort"

    @property
    def warps(self) -> int:
        return MAX_EXPERTS // self.experts

    @property
    def smem_bytes(self) -> int:
        return 4 * self.warps * (self.experts + 4) + 32

    @property
    def name(self) -> str:
        return f"moe_sort_{self.dtype}_{self.experts}"


@dataclass(frozen=True)
class SpreadKernel:
    """Called as `kernel(tokens, slots, rows)`: copies each token to the rows of its slots.

    The matrices are bytes, in rows of aligned pieces. `slots` is (tokens, top).
    """

    piece: int

    program = "cute_kernels.gemm.kernels.moe.rows:Spread"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"moe_spread_{self.piece}"


@dataclass(frozen=True)
class CombineKernel:
    """Called as `kernel(rows, slots, weights, tokens)`: the reverse, with a weighted sum."""

    dtype: str
    weights_dtype: str  # or there are none
    piece: int  # in elements

    program = "cute_kernels.gemm.kernels.moe.rows:Combine"
    smem_bytes = 0

    @property
    def name(self) -> str:
        return f"moe_combine_{self.dtype}_{self.weights_dtype or 'plain'}_{self.piece}"


@dataclass(frozen=True)
class GateKernel:
    """Called as `kernel(pre, inner, ends, gradient)`, and writes the activation to `inner`.

    In the backward `gradient` is `(dpre, order, weights, dweights)`. `inner` then holds its own
    gradient at a weight of 1, and gets the activation times the pair's weight.
    """

    dtype: str
    activation: str
    interleaved: bool
    piece: int  # in elements
    backward: bool

    program = "cute_kernels.gemm.kernels.moe.gate:Gate"
    smem_bytes = 16

    @property
    def name(self) -> str:
        kind = "_interleaved" * self.interleaved + "_gradient" * self.backward
        return f"moe_{self.activation}{kind}_{self.dtype}_{self.piece}"
