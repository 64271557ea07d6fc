"""What configs must know of the blocks to count shared memory. Pure Python."""

SHORT_NAMES = {"float16": "f16", "bfloat16": "bf16", "float32": "f32"}
BARRIER_BYTES = 256
STORE_SLOT_BYTES = 16 * 128  # one buffer of one warp, at most


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
