"""Two checks for attention in 8 bits.

From 16 bits, the error has a bound in the mean square, which a single wrong key would pass. So a
problem also runs on inputs that 8 bits hold exactly. The LSE is then as good as in 16 bits, and
only the weights are rounded, which bounds each element of the output.
"""

from dataclasses import replace

import torch

from tests.support.harness import E4M3, place
from tests.support.option_harness import (
    attend,
    formula,
    geometry,
    guarded_allocations,
    kept_weights,
)

BOUNDS = {"int8": 0.045, "fp8": 0.065}
CODES = {"int8": torch.int8, "fp8": E4M3}
SCALES = {"tensor": "1111", "head": "b1h1", "token": "bsh1"}


def relative_error(actual, exact):
    return ((actual.double() - exact).norm() / exact.norm().clamp(min=1e-300)).item()


def exact_results(problem, q, k, v):
    """The output and the LSE in fp64."""
    seen, alibi = geometry(q, k, problem.options)
    kept = kept_weights(problem) if problem.options.get("dropout_p") else None
    return formula(q, k, v, seen, alibi, kept, torch.float64, **problem.options)


def results(problem, q, k, v, **more):
    torch.manual_seed(1)
    with guarded_allocations():
        return attend(q, k, v, **problem.options, **more)


def with_junk(problem):
    """NaN in the padding, and in tokens outside every sequence."""
    inputs, get = [place(x) for x in (problem.q, problem.k, problem.v)], problem.options.get
    for x, side in zip(inputs, "qkk", strict=True):
        if (valid := get("q_valid" if side == "q" else "kv_valid")) is not None:
            x[~valid] = torch.nan
        if (offsets := get(f"cu_seqlens_{side}")) is not None:
            x[:, : offsets[0]], x[:, offsets[-1] :] = torch.nan, torch.nan
    return inputs


def check_rounded(problem, precision):
    exact = exact_results(problem, problem.q, problem.k, problem.v)
    found = results(problem, *with_junk(problem), precision=precision)
    assert found[0].dtype == problem.q.dtype, problem.label
    check_bounds(found, exact, precision, problem.label)


def check_bounds(found, expected, precision, label=""):
    """Each is an output and its LSE."""
    (out, lse), (exact, exact_lse) = found, expected
    blind = exact_lse == -torch.inf
    assert (error := relative_error(out, exact)) <= BOUNDS[precision], (error, label)
    assert not out[blind.mT].any() and torch.equal(lse == -torch.inf, blind), label
    if not blind.all():
        assert (lse - exact_lse)[~blind].abs().mean() <= BOUNDS[precision], label


def encoded(like, dtype, scaling):
    """Codes, their scale, and what they stand for. No sum of their products is rounded."""
    sizes = dict(zip("bsh", like.shape, strict=False))
    scale = torch.randint(2, 6, [sizes.get(dim, 1) for dim in SCALES[scaling]]) / 8
    codes = torch.randint(-3, 4, like.shape).to(like.device)
    return place(codes.to(dtype)), scale.to(like.device), codes.double() * scale.to(like.device)


def check_encoded(problem, precision, scalings=("token", "head", "head"), v_dtype=E4M3):
    torch.manual_seed(2)
    dtypes = CODES[precision], CODES[precision], v_dtype
    given = map(encoded, (problem.q, problem.k, problem.v), dtypes, scalings)
    inputs, scales, (q, k, v) = zip(*given, strict=True)
    is_packed = "cu_seqlens_q" in problem.options
    named = {f"{x}_scale": s[0] if is_packed else s for x, s in zip("qkv", scales, strict=True)}
    out, lse = results(problem, *inputs, **named, out_dtype=problem.q.dtype)

    exact, exact_lse = exact_results(problem, q, k, v)
    capping = 2**-11 * (problem.options.get("softcap") or 0)  # the hardware's tanh
    finite = [x.where(exact_lse != lse, 0) for x in (lse, exact_lse)]
    _check("lse", *finite, 2e-4 + capping, problem)
    # e4m3 rounds by up to 1/16: the weights, and values that a token's scale has changed.
    share = (1 + (scalings[2] == "token")) / 16 + 1 / 64
    _check("out", out, exact, share * exact_results(problem, q, k, v.abs())[0] + 2**-10, problem)


def _check(name, actual, exact, allowed, problem):
    wrong = (~((actual.double() - exact).abs() <= allowed)).nonzero()
    first = tuple(wrong[0].tolist()) if len(wrong) else None
    assert first is None, (
        f"{problem.label}: {len(wrong)} of {name} are wrong, from {first} to "
        f"{wrong[-1].tolist()}; the first is {actual[first]}, not {exact[first]}"
    )


def having_inputs(problem, change):
    return replace(
        problem, **dict(zip("qkv", change(problem.q, problem.k, problem.v), strict=True))
    )
