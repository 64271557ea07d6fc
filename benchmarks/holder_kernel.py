"""The kernel of `benchmarks.holder`. A block's first thread polls, and the others wait for it."""

from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from benchmarks.holder import EXPIRED, RELEASED, STARTED, HolderKernel
from cute_kernels.device import gmem, ptx
from cute_kernels.device.launch import launch

THREADS = 1024
SLEEP_NS = 20_000


def now() -> Int64:
    """In nanoseconds."""
    return ptx.asm("mov.u64 $0, %globaltimer;", outputs=[Int64])[0]


def read(state: cute.Tensor, index: int) -> Int32:
    return ptx.asm("ld.relaxed.gpu.global.s32 $0, [$1];", [_address(state, index)], [Int32])[0]


def count(state: cute.Tensor, index: int) -> None:
    ptx.asm("red.relaxed.sys.global.add.s32 [$0], 1;", [_address(state, index)])


def _address(state: cute.Tensor, index: int) -> Int64:
    return gmem.address_of(state, [index])


class Holder:
    def __init__(self, config: HolderKernel) -> None:
        self.config = config

    def arguments(self) -> tuple[cute.Tensor, Int32, Int32]:
        return gmem.fake_tensor("int32", 1, align=4), Int32(0), Int32(0)

    @cute.jit
    def __call__(self, state: cute.Tensor, sms: Int32, limit_ms: Int32, stream: CUstream) -> None:
        name, smem = self.config.name, self.config.smem_bytes
        launch(self.kernel, (state, limit_ms), name, sms, THREADS, stream, smem=smem)

    @cute.kernel
    def kernel(self, state: cute.Tensor, limit_ms: Int32) -> None:
        if cute.arch.thread_idx()[0] == 0:
            deadline = now() + Int64(limit_ms) * 1_000_000
            count(state, STARTED)
            released = Int32(0)
            while (released == 0) & (now() < deadline):
                ptx.asm(f"nanosleep.u32 {SLEEP_NS};")
                released = read(state, RELEASED)
            if released == 0:
                count(state, EXPIRED)
        cute.arch.sync_threads()
