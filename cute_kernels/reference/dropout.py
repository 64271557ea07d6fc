"""Which attention weights dropout keeps: a function of a seed and of each weight's coordinates."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDS = 7
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """One call's seed. It stays on the device, so each replay of a CUDA graph draws a new one."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device)


def kept(seed: Tensor, p: float, shape: Sequence[int], first_batch: int = 0) -> Tensor:
    """True where a weight stays, for `shape` = (batch, heads, q_len, k_len).

    One Philox call gives 16 bits to each of eight weights: queries `i` and `i + 8` with keys `j`,
    `j + 1`, `j + 8` and `j + 9`.
    """
    batch, heads, q_len, k_len = shape
    groups = batch, heads, 8 * -(-q_len // 16), 4 * -(-k_len // 16)
    b, h, rows, cols = torch.meshgrid(
        [torch.arange(size, device=seed.device) for size in groups], indexing="ij"
    )
    words = philox([cols, rows, h, b + first_batch], [seed & _WORD, seed >> 32 & _WORD])
    threshold = (torch.tensor(p, dtype=torch.float32, device="cpu") * 65536 + 0.5).long()
    stays = torch.stack(
        [word >> shift & 0xFFFF >= threshold for word in words for shift in (0, 16)]
    )

    i, j = torch.arange(q_len, device=seed.device)[:, None], torch.arange(k_len, device=seed.device)
    member = 4 * (i >> 3 & 1) + 2 * (j >> 3 & 1) + (j & 1)
    return stays.movedim(0, -1)[:, :, i >> 4 << 3 | i & 7, j >> 4 << 2 | (j & 7) >> 1, member]


def philox(counter: list[Tensor], key: list[Tensor], rounds: int = _ROUNDS) -> list[Tensor]:
    """Philox4x32, on 32-bit words held in int64."""
    for _ in range(rounds):
        # A product may wrap around, which keeps all of its 64 bits.
        a, b = counter[0] * _MULTIPLIERS[0], counter[2] * _MULTIPLIERS[1]
        mixed = b >> 32 ^ counter[1] ^ key[0], b, a >> 32 ^ counter[3] ^ key[1], a
        counter = [word & _WORD for word in mixed]
        key = [word + step & _WORD for word, step in zip(key, _KEY_STEPS, strict=True)]
    return counter
