"""Registers that pass from each thread of one warpgroup to its twin in another."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cute_kernels.device import ptx
from cute_kernels.device.integers import Index
from cute_kernels.device.pipeline import Pipeline
from cute_kernels.device.smem import SharedMemory

WARP_BYTES = 32 * 4  # of each register


@dataclass(frozen=True)
class Handover:
    address: Int32  # of this thread's first four
    pipeline: Pipeline

    @staticmethod
    def allocate(smem: SharedMemory, buffer: Int32) -> "Handover":
        """`buffer` belongs to this warp and its twin."""
        return Handover(buffer + 16 * ptx.lane(), Pipeline.allocate(smem, 1, readers=4, writers=4))

    def give(self, step: Index, values: Sequence[Any]) -> None:
        """A multiple of four."""
        self.pipeline.reserve(step)
        self._write(step, values)

    def take(self, step: Index, kind: Any, count: int) -> list[Any]:
        values = self._read(step, kind, count)
        cute.arch.sync_warp()
        self.pipeline.release(step)
        return values

    def _write(self, step: Index, values: Sequence[Any]) -> None:
        for i in range(0, len(values), 4):
            ptx.store(self.address + WARP_BYTES * i, values[i : i + 4])
        cute.arch.sync_warp()
        self.pipeline.expect(step, 0)

    def _read(self, step: Index, kind: Any, count: int) -> list[Any]:
        self.pipeline.wait(step)
        vectors = [ptx.load(self.address + WARP_BYTES * i, kind, 4) for i in range(0, count, 4)]
        return [value for vector in vectors for value in vector]


@dataclass(frozen=True)
class Relay(Handover):
    """Back and forth: whoever takes a step gives the next, and so knows the buffer to be free.

    Each direction has a barrier of its own, since a warp may come to take before the others of its
    warpgroup have given.
    """

    @staticmethod
    def allocate(smem: SharedMemory, buffer: Int32) -> "Relay":
        return Relay(buffer + 16 * ptx.lane(), Pipeline.allocate(smem, 2, readers=4, writers=4))

    def give(self, step: Index, values: Sequence[Any]) -> None:
        self._write(step, values)

    def take(self, step: Index, kind: Any, count: int) -> list[Any]:
        return self._read(step, kind, count)
