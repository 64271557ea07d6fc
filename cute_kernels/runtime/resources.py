"""What a compiled kernel uses of an SM, read from its cubin without a GPU or the CUDA toolkit."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass

# A cubin is an ELF file. Sections of this type hold the attributes that ptxas records.
_SHT_CUDA_INFO = 0x70000000
_EIATTR_FRAME_SIZE = 0x11
_EIATTR_REGCOUNT = 0x2F
_EIFMT_SIZED = 4


@dataclass(frozen=True)
class Resources:
    registers: int  # Per thread at launch, before warp groups trade them with setmaxnreg.
    smem_bytes: int
    spill_bytes: int  # Local memory per thread: spills, and arrays indexed at run time.


def read_resources(cubin: bytes, smem_bytes: int) -> Resources:
    """Shared memory is asked for at launch, so the cubin does not know its size."""
    return Resources(
        registers=max(_values(cubin, _EIATTR_REGCOUNT)),
        smem_bytes=smem_bytes,
        spill_bytes=max(_values(cubin, _EIATTR_FRAME_SIZE)),
    )


def _values(cubin: bytes, wanted: int) -> Iterator[int]:
    """An attribute's value for each function in the cubin."""
    for position, end in _info_sections(cubin):
        while position < end:
            form, attribute, size = struct.unpack_from("<BBH", cubin, position)
            if attribute == wanted:
                _symbol, value = struct.unpack_from("<II", cubin, position + 4)
                yield value
            position += 4 + (size if form == _EIFMT_SIZED else 0)


def _info_sections(cubin: bytes) -> Iterator[tuple[int, int]]:
    table, header_size, count = struct.unpack_from("<40xQ10xHH", cubin)
    for index in range(count):
        kind, start, size = struct.unpack_from("<4xI16xQQ", cubin, table + index * header_size)
        if kind == _SHT_CUDA_INFO:
            yield start, start + size
