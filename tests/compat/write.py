"""Writes what a release's users may have kept, into a folder beside this file named by its version.

Run it once for each release, in a checkout of that release, with the oldest supported PyTorch,
whose exported programs the later ones load:

    cd <the release> && PYTHONPATH=. python <this file>

The files stand for users' own, so they are never edited or written again to make a test pass.
"""

import inspect
import io
import os
import pickle
import pkgutil
import re
import runpy
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import patch
from zipfile import ZIP_DEFLATED, ZipFile

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import cute_kernels as ck
from cute_kernels.integrations.sdpa import route_sdpa
from cute_kernels.integrations.transformer_engine import DotProductAttention

# The documented modules, and the public names of those that have no `__all__`.
MODULES = {
    "cute_kernels": None,
    "cute_kernels.nn": None,
    "cute_kernels.reference": None,
    "cute_kernels.integrations.distributed": None,
    "cute_kernels.integrations.flash_attn": r"flash_attn_\w+|(un)?pad_input|index_\w+",
    "cute_kernels.integrations.flash_attn_3": None,
    "cute_kernels.integrations.flash_mla": None,
    "cute_kernels.integrations.sdpa": "route_sdpa",
    "cute_kernels.integrations.torch_flash": "register",
    "cute_kernels.integrations.transformer_engine": "DotProductAttention",
    "cute_kernels.integrations.transformers": None,
    "cute_kernels.runtime.gpu": "forced_arch",
}
COMMANDS = ("compile", "demo", "doctor")


def schemas():
    found = torch._C._jit_get_all_schemas()
    return {x.name: x for x in found if x.name.startswith("cute_kernels::")}


def command(*arguments):
    """What `cute-kernels` prints, without colours."""
    with patch.object(sys, "argv", ["cute-kernels", *arguments]):
        with redirect_stdout(io.StringIO()) as printed, pytest.raises(SystemExit) as stop:
            runpy.run_module("cute_kernels", run_name="__main__")
    assert not stop.value.code
    return re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())


def flags(name):
    return sorted(set(re.findall(r"--\w[\w-]*", command(name, "--help"))))


def public_names():
    yield "cute_kernels.operators.attention:AttentionOperator.__call__"
    yield "cute_kernels.operators.gemm:GemmOperator.__call__"
    for module, pattern in MODULES.items():
        members = vars(pkgutil.resolve_name(module))
        names = filter(re.compile(pattern).fullmatch, members) if pattern else members["__all__"]
        for name in names:
            yield f"{module}:{name}"
            if inspect.isclass(members[name]):
                for member, value in vars(members[name]).items():
                    is_code = inspect.isroutine(value) or isinstance(value, property)
                    if is_code and not member.startswith("_"):
                        yield f"{module}:{name}.{member}"


def declaration(name):
    value = pkgutil.resolve_name(name)
    if not callable(value):
        return name
    parameters = inspect.signature(value).parameters.values()
    return name + str(inspect.Signature([x.replace(annotation=x.empty) for x in parameters]))


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype)


def with_gradients(function, *inputs):
    """As a graph of a training step, which holds the backward's ops."""

    def step(*inputs):
        leaves = [x.detach().requires_grad_() for x in inputs]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out.square().sum(), leaves)

    return make_fx(step)(*inputs), *inputs


