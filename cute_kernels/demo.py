"""One GEMM and one attention: checked and timed on a GPU, or only compiled without one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Column, Table
from torch.nn.functional import scaled_dot_product_attention

import cute_kernels as ck
from cute_kernels.attention.heuristics.forward import choose_forward_tile
from cute_kernels.attention.kernels.config import ForwardKernel
from cute_kernels.attention.kernels.params import Window
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.heuristics.search import choose
from cute_kernels.gemm.kernels.config import GemmKernel
from cute_kernels.runtime import compiler, timing
from cute_kernels.runtime.gpu import TARGETS, Gpu

DEVICE = "cuda"
SIZE = 4096  # The GEMM's M, N and K, and attention's length.
BATCH, HEADS, DIM = 4, 16, 128


@dataclass(frozen=True)
class Problem:
    name: str
    flops: int
    make_inputs: Callable[[], timing.Inputs]
    ours: timing.Call
    peer_name: str
    peer: timing.Call


def demo() -> None:
    """Check and time a GEMM and an attention. Without a GPU, compile them for each target."""
    if torch.cuda.is_available():
        run_kernels(Console())
    else:
        compile_kernels(Console())


def run_kernels(console: Console) -> None:
    console.print(f"{torch.cuda.get_device_name()}, bf16 inputs.", highlight=False)
    torch.manual_seed(0)
    table = _table("problem", "kernel", "µs", "TFLOP/s", "error")
    for problem in track(_problems(), "Running", console=console, transient=True):
        contenders = {"ours": problem.ours, problem.peer_name: problem.peer}
        sets = timing.input_sets(problem.make_inputs)
        exact = problem.peer(*(tensor.float() for tensor in sets[0]))
        errors = {
            name: (call(*sets[0]) - exact).abs().max().item() for name, call in contenders.items()
        }
        if not errors["ours"] <= 2 * errors[problem.peer_name]:  # NaN fails too.
            raise SystemExit(f"Wrong result for {problem.name}. Largest errors: {errors}")
        for name, time in timing.gpu_times(contenders, sets).items():
            cells = f"{time:.1f}", f"{problem.flops / time / 1e6:.0f}", f"{errors[name]:.2g}"
            table.add_row(problem.name if name == "ours" else "", name, *cells)
    console.print(table)
    console.print("Both are right: the largest error against fp32 is within twice PyTorch's.")


def compile_kernels(console: Console) -> None:
    console.print("PyTorch sees no CUDA GPU, so the kernels are compiled but not run.")
    table = _table("target", "kernel", "registers", "shared KiB")
    jobs = [(gpu, config) for gpu in TARGETS.values() for config in _configs(gpu)]
    for gpu, config in track(jobs, "Compiling", console=console, transient=True):
        used = compiler.build(config, gpu.target).resources
        table.add_row(gpu.target, config.name, str(used.registers), f"{used.smem_bytes / 1024:.1f}")
    console.print(table)


def _problems() -> list[Problem]:
    normal = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)
    gemm = Problem(
        name=f"GEMM {SIZE}x{SIZE}x{SIZE}",
        flops=2 * SIZE**3,
        make_inputs=lambda: (normal(SIZE, SIZE), normal(SIZE, SIZE).T),
        ours=ck.matmul,
        peer_name="cuBLAS",
        peer=torch.matmul,
    )
    attention = Problem(
        name=f"causal attention {BATCH}x{SIZE}x{HEADS}x{DIM}",
        flops=2 * BATCH * HEADS * SIZE**2 * DIM,
        make_inputs=lambda: tuple(normal(BATCH, SIZE, HEADS, DIM) for _ in "qkv"),
        ours=partial(ck.flash_attention, causal=True),
        peer_name="SDPA",
        peer=_causal_sdpa,
    )
    return [gemm, attention]


def _causal_sdpa(*qkv: torch.Tensor) -> torch.Tensor:
    q, k, v = (tensor.transpose(1, 2) for tensor in qkv)
    return scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


def _configs(gpu: Gpu) -> tuple[GemmKernel, ForwardKernel]:
    """The kernels that `_problems` would run on `gpu`."""
    call = GemmProblem(
        SIZE, SIZE, SIZE, 1, ("bfloat16",) * 2, "bfloat16", True, True, False, "rows", True
    )
    attention_tile = choose_forward_tile(gpu, DIM, DIM, SIZE, SIZE, BATCH * HEADS, Window(right=0))
    return (
        choose(gpu, call).kernel,
        ForwardKernel("bfloat16", DIM, DIM, attention_tile),
    )


def _table(first: str, second: str, *figures: str) -> Table:
    columns = (Column(header, justify="right") for header in figures)
    return Table(first, Column(second, overflow="fold"), *columns, box=box.SIMPLE_HEAD)
