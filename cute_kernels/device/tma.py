"""The tensor memory accelerator (TMA): copies of whole boxes between global and shared memory.

A load fills what lies outside the tensor with zeros and a store drops it, so ragged edges need no
code. Boxes are copied by one elected lane, and their origin is (line, offset, *batch).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Constexpr, Int16, Int32, Int64, cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.experimental.cuda import tensor_map

from cute_kernels.device import gmem, ptx
from cute_kernels.device.integers import Flag, Index, select

# L2 policies as the hardware encodes them. Numbers can stay among the kernel's parameters.
EVICT_NORMAL, EVICT_FIRST = 0x1000 << 48, 0x12F0 << 48


def bind_context() -> None:
    """Comes before a launcher's first `TensorMap`. The driver encodes none without a context.

    A thread that has not called CUDA yet, such as autograd's, has none until it sets its device.
    """
    one, pointer = Int64(1).ir_value(), llvm.PointerType.get()
    device = llvm.alloca(pointer, one, Int32.mlir_type)
    cute.ffi(name="_cudaGetDevice", params_types=[pointer], return_type=Int32)(device)
    set_device = cute.ffi(name="_cudaSetDevice", params_types=[Int32], return_type=Int32)
    set_device(Int32(llvm.load(Int32.mlir_type, device)))


class _Descriptor:
    """Stays among the kernel's parameters, where TMA reads it. A copy would be of no use."""

    def __init__(self, value: ir.Value) -> None:
        self.value = value

    def __extract_mlir_values__(self) -> list[ir.Value]:
        return [self.value]

    def __new_from_mlir_values__(self, values: list[ir.Value]) -> "_Descriptor":
        return _Descriptor(values[0])

    def __extract_mlir_attributes__(self) -> list[ir.Attribute]:
        return [ir.DictAttr.get({"cuda.grid_constant": ir.UnitAttr.get()})]


@dataclass(frozen=True)
class TensorMap:
    """The descriptor of a `gmem.matrices` view, for boxes of some lines of one panel."""

    descriptor: _Descriptor
    span: Constexpr[int]

    @staticmethod
    def of(matrices: cute.Tensor, lines: Index, span: int, kind: Any = None) -> "TensorMap":
        """With the `kind` TF32, a load rounds fp32 to that."""
        size, (height, width, *batch) = gmem.itemsize(matrices), matrices.shape
        # The driver checks even the stride of a size-1 dimension.
        pitch, _, *strides = (stride * size >> 4 for stride in gmem.broadcast(matrices).stride)
        encoded = tensor_map.create_tensor_map_tiled(
            Int64(matrices.iterator.toint()),
            kind or matrices.element_type,
            [Int64(extent) for extent in (width, height, *batch)],
            [pitch, *strides],
            [span // size, lines, *[1] * len(batch)],
            swizzle=tensor_map.TensorMapSwizzle[f"s{span}b"],
            l2_promotion=tensor_map.TensorMapL2Promotion.l2_128b,
        )
        return TensorMap(_Descriptor(encoded.value), span)

    @property
    def address(self) -> Int64:
        return Int64(tensor_map.TensorMap(self.descriptor.value).get_ptr().toint())

    def prefetch(self) -> None:
        ptx.asm("prefetch.tensormap [$0];", [self.address])


def l2_policy(once: Flag) -> Int64:
    """Bytes that are needed only `once` leave L2 first, and so push out nothing that is."""
    return select(once, Int64(EVICT_FIRST), Int64(EVICT_NORMAL))


def load(
    address: Int32,
    source: Int64,
    origin: Sequence[Index],
    barrier: Int32,
    ctas: Index | None = None,
    when: Flag = True,
    policy: Int64 | None = None,
) -> None:
    """Starts a load. With `ctas`, to this address and barrier in each CTA that has its bit set."""
    text = "cp.async.bulk.tensor.{rank}.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands, inputs = "[$0], {box}, [$1]", [address, barrier]
    if ctas is not None:
        text, operands = f"{text}.multicast::cluster", f"{operands}, $2"
        inputs.append(Int16(ctas))
    _issue(text, operands, inputs, (source, origin), when, policy)


def load_to_l2(source: Int64, origin: Sequence[Index], when: Flag = True) -> None:
    _issue("cp.async.bulk.prefetch.tensor.{rank}.L2.global", "{box}", [], (source, origin), when)


def store(
    destination: Int64,
    origin: Sequence[Index],
    address: Int32,
    when: Flag = True,
    policy: Int64 | None = None,
    adds: bool = False,
) -> None:
    text = "cp.async.bulk.tensor.{rank}.global.shared::cta.bulk_group"
    if adds:
        text = "cp.reduce.async.bulk.tensor.{rank}.global.shared::cta.add.tile.bulk_group"
    _issue(text, "{box}, [$0]", [address], (destination, origin), when, policy)


def _issue(
    text: str,
    operands: str,
    inputs: list[Any],
    box: tuple[Int64, Sequence[Index]],
    when: Flag,
    policy: Int64 | None = None,
) -> None:
    if policy is not None:
        text, operands = f"{text}.L2::cache_hint", f"{operands}, ${len(inputs)}"
        inputs = [*inputs, policy]
    map, (line, offset, *batch), rank = box[0], (Int32(x) for x in box[1]), len(box[1])
    place = f"[${len(inputs)}, {ptx.operands(len(inputs) + 1, rank)}]"
    text = f"{text} {operands};".format(rank=f"{rank}d", box=place)
    ptx.asm(text, [*inputs, map, offset, line, *batch], when=when)


def load_bytes(
    address: Int32, source: Int64, size: Index, barrier: Int32, when: Flag = True
) -> None:
    """Starts loading a plain run of bytes, which needs no descriptor."""
    text = "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$0], [$1], $2, [$3];"
    ptx.asm(text, [address, source, size, barrier], when=when)


def load_bytes_to_l2(source: Int64, size: Index, when: Flag = True) -> None:
    ptx.asm("cp.async.bulk.prefetch.L2.global [$0], $1;", [source, size], when=when)


def store_bytes(destination: Int64, address: Int32, size: Index, when: Flag = True) -> None:
    text = "cp.async.bulk.global.shared::cta.bulk_group [$0], [$1], $2;"
    ptx.asm(text, [destination, address, size], when=when)


def add_bytes(destination: Int64, address: Int32, size: Index, when: Flag = True) -> None:
    """Starts adding a plain run of floats to global memory, atomically."""
    text = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], $2;"
    ptx.asm(text, [destination, address, size], when=when)
