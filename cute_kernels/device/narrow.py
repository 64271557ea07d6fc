"""Widening 8-bit and 4-bit numbers, two at a time."""

from typing import Any

from cutlass import Float16, Float32, Int32

from cute_kernels.device import ptx


def to_floats(dtype: str, pair: Int32, fp8_cores: bool) -> list[Float32]:
    """Of a word's two low bytes."""
    if dtype == "int8":  # a byte in the low bits of 2^23 adds itself to that number
        bits = [permute(pair ^ 0x8080, 0x4B00_0000, 0x7440 + i) for i in (0, 1)]
        return [word.bitcast(Float32) - float(2**23 + 128) for word in bits]
    return ptx.unpack(Float16, fp8_to_halves(dtype == "float8_e4m3fn", pair, 0, fp8_cores))


def even_and_odd(dtype: str, wide: Any, word: Int32, fp8_cores: bool) -> list[Int32]:
    """Bytes 0 and 2, and bytes 1 and 3, as exact pairs of the 16-bit type `wide`."""
    if dtype == "int8" and wide is Float16:  # 1024 + 128 + x has the bits of x + 128 at its end
        halves = [
            masked_or((word ^ _word(0x8080)) >> shift, 0xFF_00FF, 0x6400_6400) for shift in (0, 8)
        ]
        return [subtract(wide, pair, 0x6480_6480) for pair in halves]
    if dtype == "int8":  # bf16 has room for 7 bits: 128 + those, less 128 or, if negative, 256
        return [
            subtract(wide, *(masked_or(x, mask, 0x4300_4300) for mask in (0x7F_007F, 0x80_0080)))
            for x in (word, word >> 8)
        ]
    return low_and_high(dtype, wide, permute(word, 0, 0x3120), fp8_cores)


def low_and_high(dtype: str, wide: Any, word: Int32, fp8_cores: bool) -> list[Int32]:
    """Likewise bytes 0 and 1, and bytes 2 and 3."""
    if dtype == "int8":
        return even_and_odd(dtype, wide, permute(word, 0, 0x3120), fp8_cores)
    is_e4m3 = dtype == "float8_e4m3fn"
    halves = [fp8_to_halves(is_e4m3, word, first, fp8_cores) for first in (0, 2)]
    if wide is Float16:
        return halves
    floats = [[x.bitcast(Int32) for x in ptx.unpack(Float16, pair)] for pair in halves]
    return [permute(low, high, 0x7632) for low, high in floats]


def fp8_to_halves(is_e4m3: bool, word: Int32, first: int, fp8_cores: bool) -> Int32:
    """Bytes `first` (0 or 2) and `first + 1`, exactly. Only Ada and later have an instruction.

    e5m2 is the upper byte of an fp16. e4m3 has one exponent bit fewer, and no infinity.
    """
    if is_e4m3 and fp8_cores:
        text = "{ .reg .b16 b0, b2; mov.b32 {b0, b2}, $1;"
        text += f" cvt.rn.f16x2.e4m3x2 $0, b{first}; }}"
        return ptx.asm(text, [word], [Int32], pure=True)[0]
    upper = permute(word, 0, 0x1404 + 0x1010 * first)
    if not is_e4m3:
        return upper
    magnitude = upper & 0x7F00_7F00
    is_nan = (magnitude + 0x0100_0100) >> 1 & 0x4000_4000
    bits = magnitude >> 1 | is_nan | (upper ^ magnitude)
    return multiply(Float16, bits, 0x5C00_5C00)  # 256


def masked_or(word: Int32, mask: int, bits: int) -> Int32:
    """`word & mask | bits` in one instruction, where the compiler would take two."""
    return ptx.asm("lop3.b32 $0, $1, $2, $3, 0xea;", [word, mask, bits], [Int32], pure=True)[0]


def subtract(dtype: Any, pair: Int32, other: Int32 | int) -> Int32:
    return _fma(dtype, other, _word(0xBC00 if dtype is Float16 else 0xBF80), pair)  # times -1


def multiply(dtype: Any, pair: Int32, other: Int32 | int) -> Int32:
    return _fma(dtype, pair, other, _word(0x8000))  # plus -0


def _fma(dtype: Any, *pairs: Int32 | int) -> Int32:
    """Ampere has no other bf16 arithmetic."""
    text = "{ .reg .b32 a, b, c; mov.b32 a, $1; mov.b32 b, $2; mov.b32 c, $3;"
    return ptx.asm(
        f"{text} fma.rn.{ptx.TYPE_NAMES[dtype]}x2 $0, a, b, c; }}", pairs, [Int32], pure=True
    )[0]


def permute(low: Int32, high: Int32 | int, selector: int) -> Int32:
    """Each nibble of `selector` picks one of the eight bytes."""
    return ptx.asm("prmt.b32 $0, $1, $2, $3;", [low, high, selector], [Int32], pure=True)[0]


def _word(half: int) -> int:
    """The signed word that holds these 16 bits twice."""
    return half * 0x1_0001 - (half >> 15 << 32)
