"""What configs must know of the blocks to count shared memory. Pure Python."""

from typing import Any

SHORT_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
SHORT_NAMES |= {"float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2", "int8": "s8", "int4": "u4"}
SHORT_NAMES |= {"tfloat32": "tf32", "bfloat16x3": "bf16x3"}
BARRIER_BYTES = 256
HALF_AN_SM = 116 * 1024  # Hopper has no room for two CTAs of this size
STORE_SLOT_BYTES = 16 * 128  # one buffer of one warp, at most
BLOCK = 128  # elements along a side of a block that has one scale


def ceil_div(value: Any, divisor: Any) -> Any:
    """On the host: of integers, symbolic ones too, or of arrays."""
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
