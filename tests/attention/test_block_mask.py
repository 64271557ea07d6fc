"""`ck.prepare_mask` and the packed format. One set of kernels serves every architecture."""

import itertools

import pytest
import torch
from torch.utils import _pytree as pytree

import cute_kernels as ck
from cute_kernels.attention.block_mask.api import transposed_bits, unpack_bits
from cute_kernels.attention.kernels.config import PackKernel, TransposeKernel
from cute_kernels.reference.block_mask import classify_cells, pack_bits
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from tests.support.harness import check_equal, on, poison_free_memory

everywhere = on("cpu", "native")


def draw(*shape, device):
    """Noise with a hidden corner and a visible one, so that there are cells of every kind."""
    mask = torch.rand(shape) < 0.5
    if len(shape) >= 2:
        mask[..., :128, 128:] = False
        mask[..., 128:, :192] = True
    return mask.to(device)


def check(mask, own=None):
    """`own` is the 4-D bool mask that should be packed, where that is not `mask` itself."""
    own = (mask if own is None else own).cpu().bool()
    bits, cells, transposed = pack_bits(own), classify_cells(own), pack_bits(own.mT)
    poison_free_memory(mask.device, bits.nbytes, cells.nbytes, transposed.nbytes)
    packed = ck.prepare_mask(mask)
    assert packed.shape == (1,) * (4 - mask.ndim) + mask.shape
    assert packed.bits.is_contiguous() and packed.cells.is_contiguous()
    check_equal(packed.bits.cpu(), bits)
    check_equal(packed.cells.cpu(), cells)
    check_equal(transposed_bits(packed.bits, packed.cells, *own.shape[2:]).cpu(), transposed)
    check_equal(unpack_bits(packed.bits, own.shape[3]).cpu(), own)


