"""From a config to its operator."""

from typing import Any, overload

import torch

from cute_kernels.operators import build, fields, tuning_file
from cute_kernels.operators.attention import AttentionConfig, AttentionOperator
from cute_kernels.operators.gemm import GemmConfig, GemmOperator
from cute_kernels.runtime.gpu import TARGETS, Gpu, current_gpu, named_gpu

Config = GemmConfig | AttentionConfig


@overload
def compile(
    config: GemmConfig, target: str | None = None, tune: bool = False, *, jobs: int = 1
) -> GemmOperator: ...


@overload
def compile(
    config: AttentionConfig, target: str | None = None, tune: bool = False, *, jobs: int = 1
) -> AttentionOperator: ...


def compile(config: Config, target: str | None = None, tune: bool = False, *, jobs: int = 1) -> Any:
    """Builds every kernel that `config` can need at any sizes, and returns the function to call.

    Args:
        target: such as "sm_80" or "sm_90", and then no GPU is needed. By default the current GPU.
        tune: at the first call in each class of sizes, time the candidates on that call's inputs,
            unless the tuning file already has a winner.
        jobs: how many kernels compile at once, each in a process of its own.
    """
    fields.one_of("tune", tune, (False, True))
    jobs = fields.count("jobs", jobs)
    op = operator_for(config, target_gpu(target), tune)
    if tune:
        tuning_file.read()  # a damaged file is reported before the wait
    build.fill([(kernel, op.target) for kernel in op.kernels], jobs)
    return op


def operator_for(config: Config, gpu: Gpu, tune: bool = False) -> Any:
    """The operator, with nothing built yet."""
    if isinstance(config, GemmConfig):
        return GemmOperator(config, gpu, tune)
    if isinstance(config, AttentionConfig):
        return AttentionOperator(config, gpu, tune)
    raise TypeError(f"config is {config!r}; it must be a GemmConfig or an AttentionConfig")


def target_gpu(target: str | None) -> Gpu:
    if target is not None:
        return named_gpu(target)
    if not torch.cuda.is_available():
        raise ValueError(
            f"PyTorch sees no CUDA GPU, so a target must be given, such as {', '.join(TARGETS)}"
        )
    return current_gpu(torch.cuda.current_device())
