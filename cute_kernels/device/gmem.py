"""Batches of matrices in global memory, and the fake tensors that stand for them in a compile."""

import math
from collections.abc import Sequence
from typing import Any

from cutlass import (
    BFloat16,
    Float8E4M3FN,
    Float8E5M2,
    Float16,
    Float32,
    Int8,
    Int16,
    Int32,
    Int64,
    TFloat32,
    Uint8,
    cute,
)

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index, minimum, select

DTYPES = {"float16": Float16, "bfloat16": BFloat16, "float32": Float32}
DTYPES |= {"uint8": Uint8, "int32": Int32, "int64": Int64, "int8": Int8, "int16": Int16}
DTYPES |= {"float8_e4m3fn": Float8E4M3FN, "float8_e5m2": Float8E5M2, "tfloat32": TFloat32}


def fake_tensor(dtype: str, rank: int, align: int = 16) -> cute.Tensor:
    """A tensor of any sizes and strides. `matrices` adds what the config knows of its layout."""
    shape = tuple(cute.sym_int32() for _ in range(rank))
    strides = tuple(cute.sym_int64() for _ in range(rank))
    return cute.runtime.make_fake_tensor(DTYPES[dtype], shape, strides, assumed_align=align)


def matrices(tensor: cute.Tensor, modes: Sequence[int]) -> cute.Tensor:
    """Views `tensor` with its `modes` as (line, contiguous, *batch)."""
    shape = tuple(tensor.shape[mode] for mode in modes)
    strides = tuple(1 if i == 1 else tensor.stride[mode] for i, mode in enumerate(modes))
    return cute.make_tensor(tensor.iterator, cute.make_layout(shape, stride=strides))


def broadcast(tensor: cute.Tensor) -> cute.Tensor:
    """Any coordinate will then do in a dimension of size 1, whatever its stride was."""
    pairs = zip(tensor.shape, tensor.stride, strict=True)
    strides = tuple(select(size > 1, Int64(stride), Int64(0)) for size, stride in pairs)
    return cute.make_tensor(tensor.iterator, cute.make_layout(tensor.shape, stride=strides))


def field_of(records: cute.Tensor, dtype: str, first: int, end: int) -> cute.Tensor:
    """Views those bytes of the last dimension, which is contiguous, as elements of `dtype`."""
    kind, (*sizes, _), (*strides, _) = DTYPES[dtype], records.shape, records.stride
    size, start = kind.width // 8, Int64(records.iterator.toint()) + first
    pointer = cute.make_ptr(kind, start, cute.AddressSpace.gmem, assumed_align=size)
    strides = [stride >> size // 2 for stride in strides]
    return cute.make_tensor(
        pointer, cute.make_layout((*sizes, (end - first) // size), stride=(*strides, 1))
    )


def itemsize(tensor: cute.Tensor) -> int:
    return tensor.element_type.width // 8


def nbytes(tensor: cute.Tensor) -> Int64:
    return math.prod(map(Int64, tensor.shape)) * itemsize(tensor)


def address_of(tensor: cute.Tensor, coordinates: Sequence[Index]) -> Int64:
    """In 64 bits throughout: a tensor may hold more than 2^31 elements."""
    offset: Any = Int64(0)
    for coordinate, stride in zip(coordinates, tensor.stride, strict=True):
        offset += Int64(Int32(coordinate)) * stride
    return Int64(tensor.iterator.toint()) + offset * itemsize(tensor)


def nearest_address(tensor: cute.Tensor, coordinates: Sequence[Index]) -> Int64:
    """Coordinates past the end give the last element, so a dimension of size 1 broadcasts."""
    inside = [minimum(x, size - 1) for x, size in zip(coordinates, tensor.shape, strict=True)]
    return address_of(tensor, inside)


def read(tensor: cute.Tensor, coordinates: Sequence[Index]) -> Any:
    """The element at `nearest_address`."""
    return read_at(tensor.element_type, nearest_address(tensor, coordinates))


def read_at(kind: Any, address: Int64) -> Any:
    """One element, widened to 32 bits if it has fewer."""
    if kind.width >= 32:
        return ptx.load(address, kind)[0]
    word = ptx.load_unsigned(address, kind.width)
    return word if kind is Uint8 else ptx.unpack(kind, word)[0]


def read_pair(kind: Any, address: Int64) -> list[Float32]:
    """Two floats of any width, aligned as one."""
    if kind is Float32:
        return ptx.load(address, kind, 2)
    return ptx.unpack(kind, ptx.load(address, Int32)[0])


def read_floats(matrix: cute.Tensor, at: Sequence[Index], count: int) -> list[Float32]:
    """One element, or eight that are aligned."""
    address, dtype = address_of(matrix, at), matrix.element_type
    if count == 1:
        return [read_at(dtype, address)]
    if dtype is Float32:
        return [x for offset in (0, 16) for x in ptx.load(address + offset, Float32, 4)]
    return [x for word in ptx.load(address, Int32, 4) for x in ptx.unpack(dtype, word)]


def write_floats(matrix: cute.Tensor, at: Sequence[Index], values: Sequence[Float32]) -> None:
    """Likewise, in 16 bits."""
    dtype, pairs = matrix.element_type, [*values, *values][: max(len(values), 2)]
    words = [ptx.pack(dtype, *pairs[i : i + 2]) for i in range(0, len(pairs), 2)]
    ptx.store(address_of(matrix, at), words if len(values) > 1 else [Int16(words[0])])
