"""The batch-invariant mode's switch, and products in it. Attention has a file of its own."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import pytest
import torch

import cute_kernels as ck
from cute_kernels.gemm.heuristics import search
from cute_kernels.runtime.gpu import TARGETS
from cute_kernels.runtime.invariance import MODE, VARIABLE
from cute_kernels.runtime.overrides import DryRun
from examples import sample_and_train
from tests.support.harness import E4M3, check_equal, fp32_precision, normal, on
from tests.support.harness_8bit import relative_error

ROWS, WIDTH, DEPTH = 5000, 1544, 2048
PARTS = [slice(*x) for x in ((0, 1), (4999, 5000), (7, 23), (100, 170), (1001, 1400), (3, 2100))]


def kernels_of(function):
    with DryRun(TARGETS["sm_90"]).active() as run:
        function()
    return list(run.kernels)


def small_product():
    x = torch.empty(4, 8192, dtype=torch.bfloat16, device="meta")
    return kernels_of(lambda: ck.linear(x, x.new_empty(256, 8192)))[0]


def test_it_nests_ends_on_an_error_and_holds_in_every_thread():
    assert small_product().split
    with pytest.raises(KeyError), ck.batch_invariant():
        with ck.batch_invariant():
            pass
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(small_product).result()
        assert found.in_order and not found.split
        raise KeyError
    assert small_product().split


def test_each_mode_keeps_its_own_plans(launches, monkeypatch):
    modes, x = [], normal(64, 64, device="cpu")
    monkeypatch.setattr(
        "cute_kernels.gemm.launch.prepare_kernel",
        lambda gpu, problem: (lambda *_: modes.append(gpu.is_invariant), ()),
    )
    for _ in range(2):
        ck.matmul(x, x)
        with ck.batch_invariant():
            ck.matmul(x, x)
    assert modes == [False, True] * 2


@pytest.mark.full
def test_the_variable():
    def run(value):
        code = "from cute_kernels.runtime.invariance import MODE; print(MODE.is_on)"
        env = os.environ | {VARIABLE: value}
        return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)

    assert run("1").stdout == "True\n" and "use 1 or 0" in run("yes").stderr


def test_a_compiled_function_has_a_graph_for_each_mode():
    graphs, x = [], normal(8, 8, device="cpu")
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: ck.matmul(x, x), backend=lambda g, _: graphs.append(g) or g, fullgraph=True
    )
    for _ in range(2):
        compiled(x)
        with ck.batch_invariant():
            compiled(x)
    assert len(graphs) == 2


def test_entering_it_inside_a_compiled_function_takes_effect(monkeypatch):
    modes, reference = [], ck.reference.matmul
    monkeypatch.setattr(
        ck.reference, "matmul", lambda *x, **y: modes.append(MODE.is_on) or reference(*x, **y)
    )

    def function(x):
        with ck.batch_invariant():
            x = ck.matmul(x + 1, x)
        return ck.matmul(x, x)

    torch.compiler.reset()
    torch.compile(function, backend="aot_eager")(normal(8, 8, device="cpu"))
    assert modes == [True, False] and not MODE.is_on


def test_no_candidate_has_another_order(launches):
    """A tuned choice is one of these, if it is not ignored."""
    ck.matmul(normal(300, 4096, device="cpu"), normal(4096, 200, device="cpu"))
    for gpu in TARGETS.values():
        found = list(search.ranked(replace(gpu, is_invariant=True), launches[0].config))
        assert found and not any(x.kernel.split or x.kernel.turns_back for x in found)


def scaled(x, weight, dtype, blocks, **options):
    (a, scale_a, _), (b, scale_b, _) = (
        ck.quantize(y, dtype, block=block) for y, block in zip((x, weight.T), blocks, strict=True)
    )
    return ck.scaled_matmul(a, b, scale_a, scale_b, **options)


def weight_only(x, weight, bias):
    values, scale, _ = ck.quantize(weight.T, torch.int8, block=(None, 1))
    return ck.scaled_matmul(x, values, None, scale, bias=bias)


def in_fp32(precision, x, weight, bias):
    with fp32_precision(precision):
        return ck.linear(x.float() / 3, weight.float() / 3, bias)


BY_LINE, BY_BLOCK = ((1, None), (None, 1)), ((1, 128), (128, 128))
PRODUCTS = {
    "linear": ck.linear,
    "gelu": partial(ck.linear, activation="gelu"),
    "swiglu": partial(ck.linear, activation="swiglu"),
    "epilogue": partial(ck.linear, epilogue=lambda value, i, j: value * value.sigmoid() + j),
    "matmul": lambda x, w, b: ck.matmul(x, w.T.contiguous(), alpha=0.3, out_dtype=torch.float32),
    "fp8": partial(ck.linear, precision="fp8", activation="silu"),
    "fp8 blocks": lambda x, w, b: scaled(x, w, E4M3, BY_BLOCK),
    "fp8 fast": lambda x, w, b: scaled(x, w, E4M3, BY_LINE, fast_accum=True),
    "int8": lambda x, w, b: scaled(x, w, torch.int8, BY_LINE, bias=b, out_dtype=torch.float32),
    "int8 weight": weight_only,
    "int4": lambda x, w, b: ck.linear(x, ck.pack_int4(w), b),
    "fp32": partial(in_fp32, "highest"),
    "tf32": partial(in_fp32, "high"),
}
TRAINED = "linear", "gelu", "swiglu", "epilogue", "fp8"


def check_rows(function, *inputs, trains=False, parts=PARTS):
    usual = function(*inputs)
    with ck.batch_invariant():
        whole = function(*inputs)
        assert relative_error(whole, usual.double()) < 0.01
        for part in parts:
            check_equal(
                function(*[x[part] for x in inputs]), whole[part], msg=lambda x, p=part: f"{p} {x}"
            )
        if trains:
            first = inputs[0][parts[-1]].detach().requires_grad_()
            check_equal(function(first, *[x[parts[-1]] for x in inputs[1:]]), whole[parts[-1]])


@on("native", "sm_80")
@pytest.mark.slow
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_row_of_a_product_has_the_same_bits_in_any_batch(device, name):
    x, weight, bias = (normal(*s, device=device) for s in ((ROWS, DEPTH), (WIDTH, DEPTH), [WIDTH]))
    weight /= DEPTH**0.5
    parts = PARTS if name in ("linear", "fp32") else PARTS[1::2]
    check_rows(lambda x: PRODUCTS[name](x, weight, bias), x, trains=name in TRAINED, parts=parts)


@on("native", "sm_80")
def test_a_row_of_a_group(device):
    x, weights = normal(ROWS, 512, device=device), normal(4, 512, 264, device=device)
    groups = torch.randint(4, (ROWS,)).sort()[0].to(device)

    def multiply(x, groups):
        return ck.grouped_matmul(x, weights, groups.bincount(minlength=4).cumsum(0).int())

    check_rows(multiply, x, groups)


@on("native", "sm_80")
@pytest.mark.slow
@pytest.mark.parametrize("precision", [None, "fp8"])
def test_a_token_of_a_mixture_of_experts(device, precision):
    x, up, down = (normal(*s, device=device) for s in ((ROWS, 512), (8, 528, 512), (8, 512, 264)))
    weights, ids = torch.rand(ROWS, 8).to(device).topk(3)

    def mix(x, ids, weights):
        return ck.moe(x, up / 16, down / 16, ids, weights, precision=precision)

    check_rows(mix, x, ids, weights, trains=True, parts=PARTS[1::2])


@on("native", "sm_80")
def test_a_tokens_loss(device):
    x, weight = normal(ROWS, 512, device=device), normal(5003, 512, device=device) / 8

    def loss(x, target):
        return ck.linear_cross_entropy(x, weight, target, reduction="none", temperature=0.7)

    check_rows(loss, x, torch.randint(5003, (ROWS,)).to(device), trains=True)


@on("native")
def test_under_torch_compile_and_in_a_cuda_graph(device):
    x, weight = normal(ROWS, DEPTH, device=device), normal(128, DEPTH, device=device)
    function = partial(ck.matmul, b=weight.T, out_dtype=torch.float32)
    compiled, graph = (
        torch.compile(function, fullgraph=True, backend="aot_eager"),
        torch.cuda.CUDAGraph(),
    )
    usual = compiled(x[:2])
    with ck.batch_invariant():
        expected = function(x)[:2]
        check_equal(compiled(x[:2]), expected)
        with torch.cuda.graph(graph):
            replayed = function(x[:2])
    graph.replay()
    check_equal(replayed, expected)
    assert not torch.equal(usual, expected)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_example_samples_what_it_trains_on(capsys):
    sample_and_train.main()
    assert "batch-invariant: 0 of" in capsys.readouterr().out


@pytest.mark.full
def test_the_example_runs_on_a_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sample_and_train.main()
    assert "on cpu" in capsys.readouterr().out
