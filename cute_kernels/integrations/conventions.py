"""What other libraries' attention interfaces have in common."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cute_kernels.runtime.checks import check_tensors


def as_window(window_size: Sequence[int | None]) -> tuple[int | None, ...] | None:
    """Our `window`, from a pair in which a negative side is open."""
    if len(window_size) != 2:
        raise ValueError(f"window_size is {window_size}; it must be (left, right), -1 for open")
    left, right = (None if side is None or side < 0 else side for side in window_size)
    return None if left is None and right is None else (left, right)


def score_options(
    scale: float | None,
    causal: bool,
    window_size: Sequence[int | None] | None,
    softcap: float | None,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """Our keywords for FlashAttention's."""
    return {
        "scale": scale,
        "causal": bool(causal),
        "window": None if window_size is None else as_window(window_size),
        "softcap": softcap if softcap is not None and softcap > 0 else None,
        "alibi_slopes": alibi_slopes,
    }


def with_fa2_lse(result: Any) -> tuple[Tensor, Tensor]:
    """FlashAttention-2 marks a query that sees no key by an LSE of +inf."""
    out, lse = result
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


def sequence_of_tokens(offsets: Tensor, count: int) -> Tensor:
    """Of packed tokens. One outside every sequence gets the nearest."""
    tokens = torch.arange(count, device=offsets.device)
    return torch.searchsorted(offsets[1:-1].contiguous(), tokens, right=True)


def unbind(name: str, packed: Any, count: int, leading: str, dim: int = -3) -> list[Tensor]:
    """The parts of a packed qkv or kv. `leading` names the dimensions before them and the heads."""
    check_tensors(**{name: packed})
    sizes = [*leading.split(", "), "heads", "dim"]
    sizes.insert(dim + 1, str(count))
    if packed.ndim != len(sizes) or packed.shape[dim] != count:
        raise ValueError(f"{name} has shape {tuple(packed.shape)}; it must be ({', '.join(sizes)})")
    return list(packed.unbind(dim))


def refuse(advice: str, **arguments: object) -> None:
    """Raises for any argument that is neither None nor False."""
    for name, value in arguments.items():
        if value is not None and value is not False:
            raise ValueError(f"{name} is not supported here; {advice}")