def programs():
    """By name, a function and its inputs. Between them they reach every op."""
    q, k, v = (normal(1, 4, 2, 8) for _ in range(3))
    valid, mask = torch.tensor([[True, False, True, True]]), torch.rand(4, 4) < 0.8
    a, b, x = normal(4, 8), normal(8, 8), normal(2, 32, dtype=torch.bfloat16)
    weight = ck.pack_int4(normal(4, 32), group_size=32)

    def masks(q, k, v, valid, mask, bias, slopes, sinks):
        prepared = ck.prepare_mask(mask)
        options = {"q_valid": valid.flip(1), "kv_valid": valid, "attn_mask": prepared}
        options |= {"segment_ids": valid.cumsum(1) // 3, "window": (2, 1), "scale": 0.3}
        out = ck.flash_attention(q, k, v, bias=bias, alibi_slopes=slopes, sinks=sinks, **options)
        return out, torch.ops.cute_kernels.transpose_mask(prepared.bits, prepared.cells, 4)

    def packed(x, valid):
        tokens, starts, places = ck.pack(x, valid)
        out = ck.flash_attention_varlen(tokens, tokens, tokens, starts, starts, causal=True)
        return ck.unpack(out, places, 2, 2)

    def kvcache(q, k, v):
        k, v, new = k.clone(), v.clone(), q[:, :1]
        appended = ck.flash_attention_kvcache(new, k, v, 2, k=new, v=-new, softcap=0.5)
        return appended, ck.flash_attention_kvcache(q, k, v, 4, softcap=1.5), k, v

    def products(a, b, ends):
        out = torch.empty_like(a)
        ck.matmul(a, b, c=a, bias=b[0], alpha=0.5, beta=2.0, activation="relu", out=out)
        return out, ck.grouped_matmul(a, torch.stack([b, b.T]), ends)

    def quantized(x):
        codes, scale, zero = ck.quantize(x, torch.int8, block=(1, None), symmetric=False)
        operands, out = (codes, codes.T, scale, scale.T), x.new_empty(2, 2)
        ck.scaled_matmul(*operands, zero_b=zero.T, out=out)
        return out, ck.scaled_matmul(*operands, zero_a=zero)

    def training(q, k, v):
        return ck.flash_attention(q, k, v, softcap=1.5, dropout_p=0.25)

    def merged(outs, lses):
        return ck.merge_attention(outs, lses)[0]

    return {
        "softcap": (lambda q, k, v: ck.flash_attention(q, k, v, softcap=0.5), q, k, v),
        "dropout": (lambda q, k, v: ck.flash_attention(q, k, v, dropout_p=0.5), q, k, v),
        "masks": (masks, q, k, v, valid, mask, normal(4, 4), torch.rand(2), normal(2)),
        "packed": (packed, q.view(2, 2, 2, 8), valid.view(2, 2)),
        "kvcache": (kvcache, q, k, v),
        "products": (products, a, b, torch.tensor([1, 4], dtype=torch.int32)),
        "quantized": (quantized, x),
        "int4": (lambda x: ck.linear(x, weight, activation="silu"), x),
        "attention_step": with_gradients(training, q, k, v),
        "linear_step": with_gradients(lambda a, b: ck.linear(a, b, activation="gelu"), a, b),
        "merge_step": with_gradients(merged, normal(2, 1, 2, 1, 8), normal(2, 1, 1, 2)),
    }


class Program(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def write_programs(folder):
    results = {}
    for name, (function, *inputs) in programs().items():
        program = torch.export.export(Program(function), tuple(inputs))
        for node in program.graph.nodes:  # these hold the writer's paths
            for key in "stack_trace", "from_node":
                node.meta.pop(key, None)
        saved = io.BytesIO()
        torch.export.save(program, saved)
        with ZipFile(saved) as plain, ZipFile(folder / f"{name}.pt2", "w", ZIP_DEFLATED) as small:
            for member in plain.namelist():
                small.writestr(member, plain.read(member))
        torch.manual_seed(0)
        results[name] = function(*inputs)
    torch.save(results, folder / "programs.pt")


def routed(route, q):
    with route:
        return route.strict, torch.nn.functional.scaled_dot_product_attention(q, q, q)


# By the name of a pickle, what a user does with it. `x` is (1, 4, 2, 32).
USES = {
    "block_mask": lambda mask, x: ck.flash_attention(x, x, x, attn_mask=mask),
    "int4_weight": lambda weight, x: (ck.linear(x, weight), weight.dequantize(), weight.sizes),
    "linear": lambda layer, x: layer(x.float()),
    "attention_operator": lambda op, x: op(x, x, x),
    "gemm_operator": lambda op, x: op(x[0, :, 0], x.view(32, 8)),
    "resources": lambda used, x: (used.registers, used.smem_bytes, used.spill_bytes),
    "route_sdpa": routed,
    "transformer_engine": lambda attend, x: attend(x, x, x),
}


def configs():
    return {
        "attention_config": ck.AttentionConfig(heads=2, dim=32, window=(2, 0), softcap=0.5),
        "gemm_config": ck.GemmConfig(alpha=0.5, activation="relu", out_dtype=torch.float32),
    }


def write_pickles(folder):
    attention, gemm = configs().values()
    objects = configs() | {
        "block_mask": ck.prepare_mask(torch.rand(4, 4) < 0.7),
        "int4_weight": ck.pack_int4(normal(4, 32), group_size=32),
        "linear": ck.nn.Linear(32, 4, activation="swiglu"),
        "attention_operator": ck.compile(attention, "sm_90", tune=True),
        "resources": next(iter(ck.compile(attention, "sm_90").resources.values())),
        "route_sdpa": route_sdpa(strict=True),
        "transformer_engine": DotProductAttention(
            2, 32, qkv_format="bshd", window_size=(2, 0), softmax_type="learnable"
        ),
        "functions": {x: f for x in ck.__all__ if inspect.isfunction(f := getattr(ck, x))},
    }
    with patch("cute_kernels.operators.build.missing", return_value=[]):  # spares 50 compiles
        objects["gemm_operator"] = ck.compile(gemm, "sm_90", tune=True)
    for name, value in objects.items():
        torch.save(value, folder / f"{name}.pickle")
    torch.save(objects["int4_weight"].state_dict(prefix="weight."), folder / "int4_state.pt")
    x = normal(1, 4, 2, 32, dtype=torch.bfloat16)
    with torch.no_grad():
        results = {name: use(objects[name], x) for name, use in USES.items()}
    torch.save((x, results), folder / "uses.pt")
    return objects


TUNED = {
    "attention_operator": [torch.zeros(1, 100, 2, 32, dtype=torch.bfloat16)] * 3,
    "gemm_operator": [torch.zeros(512, 512, dtype=torch.bfloat16)] * 2,
}


def write_tuning(folder, objects):
    """On a simulated card, where any kernel is faster than the rule's."""
    from tests.operators.test_tuning import Card

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("CUTE_KERNELS_TUNING_FILE", str(folder / "tuning.json"))
        card = Card(monkeypatch)
        for name, inputs in TUNED.items():
            untuned = pickle.loads(pickle.dumps(objects[name]))
            untuned.tune = False
            (rule,) = card.launched(untuned, *inputs)
            card.is_fast = rule.__ne__
            objects[name](*inputs)
    (folder / "tuning.json.lock").unlink(missing_ok=True)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in sorted(lines)))


def main():
    assert Path(ck.__file__).parents[1].samefile(os.getcwd()), f"{ck.__file__} is not the release"
    folder = Path(__file__).with_name(ck.__version__)
    folder.mkdir()
    torch.manual_seed(0)
    write_lines(folder / "schemas.txt", map(str, schemas().values()))
    write_lines(folder / "names.txt", map(declaration, public_names()))
    write_lines(folder / "commands.txt", (" ".join([name, *flags(name)]) for name in COMMANDS))
    write_programs(folder)
    write_tuning(folder, write_pickles(folder))


if __name__ == "__main__":
    main()
