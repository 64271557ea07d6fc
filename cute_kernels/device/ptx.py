"""Inline PTX, for the instructions that the DSL lacks or does not emit reliably.

Addresses are integers: Int32 in shared memory, Int64 in global memory.
"""

from collections.abc import Sequence
from typing import Any

import cutlass
from cutlass import BFloat16, Boolean, Float16, Float32, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from cute_kernels.device.integers import Flag, Index

TYPE_NAMES = {Float16: "f16", BFloat16: "bf16", Float32: "f32"}


def asm(
    text: str,
    inputs: Sequence[Any] = (),
    outputs: Sequence[Any] = (),
    *,
    updates: Sequence[Any] = (),
    when: Flag = True,
    pure: bool = False,
    memory: bool = True,
) -> list[Any]:
    """Emits `text`, and returns new values of the types `outputs`, then those of `updates`.

    Operands `$0, $1, ...` are numbered in the order outputs, updates, inputs. `when` predicates a
    single instruction. The compiler may move or drop a `pure` one, and may move loads and stores
    across one that touches no `memory`.
    """
    values = [cutlass.as_numeric(value) for value in inputs]
    types = [*outputs, *map(type, updates)]
    if when is not True:
        text = f"@${len(types) + len(values)} {text}"
        values.append(Boolean(when))
    constraints = [f"={_register_class(kind)}" for kind in types]
    constraints += [_register_class(type(value)) for value in values]
    constraints += [str(len(outputs) + i) for i in range(len(updates))]
    constraints += ["~{memory}"] * (memory and not pure)
    members = [kind.mlir_type for kind in types]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(members) if len(members) > 1 else next(iter(members), None),
        [value.ir_value() for value in (*values, *updates)],
        text,
        ",".join(constraints),
        has_side_effects=not pure,
    )
    return [kind(_member(result, members, i)) for i, kind in enumerate(types)]


def _register_class(kind: Any) -> str:
    return "f" if kind is Float32 else {1: "b", 16: "h", 32: "r", 64: "l"}[kind.width]


def _member(result: ir.Value, members: list[ir.Type], index: int) -> ir.Value:
    return llvm.extractvalue(members[index], result, [index]) if len(members) > 1 else result


def operands(first: int, count: int) -> str:
    """The vector `{$first, ...}`."""
    return "{" + ", ".join(f"${first + i}" for i in range(count)) + "}"


def lane() -> Int32:
    return cute.arch.thread_idx()[0] & 31


def warp() -> Int32:
    """The warp's index, by a shuffle: what derives from it can then live in uniform registers."""
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0] >> 5)


def keep_branch() -> None:
    """Marks a warp-uniform branch that is seldom taken.

    For Ampere, ptxas turns even a hundred instructions into predicated ones, which take their issue
    slots every time. It does not with this one among them, which only signals to a profiler.
    """
    asm("pmevent 0;")


def here(value: Index) -> Int32:
    """`value`, so that nothing derived from it is computed earlier and then held in registers."""
    return asm("", updates=[Int32(value)], memory=False)[0]


def pack(dtype: Any, low: Float32, high: Float32) -> Int32:
    """Rounds two floats into one register. The DSL's own cast may convert them one by one."""
    text = f"cvt.rn.{TYPE_NAMES[dtype]}x2.f32 $0, $2, $1;"
    return asm(text, [low, high], [Int32], pure=True)[0]


def exp2(x: Float32) -> Float32:
    return asm("ex2.approx.ftz.f32 $0, $1;", [x], [Float32], pure=True)[0]


def log2(x: Float32) -> Float32:
    return asm("lg2.approx.ftz.f32 $0, $1;", [x], [Float32], pure=True)[0]


def fma(a: Float32, b: Float32, c: Float32) -> Float32:
    return asm("fma.rn.ftz.f32 $0, $1, $2, $3;", [a, b, c], [Float32], pure=True)[0]


def low_bits(count: Index) -> Int32:
    """A word whose lowest `count` >= 0 bits are set; all of them from 32 on."""
    return asm("bmsk.clamp.b32 $0, 0, $1;", [count], [Int32], pure=True)[0]


def load_matrices(address: Int32, transposed: bool) -> list[Int32]:
    """Four 8 x 8 matrices from shared memory. Lane 8i + r gives the address of row r of the i-th."""
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    return asm(f"{text} {operands(0, 4)}, [$4];", [address], [Int32] * 4)


def store_matrices(address: Int32, words: Sequence[Int32]) -> None:
    """The reverse of `load_matrices`. Hopper only."""
    asm(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$0], {operands(1, 4)};", [address, *words])


def store(address: Int32 | Int64, values: Sequence[Any], when: Flag = True) -> None:
    """One vector store, to shared or global memory as the address's type says."""
    space = "global" if isinstance(address, Int64) else "shared"
    vector = f".v{len(values)}" * (len(values) > 1)
    text = f"st.{space}{vector}.b{values[0].width} [$0], {operands(1, len(values))};"
    asm(text, [address, *values], when=when)


def copy_async(destination: Int32, source: Int64, size: Index | Flag, when: Flag = True) -> None:
    """Starts filling 16 bytes of shared memory: `size` of them from `source`, the rest with 0.

    A flag for `size` means all or nothing, and takes fewer instructions.
    """
    amount = size ^ True if isinstance(size, Boolean) else size  # the flag says "ignore source"
    text = "cp.async.cg.shared.global.L2::128B [$0], [$1], 16, $2;"
    asm(text, [destination, source, amount], when=when)
