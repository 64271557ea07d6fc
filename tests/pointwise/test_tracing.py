"""From a Python function to a program: what it follows, what it keeps, and what it refuses."""

import pickle
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import cute_kernels as ck
from cute_kernels.attention.kernels.params import Features
from cute_kernels.device.program import parse
from cute_kernels.device.relax import relax
from cute_kernels.pointwise import api, trace
from tests.support import functions
from tests.support.harness import check_equal

SHIFT = 1.0
ZEROS, TABLE = torch.zeros(3, 4), torch.arange(12.0).view(3, 4)


def applied(epilogue, library=ck):
    """To a matrix of 3 x 4 zeros."""
    return library.matmul(ZEROS[:, :1], ZEROS[:1], epilogue=epilogue)


def text_of(function, name="score_mod"):
    return api.text_of(*api.record(name, function, ZEROS))


def test_a_call_sees_what_its_function_reads_now(monkeypatch):
    class Layer(torch.nn.Module):
        factor, flips = 2, False

        def forward(self, value, row, column):
            term = state["table"][row, column] * self.factor + SHIFT + state["list"][0]
            return value - term if self.flips else value + term

    layer, state = Layer(), {"table": TABLE.clone(), "list": [0.5]}
    for change in (
        lambda: None,
        lambda: monkeypatch.setitem(globals(), "SHIFT", 3.0),
        lambda: setattr(layer, "factor", 7),
        lambda: setattr(layer, "factor", np.float32(0.25)),
        lambda: setattr(layer, "flips", True),
        lambda: state["list"].insert(0, 9.0),
        lambda: state["table"].neg_(),
        lambda: state.update(table=TABLE.long() + 1),
    ):
        change()
        check_equal(applied(layer), applied(layer, ck.reference))


def test_new_tensors_and_numbers_are_not_traced_again(monkeypatch):
    def closure(table, factor, limit):
        return lambda value, row, column: table[row.clamp(max=limit), column] / factor + value

    applied(closure(TABLE, 3.0, 2))
    monkeypatch.setattr(trace, "_Tracer", None)
    check_equal(applied(closure(torch.ones(9, 5), 0.5, 1)), ZEROS + 2)


def test_tensors_that_a_function_derives_have_gradients():
    weight, scalar = torch.randn(4, 3, requires_grad=True), torch.tensor(0.5, requires_grad=True)

    def epilogue(value, row, column):
        return (value + weight.exp().T[row][column]).to(value.dtype) * scalar + weight[0, row]

    found, expected = (applied(epilogue, library) for library in (ck, ck.reference))
    torch.testing.assert_close(found, expected)
    gradients = (torch.autograd.grad(x, [weight, scalar], TABLE) for x in (found, expected))
    torch.testing.assert_close(*gradients)


def test_tracing_ignores_the_callers_modes():
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        program = parse(text_of(lambda score, b, h, i, j: score.sin() * score.cos().cos()))
    assert program.constant(program.slope) is None


def test_a_cap_takes_one_product_and_one_tanh():
    """As the built-in one does. Its slope follows from the result."""
    program, unit = relax(parse(text_of(functions.capped(30))), in_units=True)
    varying = [i for i in program.needed([program.result]) if program.reads[i]]
    assert [program.nodes[i].op for i in varying] == ["argument", "mul", "rough_tanh"]
    assert unit is not None and varying[0] not in program.needed([program.slope], [program.result])


def test_a_worker_reads_a_program_without_torch():
    features = Features.of(["score_mod"], "", text_of(partial(functions.tangled, TABLE)))
    assert len(features.score_mod) < 4096
    source = """
import pickle, sys, types
sys.modules["torch"], package = None, sys.modules.setdefault("cute_kernels", types.ModuleType("_"))
package.__path__ = [sys.argv[1]]
from cute_kernels.device import program, relax
features = pickle.load(sys.stdin.buffer)
print(len({features}), len(relax.relax(program.parse(features.score_mod)).program.partials))
"""
    command = [sys.executable, "-c", source, *ck.__path__]
    assert subprocess.check_output(command, input=pickle.dumps(features)) == b"1 3\n"


@pytest.mark.parametrize(
    ("epilogue", "error", "message"),
    [
        ("relu", TypeError, "epilogue must be a function, got str"),
        (lambda value: value, TypeError, r"epilogue must take \(value, row, column\)"),
        (lambda x, i, j: torch.lgamma(x), TypeError, "aten.lgamma.* cannot be lowered"),
        (lambda x, i, j: x + torch.rand_like(x), TypeError, "aten.rand_like.* cannot be lowered"),
        (lambda x, i, j: x if i > j else -x, TypeError, "use torch functions, with torch.where"),
        (lambda x, i, j: x + i.item(), TypeError, "into a Python number"),
        (lambda x, i, j: x.mul_(2), TypeError, "mul_; it must not change a tensor"),
        (lambda x, i, j: ZEROS.add_(x), TypeError, "add_; it must not change a tensor"),
        (lambda x, i, j: x + TABLE, ValueError, r"whole tensor of shape \(3, 4\)"),
        (lambda x, i, j: x + TABLE[i], TypeError, r"shape \(3, 4\) with 1 indices"),
        (lambda x, i, j: TABLE[i, j, 0], ValueError, "3 indices"),
        (lambda x, i, j: TABLE[:, j], TypeError, "each must be an integer"),
        (lambda x, i, j: TABLE[i, x], TypeError, "indexes a tensor with torch.float32"),
        (lambda x, i, j: TABLE[:0][i, j], ValueError, "no such element"),
        (lambda x, i, j: TABLE.to("meta")[i, j], ValueError, "captures a tensor on meta"),
        (lambda x, i, j: TABLE.cfloat()[i, j], TypeError, "torch.complex64"),
        (lambda x, i, j: sum((TABLE + n)[i, j] for n in range(9)), ValueError, "at most 8"),
        (lambda x, i, j: 1.0, TypeError, "returns 1.0; it must return a tensor"),
    ],
)
def test_what_cannot_run_is_named(epilogue, error, message):
    with pytest.raises(error, match=message):
        applied(epilogue)


def test_a_mask_must_give_bools():
    with pytest.raises(TypeError, match=r"mask_mod returns torch\.int64"):
        text_of(lambda b, h, i, j: i - j, "mask_mod")


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
@pytest.mark.full_except(backend="aot_eager")
def test_a_compiled_model_follows_its_numbers_and_trains_only_a_table(backend):
    def model(q, table, cap, width):
        def score_mod(score, b, h, i, j):
            return cap * torch.tanh(functions.relative(table * 2, score, b, h, i, j) / cap)

        def mask_mod(b, h, i, j):
            return (i - j < width) & (j < q.shape[1] - 1)

        return ck.flash_attention(q, q, q, score_mod=score_mod, mask_mod=mask_mod).sin()

    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend=backend)
    for length, cap, width in (9, 2.0, 3), (12, 3.0, 4), (15, 4.0, 5):
        q, table = torch.randn(1, length, 2, 8), functions.table_of(2, "cpu").requires_grad_()
        results = [function(q, table, cap, width) for function in (compiled, model)]
        torch.testing.assert_close(*[[x, torch.autograd.grad(x.sum(), table)] for x in results])
