"""The harness for attention's options: cases, a formula in fp64, and checks that say where.

Each `Kit` compiles kernels of its own, so tests share the few listed here and vary all else.
"""

import math
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import accumulate, product

import pytest
import torch

import cute_kernels as ck
from tests.support.harness import GUARD, ORDERS, cancellation_floor, normal, param, place


@dataclass(frozen=True)
class Kit:
    """What kernels are compiled for. `causal` and `window` are run-time numbers."""

    options: str
    dim: int
    gpus: tuple[str, ...] = ("native",)
    dtype: torch.dtype = torch.bfloat16
    bias_dtype: torch.dtype = torch.bfloat16

    def __contains__(self, option):
        return option in self.options.split()


_BOTH, _ALL = ("native", "sm_80"), ("native", "sm_80", "sm_86")
_A, _B, _C = (
    "q_valid attn_mask softcap",
    "kv_valid bias dropout_p",
    "segment_ids alibi_slopes sinks",
)
KITS = {
    "plain": Kit("", 64, _BOTH),
    "plain128": Kit("", 128, _BOTH),
    "q_valid": Kit("q_valid", 64),
    "kv_valid": Kit("kv_valid", 64),
    "padding": Kit("q_valid kv_valid", 128, _BOTH),
    "segments": Kit("segment_ids", 128),
    "mask": Kit("attn_mask", 64, _BOTH),
    "mask128": Kit("attn_mask", 128),
    "bias": Kit("bias", 64, _BOTH),
    "alibi": Kit("alibi_slopes", 128),
    "softcap": Kit("softcap", 128),
    "sinks": Kit("sinks", 128),
    "dropout": Kit("dropout_p", 64, _BOTH),
    # Any two options are in at most two of the three thirds, so they meet in one of these.
    "mix_ab": Kit(f"{_A} {_B}", 64, _BOTH, torch.float16, torch.float32),
    "mix_ac": Kit(f"{_A} {_C}", 64, _BOTH),
    "mix_bc": Kit(f"{_B} {_C}", 128, _BOTH),
    "everything": Kit(f"{_A} {_B} {_C}", 256, _ALL),
    "tall": Kit("q_valid kv_valid attn_mask softcap sinks", 96),
    "varlen96": Kit("varlen", 96),
    "varlen": Kit("varlen", 64, _BOTH),
    "varlen128": Kit("varlen", 128),
    "varlen_all": Kit("varlen alibi_slopes softcap sinks dropout_p", 128, _ALL),
}


def kits(*names, hosts=("mock",), gpus=_ALL):
    """Decorator: run with each `kit` on those of `gpus` that it is compiled for.

    The `hosts` are slow and have no kernels to tell apart, so they run the first kit only.
    """
    pairs = [(host, names[0]) for host in hosts]
    pairs += [(gpu, name) for name in names for gpu in KITS[name].gpus if gpu in gpus]
    cases = [param(device, name, id=f"{device}-{name}") for device, name in pairs]
    return pytest.mark.parametrize("device, kit", cases, indirect=["device"])


# Inputs.


