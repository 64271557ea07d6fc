"""`quantize`, and the passes over its results."""

import itertools
import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import cute_kernels as ck
from cute_kernels.gemm.blocks.quantize import config
from cute_kernels.gemm.blocks.quantize.config import QuantizeKernel
from cute_kernels.gemm.blocks.quantize.kernels import Footprint
from cute_kernels.gemm.blocks.quantize.thread_groups import ThreadGroups
from cute_kernels.gemm.heuristics.tiling import result_layouts, tiling
from cute_kernels.gemm.kernels.config import DequantizeKernel, RowSumsKernel
from cute_kernels.gemm.operands import dequantize, row_sums
from cute_kernels.reference.quantize import LARGEST, dequantized
from cute_kernels.runtime import compiler, plans
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.layout import Layout, dense
from tests.support import signatures
from tests.support.harness import check_equal, normal, on, param, place, poison_free_memory
from tests.support.tiers import examples

INT8, E4M3, E5M2 = torch.int8, torch.float8_e4m3fn, torch.float8_e5m2
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
BLOCKS = list(itertools.product([1, 128, None], repeat=2))
KINDS = [(INT8, True), (INT8, False), (E4M3, True), (E5M2, True)]


def varied(*shape, device, dtype=BF16):
    """Rows and columns differ in size, so that another block's scale would show."""
    rows, columns = torch.randn(*shape[:-1], 1), torch.randn(shape[-1])
    return (torch.randn(shape) * rows.exp() * columns.exp()).to(dtype).to(device)


def check_quantize(x, dtype, block, symmetric=True):
    """Bit for bit what the reference gives on the CPU."""
    expected = ck.reference.quantize(x.cpu(), dtype, block=block, symmetric=symmetric)
    poison_free_memory(x.device, x.numel(), expected[1].nbytes, 2 * expected[1].nbytes)
    values, scale, zero = ck.quantize(x, dtype, block=block, symmetric=symmetric)
    options = {"check_device": False, "msg": lambda text: f"{x.shape} {x.stride()} {block}: {text}"}
    assert values.dtype == dtype and (zero is None) == symmetric
    check_equal((scale, zero), expected[1:], equal_nan=True, **options)
    check_equal(values.view(torch.uint8), expected[0].view(torch.uint8), **options)
    return values, scale, zero


# The definition.


