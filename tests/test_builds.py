"""Every tile that can be chosen, compiled to a real binary for each target. Needs no GPU."""

import itertools
import os
import re
import shutil
import subprocess
import sysconfig
from dataclasses import replace

import pytest

from cute_kernels.attention.backward_launch import kernels
from cute_kernels.attention.config import ForwardKernel, SideKernel, padded_dim
from cute_kernels.attention.extras import Features
from cute_kernels.attention.tiles import all_forward_tiles
from cute_kernels.gemm.config import Epilogue, GemmKernel
from cute_kernels.gemm.tiles import all_tiles
from cute_kernels.runtime.compiler import build
from cute_kernels.runtime.gpu import TARGETS

DTYPES = ["bfloat16", "float16"]
DIMS = sorted({padded_dim(dim) for dim in range(8, 257, 8)})
UNEQUAL_DIMS = [(padded_dim(192), padded_dim(128)), (DIMS[0], DIMS[-1]), (DIMS[-1], DIMS[0])]

OPTIONS = [
    "cu_seqlens_q cu_seqlens_k",
    "q_valid kv_valid",
    "segment_ids",
    "mask_bits mask_cells",
    "bias",
    "alibi_slopes",
    "sinks softcap",
    "seed dropout_p",
]

# An open fault: the addresses of a bias's elements take 2 and 4 registers too many.
KNOWN_SPILLS = {
    "attention_forward_sm90_bf16_d128_v128_bias_128x128",
    "attention_dqkv_sm90_bf16_d128_v128_bias_128x64",
}

# Tiles take these in turn. Between them they hold every layout, dtype and kind of output.
GEMM_VARIANTS = [
    # dtype, out_dtype, a_k_major, b_k_major, batched
    ("bfloat16", "bfloat16", True, True, False),
    ("float16", "float32", True, False, True),
    ("bfloat16", "float32", False, False, False),
    ("float16", "float16", False, True, True),
]

# GPUs that run the arch-80 kernels without being one of TARGETS.
NEWER_GPUS = [
    replace(TARGETS["sm_80"], target="sm_90a"),  # Under CUTE_KERNELS_ARCH.
    replace(TARGETS["sm_80"], target="sm_100", smem_limit=227 * 1024),
    replace(TARGETS["sm_86"], target="sm_120"),
]

# Instructions by their SASS names.
MMA_SYNC, LDMATRIX, CP_ASYNC = "HMMA", "LDSM", "LDGSTS"
WGMMA, TMA_LOAD, TMA_STORE, STMATRIX = "HGMMA", "UTMALDG", "UTMASTG", "STSM"
REQUIRED = {80: {MMA_SYNC, LDMATRIX, CP_ASYNC}, 90: {WGMMA, TMA_LOAD}}
FORBIDDEN = {80: {WGMMA, TMA_LOAD, TMA_STORE, STMATRIX}, 90: {MMA_SYNC}}


def gemm_sample(gpu, turn):
    """Each tile and each variant at least once. Another `turn` pairs them differently."""
    tiles = list(all_tiles(gpu))
    for index in range(max(len(tiles), len(GEMM_VARIANTS))):
        variant = GEMM_VARIANTS[(index + turn) % len(GEMM_VARIANTS)]
        yield GemmKernel(*variant, tiles[index % len(tiles)])
    fused = Epilogue(alpha=True, bias="bfloat16", activation="swiglu")
    yield GemmKernel(*GEMM_VARIANTS[0], tiles[0], "rows", split=True, epilogue=fused)
    yield GemmKernel(*GEMM_VARIANTS[0], tiles[-1], "strided", True, True, Epilogue(c="float32"))


def attention_sample(gpu, turn):
    """Each tile at dims 64 and 128, and at the largest that take it: registers are scarcest."""
    found = {}
    for dims in [(dim, dim) for dim in DIMS] + UNEQUAL_DIMS:
        for tile in all_forward_tiles(gpu, *dims):
            config = ForwardKernel(DTYPES[(turn + len(found)) % 2], *dims, tile)
            found[tile, dims if dims[0] in (64, 128) or dims[0] != dims[1] else None] = config
    return found.values()