def padding(style, batch, length):
    """True for real tokens. Of three rows or more, one is all real and one all padding."""
    position, counts = torch.arange(length), torch.randint(1, length + 1, (batch, 1))
    valid = {
        "right": position < counts,
        "left": position >= length - counts,
        "holes": (torch.rand(batch, length) < 0.8) & ((position - counts) % length >= length // 2),
    }[style]
    if batch >= 3:
        valid[1], valid[-1] = True, False
    return valid


def segments(style, batch, length):
    runs = (torch.rand(batch, length) < 2.5 / length).cumsum(1)
    return {
        "sorted": runs,
        "recurring": torch.tensor([7, -1, 2**31 - 1])[runs % 3],
        "scattered": torch.randint(3, (batch, length)),
        "single": torch.zeros_like(runs),
    }[style]


def pattern(style, shape):
    """A boolean mask. "blocks" has empty, full and partial cells of 128 x 128."""
    if style != "blocks":
        return torch.rand(shape) < {"random": 0.5, "sparse": 0.002, "all": 1, "none": 0}[style]
    *outer, rows, cols = shape
    cells = torch.randint(3, (*outer, -(-rows // 128), -(-cols // 128))) / 2
    cells[..., 0, 0] = 0.5
    density = cells.repeat_interleave(128, 2).repeat_interleave(128, 3)
    return torch.rand(shape) < density[..., :rows, :cols]


@dataclass(frozen=True)
class Case:
    """A call with the options of its kit. Fields about any other option are ignored."""

    kit: str | Kit  # a name in `KITS`, or one that only its own tests compile
    q_len: int = 333
    k_len: int | None = None  # as `q_len`, which segments need
    batch: int = 2
    heads: int = 4
    kv_heads: int = 2
    causal: bool | str = False
    window: tuple[int | None, int | None] | None = None
    scale: float | None = None
    padding: str = "right"
    segments: str = "sorted"
    mask: str = "blocks"
    mask_dims: str = "bhqk"  # a 1 broadcasts, and leading dimensions may be left out
    bias_dims: str = "bhqk"
    bias_hides: str = "none"  # the pattern of its -inf
    slope_dims: str = "h"
    q_lens: tuple[int, ...] = (130, 0, 1, 300, 77)  # varlen's, in place of batch and lengths
    k_lens: tuple[int, ...] | None = None
    margins: tuple[int, int] = (0, 0)  # tokens before the first offset and after the last
    order: str = "bshd"
    guard: int = GUARD

    @property
    def compiled(self):
        return KITS[self.kit] if isinstance(self.kit, str) else self.kit

    def __str__(self):
        kit = self.compiled
        changed = [f.name for f in fields(self) if getattr(self, f.name) != f.default]
        settings = ", ".join(f"{name}={getattr(self, name)!r}" for name in changed)
        return f"[{kit.options or 'no options'}; d{kit.dim} {kit.dtype}] Case({settings})"

    def draw(self, device, seed=0):
        torch.manual_seed(seed)
        kit, options = self.compiled, {"causal": self.causal, "window": self.window}
        batch, q_len, k_len = self.batch, self.q_len, self.k_len or self.q_len
        sequences = batch
        if "varlen" in kit:
            before, after = self.margins
            starts = [
                list(accumulate(lengths, initial=before))
                for lengths in (self.q_lens, self.k_lens or self.q_lens)
            ]
            options["cu_seqlens_q"], options["cu_seqlens_k"] = torch.tensor(starts).int()
            batch, sequences = 1, len(self.q_lens)
            q_len, k_len = starts[0][-1] + after, starts[1][-1] + after
        sizes = {"b": sequences, "h": self.heads, "q": q_len, "k": k_len, "1": 1}
        if "varlen" in kit:
            sizes |= {"q": max(self.q_lens), "k": max(self.k_lens or self.q_lens)}
        options |= {name: self._option(name, sizes) for name in _DRAWN if name in kit}
        options = {name: _to(value, device) for name, value in options.items()}

        def tokens(length, heads):
            values = normal(batch, length, heads, kit.dim, dtype=kit.dtype, device=device)
            return place(values, ORDERS[self.order], self.guard)

        q, dout = (tokens(q_len, self.heads) for _ in range(2))
        k, v = (tokens(k_len, self.kv_heads) for _ in range(2))
        dlse = normal(batch, self.heads, q_len, dtype=kit.dtype, device=device).float()
        return Problem(q, k, v, dout, dlse, options | {"scale": self.scale}, str(self))

    def _option(self, name, sizes):
        kit = self.compiled

        def drawn(style, dims):
            return pattern(style, [sizes[dim] for dim in dims.rjust(4, "1")]).view(shape(dims))

        def shape(dims):
            return [sizes[dim] for dim in dims]

        match name:
            case "q_valid" | "kv_valid":
                return padding(self.padding, sizes["b"], sizes[name[0]])
            case "segment_ids":
                return segments(self.segments, sizes["b"], sizes["q"])
            case "attn_mask":
                return drawn(self.mask, self.mask_dims)
            case "bias":
                bias = torch.randn(shape(self.bias_dims)).to(kit.dtype).to(kit.bias_dtype)
                return bias.masked_fill(drawn(self.bias_hides, self.bias_dims), -math.inf)
            case "alibi_slopes":
                return 2.0 ** -torch.randint(3, 9, shape(self.slope_dims))
            case "sinks":  # heavy enough to matter beside hundreds of keys
                return (3 + 2 * torch.randn(self.heads)).to(kit.dtype).float()
        return {"softcap": 2.5, "dropout_p": 0.25}[name]


_DRAWN = KITS["everything"].options.split()
DIFFERENTIABLE = "bias", "sinks", "captured"  # with the last, `score_mod` takes that tensor first


def _to(value, device):
    return value.to(device) if isinstance(value, torch.Tensor) else value


@dataclass(frozen=True)
class Problem:
    """A call's arguments and incoming gradients. Packed sequences have a batch of 1 here."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    dout: torch.Tensor
    dlse: torch.Tensor | None
    options: dict
    label: str = ""

    def having(self, **options):
        return replace(self, options=self.options | options)

    @property
    def tensors(self):
        values = self.q, self.k, self.v, self.dout, self.dlse, *self.options.values()
        return [value for value in values if isinstance(value, torch.Tensor)]


def _with_captured(options):
    if "captured" in options:
        options["score_mod"] = partial(options["score_mod"], options.pop("captured"))
    return options


def attend(q, k, v, library=ck, **options):
    """The output and the LSE from the public function that takes these options."""
    options = _with_captured(options)
    if "cu_seqlens_q" not in options:
        return library.flash_attention(q, k, v, return_lse=True, **options)
    offsets = options.pop("cu_seqlens_q"), options.pop("cu_seqlens_k")
    tokens = (t.squeeze(0) for t in (q, k, v))
    out, lse = library.flash_attention_varlen(*tokens, *offsets, return_lse=True, **options)
    return out[None], lse[None]


def run(problem, fn=attend, seed=1, **more):
    """Every result and gradient, by name. With `seed=None` the generator is left as it is."""
    options = problem.options | more
    leaves = {"q": problem.q, "k": problem.k, "v": problem.v}
    leaves |= {name: options[name] for name in DIFFERENTIABLE if name in options}
    leaves = {name: t.detach().requires_grad_() for name, t in leaves.items()}
    if seed is not None:
        torch.manual_seed(seed)
    out, lse = fn(**options | leaves)
    outputs, incoming = [out], [problem.dout.to(out.dtype)]
    if problem.dlse is not None:
        outputs, incoming = [out, lse], [*incoming, problem.dlse.to(lse.dtype)]
    found = torch.autograd.grad(outputs, list(leaves.values()), incoming)
    gradients = {f"d{name}": gradient for name, gradient in zip(leaves, found, strict=True)}
    return {"out": out.detach(), "lse": lse.detach()} | gradients


@contextmanager
def guarded_allocations():
    """Outputs and workspaces start as NaN, between guard bands that must stay untouched."""
    buffers, band = [], 2**16

    def guarded(allocate):
        def allocate_between_bands(*args, **kwargs):
            tensor = allocate(*args, **kwargs)
            if type(tensor) is not torch.Tensor or tensor.is_meta or not tensor.numel():
                return tensor
            size = tensor.untyped_storage().nbytes() + 2 * band
            buffer = torch.full((size,), 255, dtype=torch.uint8, device=tensor.device)
            buffers.append((f"{tensor.dtype} {tuple(tensor.shape)}", buffer))
            layout = band // tensor.itemsize, tensor.shape, tensor.stride()
            return tensor.set_(buffer.untyped_storage(), *layout)

        return allocate_between_bands

    with pytest.MonkeyPatch.context() as patch:
        for name in "empty", "empty_like", "empty_strided":
            patch.setattr(torch, name, guarded(getattr(torch, name)))
        for name in "new_empty", "new_empty_strided":
            patch.setattr(torch.Tensor, name, guarded(getattr(torch.Tensor, name)))
        yield buffers
    for name, buffer in buffers:
        for side, guard in ("before", buffer[:band]), ("after", buffer[-band:]):
            stray = (guard != 255).nonzero().flatten()
            assert not len(stray), f"{len(stray)} bytes written {side} a {name}: {stray[:4]}"


# The formula.


def _tokens(length, offsets, device):
    """Each token's sequence (-1 for none), its position in it, and all sequences' lengths."""
    index = torch.arange(length, device=device)
    offsets = torch.tensor([0, length], device=device) if offsets is None else offsets.long()
    sequence = (index[:, None] >= offsets).sum(1) - 1
    sequence[index >= offsets[-1]] = -1
    return sequence, index - offsets[sequence], offsets.diff()


def indices(q, k, options):
    """What a function gets, shaped to broadcast."""
    sequence, i, _ = _tokens(q.shape[1], options.get("cu_seqlens_q"), q.device)
    _, j, _ = _tokens(k.shape[1], options.get("cu_seqlens_k"), q.device)
    b, h = (torch.arange(q.shape[dim], device=q.device) for dim in (0, 2))
    b = sequence[:, None] if "cu_seqlens_q" in options else b[:, None, None, None]
    return [x.clamp(min=0) for x in (b, h[:, None, None], i[:, None], j)]


def spread(x, q, k, options):
    """A mask or a bias, with a row for each of the packed queries and a column for each key."""
    if "cu_seqlens_q" not in options:
        return x
    x = x[(None,) * (4 - x.ndim)]
    at = zip(indices(q, k, options), x.shape, strict=True)
    return x[tuple(index.clamp(max=size - 1) for index, size in at)]


def geometry(q, k, options):
    """Who sees whom (batch, heads, q, k), and ALiBi's term."""
    (batch, q_len, heads, _), get = q.shape, options.get
    q_sequence, i, q_lens = _tokens(q_len, get("cu_seqlens_q"), q.device)
    k_sequence, j, k_lens = _tokens(k.shape[1], get("cu_seqlens_k"), q.device)
    diagonal = i if get("causal") == "top_left" else i + (k_lens - q_lens)[q_sequence]
    behind = diagonal[:, None] - j
    left, right = get("window") or (None, None)

    seen = (q_sequence[:, None] == k_sequence) & (k_sequence >= 0)
    seen = seen.expand(batch, heads, -1, -1).clone()
    if get("causal"):
        seen &= behind >= 0
    if left is not None:
        seen &= behind <= left
    if right is not None:
        seen &= behind >= -right
    if "q_valid" in options:
        seen &= get("q_valid")[:, None, :, None] != 0
    if "kv_valid" in options:
        seen &= get("kv_valid")[:, None, None, :] != 0
    if "segment_ids" in options:
        seen &= get("segment_ids")[:, None, :, None] == get("segment_ids")[:, None, None, :]
    if "attn_mask" in options:
        seen &= spread(get("attn_mask"), q, k, options)
    if "mask_mod" in options:
        seen &= get("mask_mod")(*indices(q, k, options))
    if "bias" in options:
        seen &= spread(get("bias"), q, k, options) != -math.inf

    slopes = get("alibi_slopes", torch.zeros(heads, device=q.device)).double()
    if "cu_seqlens_q" in options:
        return seen, -slopes.expand(len(q_lens), heads)[q_sequence].T[..., None] * behind.abs()
    return seen, -slopes[..., None, None] * behind.abs()


def kept_weights(problem, seed=1):
    """Dropout's pattern, read off the reference: even weights on an identity for V."""
    q, k, options = problem.q, problem.k, problem.options
    names = "dropout_p", "cu_seqlens_q", "cu_seqlens_k"
    identity = torch.eye(k.shape[1], device=q.device)[:, None].expand(len(k), -1, 1, -1)
    zeros = torch.zeros(*q.shape[:3], 1, device=q.device), 0 * identity[..., :1]
    torch.manual_seed(seed)
    chosen = {name: options[name] for name in names if name in options}
    return attend(*zeros, identity, ck.reference, **chosen)[0].transpose(1, 2) > 0


def formula(q, k, v, seen, alibi, kept, dtype, **options):
    """The output and LSE as a model would spell them, with every step rounded to `dtype`."""
    q, k, v = (t.to(dtype).repeat_interleave(q.shape[2] // t.shape[2], dim=2) for t in (q, k, v))
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    if cap := options.get("softcap"):
        scores = cap * torch.tanh(scores / cap)
    if "bias" in options:
        scores = scores + spread(options["bias"], q, k, options).to(dtype)
    sees = seen.any(3, keepdim=True)
    scores = scores + alibi.to(dtype)
    if score_mod := _with_captured(options).get("score_mod"):
        scores = score_mod(scores.where(seen, scores.detach()), *indices(q, k, options)).to(dtype)
    logits = scores.where(seen, -math.inf).where(sees, 0)
    if "sinks" in options:
        logits = torch.cat([options["sinks"].to(dtype)[:, None, None].expand_as(sees), logits], 3)
    weights = logits.softmax(3)[..., -k.shape[1] :] * sees
    if kept is not None:
        weights = weights * kept / (1 - options["dropout_p"])
    lse = logits.logsumexp(3).where(sees[..., 0], -math.inf)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v), lse


# Checks.

_AXES = {"lse": "batch, head, query", "dbias": "as the bias", "dsinks": "head"}
_AXES["dcaptured"] = "as the tensor"


def _describe(name, actual, expected, allowed):
    """None if `actual` is within `allowed`; otherwise how it is not, and where."""
    if actual.shape != expected.shape:
        return f"{name} has shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
    error = (actual.double() - expected.double()).abs().where(actual != expected, 0)
    error, actual, expected = torch.atleast_1d(error, actual, expected)
    wrong = ~(error <= allowed)
    if not wrong.any():
        return None
    places = wrong.nonzero()
    worst = tuple(places[error[wrong].nan_to_num(math.inf).argmax()].tolist())
    spans = ", ".join(_runs(column.unique().tolist()) for column in places.T)
    return (
        f"{name} {tuple(actual.shape)} ({_AXES.get(name, 'batch, token, head, dim')}): "
        f"{len(places)} wrong, {actual.isnan().sum()} NaN, in [{spans}]; at {worst} it is "
        f"{actual[worst]:.6g}, not {expected[worst]:.6g} "
        f"± {torch.as_tensor(allowed).expand(error.shape)[worst]:.3g}"
    )


def _runs(indices):
    present = set(indices)
    firsts, lasts = ([i for i in indices if i + step not in present] for step in (-1, 1))
    runs = [str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True)]
    return " ".join(runs if len(runs) <= 8 else [*runs[:6], "...", runs[-1]])


def _report(label, faults):
    if faults := [fault for fault in faults if fault]:
        raise AssertionError("\n  ".join([label, *faults]))


def check_same(actual, expected, label=""):
    """Two results of `run` are equal, and hold no NaN."""
    assert actual.keys() == expected.keys()
    _report(label, [_describe(name, actual[name], expected[name], 0) for name in actual])


class Expected:
    """A problem's results in fp64, and the error allowed in each element."""

    def __init__(self, problem):
        q, k, options = problem.q, problem.k, problem.options
        seen, alibi = geometry(q, k, options)
        kept = kept_weights(problem) if options.get("dropout_p") else None
        terms = {"seen": seen, "alibi": alibi, "kept": kept}
        wide = {name: options[name].double() for name in DIFFERENTIABLE if name in options}
        widened = replace(problem, q=q.double(), k=k.double(), v=problem.v.double())
        self.exact = run(widened.having(**wide), formula, dtype=torch.float64, **terms)
        baseline = run(problem, formula, dtype=q.dtype, **terms)
        self.dtypes = {name: t.dtype for name, t in baseline.items()} | {"lse": torch.float32}

        floors, used = self._floors(problem), self._used(problem, seen)
        self.allowed = {}
        for name, exact in self.exact.items():
            error = (baseline[name].double() - exact).abs().max().item()
            self.allowed[name] = used.get(name, 1) * max(2 * error, floors.get(name, 0))
        # The hardware's tanh is good to 11 bits.
        capping = 2**-11 * (
            (options.get("softcap") or 0) + getattr(options.get("score_mod"), "cap", 0)
        )
        self.allowed["lse"] = 1e-4 + capping + 1e-5 * self.exact["lse"].nan_to_num(neginf=0).abs()

    @staticmethod
    def _used(problem, seen):
        """1 where a result depends on some weight. Elsewhere it must be exactly 0."""
        queries = seen.any(3).mT[..., None].double()
        keys = seen.any(2).unflatten(1, (problem.k.shape[2], -1)).any(2).mT[..., None].double()
        used = {"out": queries, "dq": queries, "dk": keys, "dv": keys}
        if "bias" in problem.options:
            ones = torch.ones_like(problem.options["bias"], dtype=torch.float64).requires_grad_()
            count = (seen * spread(ones, problem.q, problem.k, problem.options)).sum()
            used["dbias"] = torch.autograd.grad(count, ones)[0].sign()
        return used

    def _floors(self, problem):
        """Among a few sums over whole rows, PyTorch's error can be small by luck.

        Such a sum takes dout·out from the rounded output. Each term is off by less than a unit
        roundoff in the mean square, so three of them bound the total.
        """
        q, k, v, dout, options = problem.q, problem.k, problem.v, problem.dout, problem.options
        floors = dict.fromkeys(["dq", "dk"], cancellation_floor(q, k, v, dout, options["scale"]))
        squares = (dout.double() * self.exact["out"]).square().sum(3).mT[..., None]
        variances = {}
        if "sinks" in options:
            share = (options["sinks"][:, None] - self.exact["lse"]).clamp(max=0).exp()
            variances["dsinks"] = (share[..., None] ** 2 * squares).sum((0, 2, 3))
        if "bias" in options and options["bias"].shape[-1:].numel() == 1:
            variances["dbias"] = squares.sum_to_size(options["bias"].shape)
        for name, variance in variances.items():
            size = 3 * variance.max().sqrt() + self.exact[name].abs().max()
            floors[name] = size.item() * torch.finfo(q.dtype).eps / 2
        return floors

    def check(self, results, label=""):
        faults = [_describe(n, t, self.exact[n], self.allowed[n]) for n, t in results.items()]
        faults += [f"{n} is {t.dtype}" for n, t in results.items() if t.dtype != self.dtypes[n]]
        _report(label, faults)


def check_problem(problem, guards=True):
    """Forward and backward. A GPU has two ways to go backward, and takes both."""
    expected, faults = Expected(problem), []
    for deterministic in (False, True) if problem.q.is_cuda else (False,):
        label = f"{deterministic=}, scale={problem.options['scale']}"
        try:
            with guarded_allocations() if guards else nullcontext():
                results = run(problem, deterministic=deterministic)
            expected.check(results, label)
        except AssertionError as error:
            faults.append(str(error))
    _report(problem.label, faults)


def check_cases(device, *cases):
    """Checks all the cases before it fails, because which ones pass says much about a fault.

    A GPU also gets sharp weights, where a single key wrongly seen or hidden shows in a gradient,
    and no gradient for the LSE.
    """
    faults = []
    for case, sharp in product(cases, (False, True) if device == "cuda" else (False,)):
        problem = case.draw(device)
        if sharp:
            scale = 4 * (case.compiled.dim**-0.5 if case.scale is None else case.scale)
            problem = replace(problem.having(scale=scale), dlse=None)
        try:
            check_problem(problem, guards=case.guard > 0)
        except AssertionError as error:
            faults.append(str(error))
        except Exception as error:
            raise RuntimeError(f"in or just before {case}") from error
    _report(f"{len(faults)} failed runs of {len(cases)} cases:", faults[:4])
