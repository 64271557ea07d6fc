"""The tensor memory accelerator (TMA): copies of whole boxes between global and shared memory.

A load fills what lies outside the tensor with zeros and a store drops it, so ragged edges need no
code. Every function here is called by a whole warp, of which one lane issues the copy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int16, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index


@dataclass(frozen=True)
class TensorMap:
    """The descriptor of a `gmem.matrices` view, for boxes of `lines` lines of one panel."""

    atom: cute.CopyAtom
    coordinates: cute.Tensor
    lines: Constexpr[int]
    span: Constexpr[int]

    @staticmethod
    def of(op: Any, matrices: cute.Tensor, lines: int, span: int) -> "TensorMap":
        dtype = matrices.element_type
        box, swizzle = _box_layout(dtype, lines, span)
        strides = [s if isinstance(s, int) else cute.assume(s, 4) for s in matrices.stride]
        layout = cute.make_layout(matrices.shape, stride=tuple(strides))
        atom, coordinates = cpasync.make_tiled_tma_atom(
            op,
            cute.make_tensor(matrices.iterator, layout),
            cute.make_composed_layout(swizzle, 0, box),
            box.shape,
        )
        return TensorMap(atom, coordinates, lines, span)

    @property
    def dtype(self) -> Any:
        return self.atom.value_type

    def prefetch(self) -> None:
        cpasync.prefetch_descriptor(self.atom)

    def load(self, address: Int32, origin: Sequence[Index], barrier: Int32, ctas: int = 1) -> None:
        """Starts a load, to this address and barrier in each of the cluster's first `ctas` CTAs."""
        box, source = self._views(address, origin)
        mask = {"mcast_mask": Int16(2**ctas - 1)} if ctas > 1 else {}
        pointer = cute.make_ptr(Int64, barrier, cute.AddressSpace.smem, assumed_align=8)
        cute.copy(self.atom, source, box, tma_bar_ptr=pointer, **mask)

    def store(self, address: Int32, origin: Sequence[Index]) -> None:
        cute.copy(self.atom, *self._views(address, origin))

    def _views(self, address: Int32, origin: Sequence[Index]) -> tuple[cute.Tensor, cute.Tensor]:
        layout, swizzle = _box_layout(self.dtype, self.lines, self.span)
        pointer = cute.make_ptr(self.dtype, address, cute.AddressSpace.smem, assumed_align=1024)
        box = cute.make_tensor(cute.recast_ptr(pointer, swizzle, self.dtype), layout)
        shifted = cute.domain_offset(tuple(origin), self.coordinates)
        region = cute.local_tile(shifted, layout.shape, (0,) * len(origin))
        alone = cute.make_layout(1)
        return cpasync.tma_partition(
            self.atom, 0, alone, cute.group_modes(box, 0, 2), cute.group_modes(region, 0, 2)
        )


def load_bytes(address: Int32, source: Int64, size: Index, barrier: Int32) -> None:
    """Starts loading a plain run of bytes, which needs no descriptor."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    with cute.arch.elect_one():
        ptx.asm(text, [address, source, size, barrier])


def add_bytes(destination: Int64, address: Int32, size: Index) -> None:
    """Starts adding a plain run of floats to global memory, atomically."""
    text = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;"
    with cute.arch.elect_one():
        ptx.asm(text, [destination, address, size])


def _box_layout(dtype: Any, lines: int, span: int) -> tuple[cute.Layout, cute.Swizzle]:
    width = span * 8 // dtype.width
    swizzle = cute.make_swizzle((span // 16).bit_length() - 1, 4, 3)
    return cute.make_layout((lines, width), stride=(width, 1)), swizzle
