"""Between fp32 and the 8-bit types. Before sm_89 no instruction converts fp8."""

import math
from collections.abc import Sequence

from cutlass import Float16, Float32, Int32

from cute_kernels.device import ptx
from cute_kernels.device.integers import select

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
# An fp8 number is an fp16 with fewer bits. e4m3's exponent has a bias that is smaller by 8.
_MANTISSA_BITS = {E4M3: 3, E5M2: 2}
_SMALLEST_NORMAL = {E4M3: 2.0**-6, E5M2: 2.0**-14}
_E4M3_PER_FP16 = 256.0


def exactly(instruction: str, *inputs: Float32 | float) -> Float32:
    """One fp32 instruction as written: never fused with another, and keeping subnormals."""
    places = ", ".join(f"${i}" for i in range(len(inputs) + 1))
    values = [Float32(value) for value in inputs]
    return ptx.asm(f"{instruction}.f32 {places};", values, [Float32], pure=True)[0]


def nearest_integer(value: Float32) -> Int32:
    """NaN gives 0."""
    return ptx.asm("cvt.rni.s32.f32 $0, $1;", [value], [Int32], pure=True)[0]


def pack_int8(values: Sequence[Int32]) -> Int32:
    """Four to a word, saturating."""
    word = Int32(0)
    for low, high in values[2:], values[:2]:
        text = "cvt.pack.sat.s8.s32.b32 $0, $1, $2, $3;"
        (word,) = ptx.asm(text, [high, low, word], [Int32], pure=True)
    return word


def pack_fp8(dtype: str, values: Sequence[Float32], instructions: bool) -> Int32:
    """Four to a word. Each is NaN, or rounds to a finite number of that type."""
    if instructions:
        cvt = f"cvt.rn.satfinite.{'e4m3' if dtype == E4M3 else 'e5m2'}x2.f32"
        text = f"{{ .reg .b16 a, b; {cvt} a, $2, $1; {cvt} b, $4, $3; mov.b32 $0, {{a, b}}; }}"
        return ptx.asm(text, values, [Int32], pure=True)[0]
    rounded = [_rounded(dtype, value) for value in values]
    if dtype == E4M3:
        rounded = [exactly("mul.rn", value, 1 / _E4M3_PER_FP16) for value in rounded]
    pairs = [ptx.pack(Float16, *rounded[i : i + 2]) for i in (0, 2)]
    if dtype == E5M2:
        return _high_bytes(pairs)
    magnitudes, signs = _high_bytes([pair << 1 for pair in pairs]), _high_bytes(pairs)
    return (magnitudes & 0x7F7F7F7F) | (signs & ~0x7F7F7F7F)


def _rounded(dtype: str, value: Float32) -> Float32:
    """Adding a power of two whose last place is the type's spacing at `value` rounds it."""
    exponent = (value.bitcast(Int32) & 0x7F800000).bitcast(Float32)
    power = exactly("max", exponent, _SMALLEST_NORMAL[dtype])
    factor = 2.0 ** (23 - _MANTISSA_BITS[dtype])
    moved = exactly("fma.rn", power, factor, exactly("abs", value))
    return exactly("copysign", value, exactly("fma.rn", power, -factor, moved))


def _high_bytes(pairs: Sequence[Int32]) -> Int32:
    return ptx.asm("prmt.b32 $0, $1, $2, 0x7531;", pairs, [Int32], pure=True)[0]


def decode(dtype: str, byte: Int32) -> Float32:
    """`byte` is in 0..255."""
    if dtype == "int8":
        return Float32((byte ^ 0x80) - 0x80)
    if dtype == E5M2:
        return ptx.unpack(Float16, byte << 8)[0]
    magnitude = byte & 0x7F
    value = ptx.unpack(Float16, ((byte & 0x80) << 8) | (magnitude << 7))[0] * _E4M3_PER_FP16
    return select(magnitude == 0x7F, Float32(math.nan), value)