def test_reference_agrees_with_a_loop():
    mask = draw(1, 1, 131, 200, device="cpu")
    words, cells = torch.zeros(131, 2, 4, dtype=torch.int64), torch.zeros(3, 4, dtype=torch.uint8)
    for row, col in mask[0, 0].nonzero().tolist():
        words[row, col // 128, col % 8 // 2] += 1 << (col % 128 // 8 * 2 + col % 2)
    for i, j in itertools.product(range(3), range(4)):
        cell = mask[0, 0, 64 * i : 64 * i + 64, 64 * j : 64 * j + 64]
        cells[i, j] = cell.any() + 2 * (~cell).any()
    assert set(cells.flatten().tolist()) == {1, 2, 3}
    check_equal(pack_bits(mask)[0, 0], words.int())
    check_equal(classify_cells(mask)[0, 0], cells)


def test_one_column_fills_its_words():
    bits = pack_bits(torch.tensor([True, False]).view(1, 1, 2, 1))
    assert bits.flatten().tolist() == [-1] * 4 + [0] * 4


@everywhere
@pytest.mark.parametrize("rows", [1, 2, 33, 64, 129, 300])
@pytest.mark.parametrize("cols", [1, 2, 16, 63, 65, 128, 144, 257, 384])
def test_sizes(device, rows, cols):
    check(draw(2, 3, rows, cols, device=device))


@on("cpu", "native", "sm_80")
@pytest.mark.memcheck
@pytest.mark.parametrize("cols, pitch", [(1, 1), (131, 131), (131, 144), (208, 208)])
def test_allocation_that_ends_with_the_mask(device, cols, pitch):
    values = draw(1, 1, 67, cols, device=device)
    check(values.new_empty_strided(values.shape, (0, 0, pitch, 1)).copy_(values))


@everywhere
@pytest.mark.parametrize("common", [False, True])
def test_one_element_makes_its_cell_partial(device, common):
    mask = torch.full((128, 1, 70, 128), common, device=device)
    each = torch.arange(128, device=device)
    mask[each, 0, each % 70, each] = not common
    check(mask)


VIEWS = {
    "one element in": lambda x: torch.cat([x.flatten()[:1], x.flatten()])[1:].view(x.shape),
    "ragged slice": lambda x: x[:, :, 3:, :-5],
    "odd pitch": lambda x: torch.cat([x, x[..., :1]], dim=3)[..., :-1],
    "no unit stride": lambda x: x[..., ::2],
    "transposed": lambda x: x.mT,
    "heads first": lambda x: x.transpose(0, 1),
}


@everywhere
@pytest.mark.parametrize("view", VIEWS)
def test_strides(device, view):
    check(VIEWS[view](draw(2, 3, 150, 272, device=device)))


@everywhere
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_any_nonzero_integer_is_visible(device, dtype):
    mask = draw(1, 2, 70, 144, device=device).to(dtype)
    check(mask << torch.randint(8 * dtype.itemsize, mask.shape, dtype=dtype).to(device), mask)


@everywhere
@pytest.mark.parametrize("shape", [(), (70,), (5, 70), (3, 5, 70)])
def test_lower_ranks(device, shape):
    mask = draw(*shape, device=device)
    check(mask, mask.view((1,) * (4 - len(shape)) + shape))


@everywhere
@pytest.mark.parametrize("shape", [(1, 1, 140, 144), (2, 1, 1, 144), (1, 3, 140, 1), (1, 1, 1, 1)])
def test_broadcast_mask_is_not_expanded(device, shape):
    own = draw(*shape, device=device)
    mask = own.expand(2, 3, 140, 144)
    check(mask, own)
    packed = ck.prepare_mask(mask)
    transposed = transposed_bits(packed.bits, packed.cells, 140, 144)
    check_equal(transposed.cpu(), pack_bits(own.cpu().mT))
    check_equal(unpack_bits(packed.bits, 144).expand_as(mask), mask)


@everywhere
@pytest.mark.parametrize("shape", [(0, 2, 5, 7), (2, 0, 5, 7), (2, 2, 0, 7), (2, 2, 5, 0)])
def test_size_zero(device, shape):
    check(draw(*shape, device=device))


@on("native")
def test_more_than_65535_matrices(device):
    check(draw(70_000, 1, 1, 2, device=device))


@on("native")
@pytest.mark.parametrize("cols", [2**15, 2**15 + 1])
def test_more_than_2_to_the_31_elements(device, big_memory, cols):
    mask = torch.zeros(1, 1, 2**16 + 128, cols, dtype=torch.bool, device=device)
    tail = mask[:, :, -128:].copy_(draw(1, 1, 128, cols, device=device))
    packed = ck.prepare_mask(mask)
    check_equal(packed.bits[:, :, -128:], pack_bits(tail))
    check_equal(packed.cells[:, :, -2:], classify_cells(tail))
    assert not packed.bits[:, :, :-128].any()
    transposed = transposed_bits(packed.bits, packed.cells, *mask.shape[2:])
    check_equal(transposed[:, :, :, -1:], pack_bits(tail.mT))


@on("native")
def test_graph_replays_on_new_contents(device):
    mask = draw(2, 1, 200, 256, device=device)
    ck.prepare_mask(mask)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        packed = ck.prepare_mask(mask)
    mask.logical_not_()
    graph.replay()
    check_equal(packed.bits, pack_bits(mask))


@everywhere
def test_block_mask_passes_in_and_out_of_compiled_functions(device):
    def transpose(packed):
        return transposed_bits(packed.bits, packed.cells, *packed.shape[2:])

    options = {"fullgraph": True, "dynamic": True, "backend": "aot_eager"}
    for rows in 70, 200:
        own = draw(2, 1, rows, 130, device=device)
        packed = torch.compile(ck.prepare_mask, **options)(own.expand(-1, 3, -1, -1))
        check_equal(torch.compile(transpose, **options)(packed), pack_bits(own.mT))
    assert pytree.tree_map_only(torch.Tensor, lambda t: t.to("meta"), packed).bits.is_meta
    assert ck.prepare_mask(packed) is packed


def test_one_kernel_serves_every_layout(monkeypatch):
    seen = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS["sm_90"])
    monkeypatch.setattr(compiler, "load", lambda c, target: lambda *a: seen.append((c, a[-1])))
    monkeypatch.setattr(plans, "PLANS", {})
    for view in VIEWS.values():
        ck.prepare_mask(view(draw(2, 3, 150, 272, device="cpu")))
    assert {config for config, _ in seen} == {PackKernel("uint8", 90)}
    in_vectors = [name for name, (_, vectors) in zip(VIEWS, seen, strict=True) if vectors]
    assert in_vectors == ["ragged slice", "heads first"]


@pytest.mark.parametrize(
    ("mask", "error", "message"),
    [
        (torch.zeros(4, 4), TypeError, "attn_mask is torch.float32.* as bias"),
        ([[True]], TypeError, "attn_mask must be a torch.Tensor"),
        (torch.ones(1, 1, 1, 4, 4).bool(), ValueError, r"has shape \(1, 1, 1, 4, 4\)"),
    ],
)
def test_bad_call(mask, error, message):
    with pytest.raises(error, match=message):
        ck.prepare_mask(mask)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_builds(target):
    """Needs no GPU."""
    gpu = TARGETS[target]
    for config in PackKernel("uint8", gpu.arch), TransposeKernel(gpu.arch):
        built = compiler.build(config, gpu.target)
        assert built.resources.spill_bytes == 0
        assert "ld.global.v4" in built.ptx
