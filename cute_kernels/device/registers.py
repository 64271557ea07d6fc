"""An array in a thread's registers, whose indices are known while the kernel is traced.

Unlike a list, it can be changed inside a dynamic loop or branch. So can the DSL's register tensor,
but an accumulator has thousands of accesses, and lowering their coordinates slows each compile.
"""

from collections.abc import Sequence
from typing import Any

from cutlass import cute
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm

from cute_kernels.device.integers import raw


class Registers:
    """Not a dataclass, or the DSL would carry every address through each loop."""

    def __init__(self, addresses: Sequence[ir.Value], kind: Any) -> None:
        self.addresses, self.kind = addresses, kind

    @staticmethod
    def empty(count: int, kind: Any) -> "Registers":
        start, element = cute.make_rmem_tensor(count, kind).iterator.llvm_ptr, kind.mlir_type
        addresses = [
            llvm.getelementptr(start.type, start, [], [i], element, 0) for i in range(count)
        ]
        return Registers(addresses, kind)

    def after(self, count: int) -> "Registers":
        return Registers(self.addresses[count:], self.kind)

    def __getitem__(self, index: int) -> Any:
        return self.kind(llvm.load(self.kind.mlir_type, self.addresses[index]))

    def __setitem__(self, index: int, value: Any) -> None:
        assert type(value) is self.kind, f"{type(value)} in a register of {self.kind}"
        llvm.store(raw(value), self.addresses[index])