def option_sample(gpu, turn):
    """Every option alone. The targets take turns at them, but for Hopper's own kernels."""
    for names in OPTIONS if gpu.arch == 90 else OPTIONS[turn::3]:
        features = Features.of(gpu.arch, names.split(), "bfloat16" if names == "bias" else "")
        yield ForwardKernel(
            "bfloat16", 128, 128, all_forward_tiles(gpu, 128, 128, features)[0], features
        )
        yield from kernels(gpu, "bfloat16", 128, 128, False, features, wants_dbias=names == "bias")


def backward_sample(gpu, turn):
    """Each pass's tiles at the largest dims that take them, where registers are scarcest."""
    found = {}
    for dims in [(dim, dim) for dim in DIMS] + UNEQUAL_DIMS:
        for separate_dq in False, True:
            for config in kernels(gpu, DTYPES[turn % 2], *dims, separate_dq):
                found[config.gradients, config.tile, dims[0] == dims[1]] = config
    return found.values()


def cases():
    for turn, gpu in enumerate(TARGETS.values()):
        for sample in gemm_sample, attention_sample, backward_sample, option_sample:
            for config in sample(gpu, turn):
                yield gpu, config
    for turn, gpu in enumerate(NEWER_GPUS):
        yield gpu, next(gemm_sample(gpu, turn))
        yield gpu, ForwardKernel("bfloat16", 128, 128, next(iter(all_forward_tiles(gpu, 128, 128))))


def disassemble(cubin, folder):
    search = [f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin", *os.get_exec_path()]
    nvdisasm = shutil.which("nvdisasm", path=os.pathsep.join(search))
    assert nvdisasm, "nvdisasm is missing: install the project with its dev extra"
    path = folder / "kernel.cubin"
    path.write_bytes(cubin)
    return subprocess.check_output([nvdisasm, "--print-code", path], text=True)


def opcodes(sass):
    return set(re.findall(r"/\*[0-9a-f]+\*/\s+(?:@\S+\s+)?(\w+)", sass))


def wgmma_is_serialised(sass):
    """ptxas does this to a whole kernel, without failing, if it cannot prove the registers safe.

    Normally only the last wgmma of a batch signals the scoreboard (gsb0) that a wait looks at.
    """
    return all("gsb0" in line for line in sass.splitlines() if WGMMA in line)


@pytest.mark.parametrize(
    ("gpu", "config"),
    [pytest.param(gpu, config, id=f"{gpu.target}-{config.name}") for gpu, config in cases()],
)
def test_build(gpu, config, tmp_path, request):
    built = build(config, gpu.target)
    assert 0 < built.resources.smem_bytes <= gpu.smem_limit

    sass = disassemble(built.cubin, tmp_path)
    assert re.findall(r"\.target\s+(\w+)", sass) == [gpu.target]
    used = opcodes(sass)
    assert REQUIRED[gpu.arch] - used == set()
    assert FORBIDDEN[gpu.arch] & used == set()
    if gpu.arch == 90:
        assert not wgmma_is_serialised(sass)

    if gpu.arch == 90 and config.name in KNOWN_SPILLS:
        request.applymarker(pytest.mark.xfail(strict=True, reason="a bias spills a few registers"))
    assert built.resources.spill_bytes == 0


@pytest.mark.parametrize("gpu", [*TARGETS.values(), *NEWER_GPUS], ids=lambda gpu: gpu.target)
def test_every_combination_fits_shared_memory(gpu):
    """The builds are a sample, but sizes need no compile."""
    configs = [
        GemmKernel("float16", out_dtype, *flags, tile)
        for out_dtype in ["float16", "float32"]
        for flags in itertools.product([False, True], repeat=3)
        for tile in all_tiles(gpu)
    ]
    for dim, v_dim in itertools.product(DIMS, DIMS):
        tiles = list(all_forward_tiles(gpu, dim, v_dim))
        assert tiles, f"no tile for head dims {dim} and {v_dim}"
        configs += [ForwardKernel("float16", dim, v_dim, tile) for tile in tiles]
        configs += kernels(gpu, "float16", dim, v_dim, False) + kernels(
            gpu, "float16", dim, v_dim, True
        )
    assert [config.name for config in configs if config.smem_bytes > gpu.smem_limit] == []


@pytest.mark.parametrize("step", ["Prepare", "Finish", "SumGroups"])
@pytest.mark.parametrize("gpu", TARGETS.values(), ids=lambda gpu: gpu.target)
def test_side_passes_build(gpu, step):
    assert build(SideKernel(step, "float16", gpu.arch), gpu.target).resources.spill_bytes == 0