@pytest.mark.parametrize("block", BLOCKS, ids=str)
@pytest.mark.parametrize("dtype, symmetric", KINDS)
def test_each_block_fills_its_range_and_rounds_to_nearest(block, dtype, symmetric):
    torch.manual_seed(0)
    x = varied(*((2, 3, 5) if 1 in block else (2, 130, 260)), device="cpu", dtype=FP32)
    x = x.repeat(1, 44 if block == (128, 1) else 1, 26 if block == (1, 128) else 1)
    values, scale, zero = ck.quantize(x, dtype, block=block, symmetric=symmetric)
    rows, columns = (extent or size for extent, size in zip(block, x.shape[1:], strict=True))
    assert scale.shape == (2, -(-x.shape[1] // rows), -(-x.shape[2] // columns))
    for b, i, j in itertools.product(*map(range, scale.shape)):
        part = b, slice(i * rows, (i + 1) * rows), slice(j * columns, (j + 1) * columns)
        exact, unit = x[part].double(), scale[b, i, j].item()
        if symmetric:
            assert unit == pytest.approx(exact.abs().max().item() / LARGEST[dtype], rel=2**-22)
        else:
            span = exact.max().clamp(min=0) - exact.min().clamp(max=0)
            assert unit == pytest.approx(span.item() / 255, rel=2**-22)
        steps = values[part].double() - (0 if symmetric else zero[b, i, j].item())
        if dtype == INT8:
            spacing = 1.0
        else:
            info = torch.finfo(dtype)
            spacing = (exact / unit).abs().clamp(min=info.tiny).log2().floor().exp2() * info.eps
        assert ((steps - exact / unit).abs() <= spacing * (0.5 + 2**-13)).all()


def test_ties_go_to_even():
    values, scale, _ = ck.quantize(torch.tensor([127, 0.5, 1.5, -2.5]), INT8, block=(1, None))
    assert values.tolist() == [127, 0, 2, -2] and scale.tolist() == [1]


# The kernels. Few dtypes meet many shapes, because each new kernel is a compile.


@pytest.mark.parametrize(
    "device, source, dtype, symmetric",
    [
        param("cpu", BF16, E4M3, True),
        param("native", BF16, E4M3, True),
        param("native", FP16, INT8, False),
    ],
    indirect=["device"],
)
class TestEveryBlock:
    @pytest.mark.memcheck
    @pytest.mark.parametrize("block", BLOCKS, ids=str)
    def test_ragged_shapes_and_views(self, device, source, dtype, symmetric, block):
        for shape in (1, 1), (5, 3), (129, 8), (128, 128), (2, 300, 264), (2, 3, 131, 257), (77,):
            x = varied(*shape, device=device, dtype=source)
            order = list(range(x.ndim))
            views = x, place(x), place(x, shift=1), place(x, order[::-1]), torch._neg_view(x)
            for view in (
                *views,
                place(x, order[:-2] + order[:-3:-1]),
                x[..., ::2],
                x[:1].expand(shape),
            ):
                check_quantize(view, dtype, block, symmetric)

    def test_rows_of_every_team_size(self, device, source, dtype, symmetric):
        lengths = [8 << i for i in range(14)] + [72, 1032, 3000, 8200, 18432, 32776, 50257]
        for length in lengths:
            x = place(varied(35 if length < 2000 else 3, length, device=device, dtype=source))
            check_quantize(x, dtype, (1, None), symmetric)

    @pytest.mark.parametrize("block", BLOCKS, ids=str)
    def test_zeros_extremes_and_nan(self, device, source, dtype, symmetric, block):
        info = torch.finfo(source)
        x = varied(8, 136, 136, device=device, dtype=source)
        x[0], x[1], x[2], x[3] = 0, x[1] * info.tiny / 64, x[2].sign() * info.max, -x[3].abs()
        x[5, 130, 3], x[6, 7, 129], x[7, 0, 0] = math.nan, math.inf, -math.inf
        values, scale, zero = check_quantize(x, dtype, block, symmetric)
        assert scale[:5].isfinite().all() and (scale[:5] > 0).all()
        assert not values[:5].float().isnan().any()
        restored = dequantized(values, scale, zero)
        assert not restored[0].any()
        assert (~scale.isfinite()).sum() == 3
        spoiled = dequantized(torch.ones_like(x), (~scale.isfinite()).float(), None).bool()
        assert torch.equal(restored.isnan(), spoiled)


@pytest.mark.parametrize(
    "device, dtype",
    [param(name, dtype) for name in ("native", "sm_86") for dtype in (E4M3, E5M2)]
    + [param("native", INT8), param("cpu", E5M2)],
    indirect=["device"],
)
def test_rounding_at_and_beside_every_tie(device, dtype):
    grid = torch.arange(256, dtype=torch.uint8).view(dtype).float()
    grid = grid[grid.abs() <= LARGEST[dtype]].sort().values
    ties = (grid[1:] + grid[:-1]) / 2
    beside = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    row = torch.cat([grid, ties, *beside, torch.tensor([1e-42, -1e-42, -1e-9])])
    x = torch.nn.functional.pad(row, (0, -len(row) % 8)).repeat(4, 1)
    x[1], x[2, 0], x[3, 0] = x[1] * 0.37, math.nan, -math.inf
    _, scale, _ = check_quantize(x.to(device), dtype, (1, None))
    assert scale[0].item() == 1


@on("native")
@pytest.mark.parametrize("block, columns", [((128, 128), 264), ((128, 1), 264), ((None, 1), 131)])
def test_fp32_squares(device, block, columns):
    check_quantize(place(varied(2, 300, columns, device=device, dtype=FP32)), INT8, block)


@on("cpu", "native")
def test_more_batch_dimensions_than_a_kernel_has(device):
    x = varied(3, 3, 3, 3, 130, 16, device=device)[:2, :2, :2, :2].transpose(0, 2)
    for block in (1, None), (128, 128):
        assert check_quantize(x, E4M3, block)[0].stride() == x.clone().stride()


@on("cpu", "native")
@pytest.mark.parametrize("shape", [(0,), (0, 8), (8, 0), (0, 130, 8)], ids=str)
def test_empty(device, shape):
    for block in BLOCKS:
        check_quantize(normal(*shape, device=device), INT8, block, symmetric=False)


@on("native")
def test_more_than_2_to_the_31_elements(device, big_memory):
    tail = varied(128, 4096, device=device)
    x = torch.zeros(2**19 + 128, 4096, dtype=BF16, device=device)
    x[-128:] = tail
    for block in (1, None), (128, 128), (None, 1), (None, None):
        values, scale, _ = ck.quantize(x, E4M3, block=block)
        expected, expected_scale, _ = ck.reference.quantize(tail.cpu(), E4M3, block=block)
        check_equal(values[-128:].view(torch.uint8).cpu(), expected.view(torch.uint8))
        check_equal(scale[-len(expected_scale) :].cpu(), expected_scale)
        del values


@on("native")
@pytest.mark.parametrize("block", [(1, None), (None, None)], ids=str)
def test_cuda_graph(device, block):
    x = 100 * varied(300, 264, device=device)
    ck.quantize(x, E4M3, block=block)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        values, scale, _ = ck.quantize(x, E4M3, block=block)
    for _ in range(2):
        graph.replay()
        x /= 8
    graph.replay()
    expected, expected_scale, _ = ck.quantize(x, E4M3, block=block)
    check_equal((values.float(), scale), (expected.float(), expected_scale))


@on("cpu", "native")
@pytest.mark.memcheck
def test_row_sums(device):
    for length in 1, 3, 16, 17, 33, 128, 143, 2048, 2049, 6000, 70001:
        pitch = length + -length % 16 + 16
        x = torch.randint(-128, 128, (2, 7, 3, pitch), dtype=INT8).to(device)[..., :length]
        for view in x, x.transpose(1, 2), x[0, :, 0], x[:1].expand_as(x), x[0, 0, :1].clone():
            check_equal(row_sums.run(view), view.sum(-1, keepdim=True).int())


@pytest.mark.memcheck
@pytest.mark.parametrize(
    "device, source, dtype, has_scale, has_zero",
    [
        param(name, *kind)
        for name in ("cpu", "native")
        for kind in [(INT8, BF16, True, True), (E4M3, FP16, True, False), (E5M2, BF16, False, True)]
    ],
    indirect=["device"],
)
def test_dequantize(device, source, dtype, has_scale, has_zero):
    values = torch.randint(256, (2, 3, 130, 300), dtype=torch.uint8).to(device).view(source)
    for shape in itertools.product([1, 2], [1, 3], [1, 2, 130], [1, 3, 300]):
        scale, zero = (torch.randn(shape).to(device) if x else None for x in (has_scale, has_zero))
        for view in lambda x: x, lambda x: x.mT, lambda x: x[0, 0]:
            inputs = [None if x is None else view(x) for x in (values, scale, zero)]
            expected = dequantized(*inputs).to(dtype)
            check_equal(dequantize.run(*inputs, dtype), expected, equal_nan=True)


# Index arithmetic.


def offset(layout, coordinates):
    assert all(0 <= x < size for x, size in zip(coordinates, layout.shape, strict=True))
    return sum(x * stride for x, stride in zip(coordinates, layout.strides, strict=True))


def visits(views):
    """(x, values, scale) offsets of each element that a thread takes, and the scales' writers."""
    kernel = QuantizeKernel("", "", True, views.tile, views.pieces, False, False)
    *grid, across = views.scale.shape
    groups = ThreadGroups.of(
        views.group_threads, (*grid, -(-across // 128) if views.tile == "columns" else across)
    )
    elements, writers = [], Counter()
    for block in range(groups.blocks):
        members = [groups.member(block, thread) for thread in range(groups.threads)]
        walks = [
            Footprint.of(kernel, member, views.group_threads, views.x.shape) for member in members
        ]
        writers.update(
            offset(views.scale, footprint.scale) for footprint in walks if footprint.writes_scale
        )
        for footprint in walks:
            *batch, row, column = footprint.first
            for i, room in enumerate(footprint.rooms):
                for j in range(column, column + min(room, config.PIECE)):
                    at = *batch, row + i * footprint.step[0], j + i * footprint.step[1]
                    holder = walks[j % 128] if views.tile == "columns" else footprint
                    assert holder.has_scale
                    scale = offset(views.scale, holder.scale)
                    elements.append((offset(views.x, at), offset(views.values, at), scale))
    return elements, writers


@st.composite
def layouts(draw):
    matrix = draw(st.sampled_from([(1, 1), (3, 40), (130, 9), (2, 264), (129, 129), (1, 1100)]))
    batch = draw(st.lists(st.integers(1, 2), max_size=0 if math.prod(matrix) > 2000 else 3))
    shape = (*batch, *draw(st.permutations(matrix)))
    roomy = [size + draw(st.sampled_from([0, 0, 1])) for size in shape]
    strides = dense(roomy, draw(st.permutations(range(len(shape))))).strides
    return Layout(shape, tuple(x * draw(st.sampled_from([1, 1, 1, 1, 0])) for x in strides))


@examples(50)
@given(layouts(), st.sampled_from(BLOCKS), st.booleans())
def test_threads_take_each_element_once_with_its_own_scale(x, block, short_teams):
    with pytest.MonkeyPatch.context() as patch:
        if short_teams:
            for name, length in ("SHORT_ROW", 128), ("ROW_PART", 192), ("LONG_ROW", 256):
                patch.setattr(config, name, length)
        views = tiling(x, block) or tiling(x := dense(x.shape), block)
    values, scale = result_layouts(x, block)
    expected = []
    for at in itertools.product(*map(range, x.shape)):
        cell = [i // extent if extent else 0 for i, extent in zip(at[-2:], block, strict=True)]
        expected.append((offset(x, at), offset(values, at), offset(scale, (*at[:-2], *cell))))
    elements, writers = visits(views)
    assert sorted(elements) == sorted(expected)
    assert sorted(writers) == list(range(math.prod(scale.shape)))
    assert views.alone == (max(writers.values()) == 1)


# The host.


@pytest.fixture
def launched(monkeypatch):
    """The kernels that CPU tensors would launch on an A100, with their arguments checked."""
    configs = []
    monkeypatch.setattr(plans, "gpu_for", lambda device: TARGETS["sm_80"])
    monkeypatch.setattr(compiler, "load", signatures.checking_load(configs))
    plans.PLANS.clear()
    yield configs
    plans.PLANS.clear()


@pytest.mark.parametrize(
    "block, tile, transposed_tile, launches",
    [
        ((1, None), "row", "columns", (1, 2)),
        ((1, 128), "row", "columns", (1, 1)),
        ((128, 1), "columns", "row", (1, 1)),
        ((128, 128), "square", "square", (1, 1)),
        ((None, None), "row", "row", (2, 2)),
    ],
)
def test_launches(launched, block, tile, transposed_tile, launches):
    x = torch.empty(256, 256, dtype=BF16)
    for view, kind, count in zip((x, x.T), (tile, transposed_tile), launches, strict=True):
        for dtype, symmetric in KINDS:
            launched.clear()
            values, _, _ = ck.quantize(view, dtype, block=block, symmetric=symmetric)
            assert values.stride() == view.stride()
            found = [(kernel.tile, kernel.vectors, kernel.fp8_instructions) for kernel in launched]
            assert found == [(kind, True, False)] * count


def test_unaligned_rows_are_read_by_element(launched):
    x = torch.empty(4, 64, dtype=BF16)
    for view in x[:, 1:9], x[:, :9], x[:, ::2], x.view(-1)[:240].view(4, 60)[:, :8]:
        ck.quantize(view, INT8, block=(1, None))
    assert [kernel.vectors for kernel in launched] == [False] * 4


def test_the_passes_fit_their_kernels(launched):
    values = torch.empty(4, 32, dtype=INT8)
    row_sums.run(values)
    dequantize.run(values.view(E4M3).T, torch.ones(1, 4), None, FP16)
    dequantize.run(values[None, None], None, torch.ones(1, 1, 1, 1), BF16)
    assert len(launched) == 3


def test_sizes_past_32_bits_are_refused(launched):
    x = torch.empty((), dtype=BF16)
    with pytest.raises(ValueError, match="each size must be at most"):
        ck.quantize(x.expand(2**31), INT8, block=(1, None))
    with pytest.raises(ValueError, match="too many blocks"):
        ck.quantize(x.expand(2**16, 2**16), INT8, block=(1, 1))


@on("cpu", "native")
def test_compiled_calls_equal_eager_ones(device):
    def both(x):
        weight = ck.quantize(x.mT, INT8, block=(128, 1), symmetric=False)
        return *weight, *ck.quantize(x, INT8, block=[1, None], symmetric=False)

    torch.compiler.reset()
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend="aot_eager")
    for shape in (2, 24, 264), (3, 130, 136):
        x = varied(*shape, device=device, dtype=FP16)
        check_equal(compiled(x), both(x), check_stride=True)


@pytest.mark.parametrize(
    "change, error, message",
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor"),
        ({"x": torch.ones(2, 2).double()}, TypeError, "x is torch.float64"),
        ({"x": torch.ones(())}, ValueError, "at least one dimension"),
        ({"x": torch.ones(2, 2, requires_grad=True)}, ValueError, "x requires a gradient"),
        ({"dtype": torch.uint8}, TypeError, "dtype is torch.uint8"),
        ({"block": (1, 64)}, ValueError, r"block is \(1, 64\)"),
        ({"block": 128}, ValueError, "block is 128"),
        ({"symmetric": None}, TypeError, "symmetric is None"),
        ({"dtype": E4M3, "symmetric": False}, ValueError, "only torch.int8 has zero points"),
    ],
)
def test_errors(change, error, message):
    with pytest.raises(error, match=message):
        ck.quantize(**{"x": torch.ones(2, 2), "dtype": INT8, "block": (1, None)} | change)


@on("cpu", "native")
@torch.no_grad()
def test_a_parameter_under_no_grad(device):
    check_quantize(torch.nn.Parameter(varied(8, 64, device=device)), E4M3, (1, None))


@pytest.mark.parametrize(
    "target, kernel",
    [
        ("sm_90a", QuantizeKernel("bfloat16", "float8_e4m3fn", True, "row", 8, True, True)),
        ("sm_90a", QuantizeKernel("bfloat16", "int8", False, "columns", 8, True, False)),
        ("sm_89", QuantizeKernel("float32", "float8_e5m2", True, "square", 8, True, True)),
        ("sm_86", QuantizeKernel("float16", "float8_e5m2", True, "row", 4, False, False)),
        ("sm_80", QuantizeKernel("bfloat16", "float8_e4m3fn", True, "square", 8, True, False)),
        ("sm_80", DequantizeKernel("float8_e4m3fn", "bfloat16", True, True)),
        ("sm_80", RowSumsKernel()),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_kernels_build_without_spills(target, kernel):
    assert compiler.build(kernel, target).resources.spill_bytes == 0
