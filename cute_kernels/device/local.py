"""A thread's local memory, for sums that it touches seldom and has no registers for."""

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Float32, Int32

from cute_kernels.device import ptx
from cute_kernels.device.integers import Flag


@dataclass(frozen=True)
class Carry:
    address: Int32

    @staticmethod
    def of(floats: int) -> "Carry":
        """A kernel has one at most."""
        text = f".local .align 16 .b8 carry[{4 * floats}]; mov.u32 $0, carry;"
        return Carry(ptx.asm(text, outputs=[Int32])[0])

    def after(self, floats: int) -> "Carry":
        return Carry(self.address + 4 * floats)

    def read(self, count: int) -> list[Float32]:
        """Two floats, or a multiple of four."""
        size = min(count, 4)
        text = f"ld.local.v{size}.f32 {ptx.operands(0, size)}, [${size}];"
        runs = [ptx.asm(text, [self.address + 4 * i], [Float32] * size) for i in range(0, count, 4)]
        return [x for run in runs for x in run]

    def write(self, values: Sequence[Float32], when: Flag = True) -> None:
        for i in range(0, len(values), 4):
            run = values[i : i + 4]
            text = f"st.local.v{len(run)}.f32 [$0], {ptx.operands(1, len(run))};"
            ptx.asm(text, [self.address + 4 * i, *run], when=when)
