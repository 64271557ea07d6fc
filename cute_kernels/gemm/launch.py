"""From the tensors of a plain, scaled, grouped or int4 product, by name, to its launch.

What the kernel cannot take is changed, one step at a time, into a product that it can. All that
depends on shapes and strides is decided here, once, so a launch only does what is left.
"""

from collections.abc import Callable, Hashable
from functools import partial
from math import prod
from operator import itemgetter, methodcaller
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cute_kernels.gemm import guesses, operands, restage
from cute_kernels.gemm.activation import activate
from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.heuristics import search
from cute_kernels.gemm.heuristics.problem import GemmProblem
from cute_kernels.gemm.kernels.config import (
    COUNTER_BYTES,
    FACTORS,
    FP32,
    GATES,
    PARTS,
    SPLIT,
    TF32,
    UNQUANTIZED,
    Epilogue,
    Granularity,
    Quantization,
    RestageKernel,
)
from cute_kernels.gemm.kernels.head.config import Logits
from cute_kernels.gemm.operands import Arguments
from cute_kernels.gemm.restage import Side
from cute_kernels.gemm.views import Operand, factor_of, operands_of, to_views
from cute_kernels.runtime import compiler, overrides
from cute_kernels.runtime.gpu import Gpu
from cute_kernels.runtime.layout import ALIGNMENT, Layout, dense, padded, rounded
from cute_kernels.runtime.plans import Launch, Result, dtype_name, is_shared, shared, signature
from cute_kernels.runtime.staging import Repack, has_usable_pointer, layout_of

_OWN = *SPLIT, "table"  # of a kernel's aux; no caller gives these

Step = Callable[[Any], Any]  # from an argument of the call towards one of the kernel
Fitted = dict[str, tuple[Operand, Layout]]  # with the kernel's view of each


class Kernel(Protocol):
    def __call__(
        self, a: Tensor, b: Tensor, out: Tensor, aux: tuple[Any, ...] | None, /
    ) -> None: ...


class Product(NamedTuple):
    """What a product is besides its arguments."""

    gpu: Gpu
    activation: str = ""
    fast_accum: bool = False
    groups: str = ""  # as `GemmProblem` has them
    group_size: int = 0  # with one, `b` is the words of an int4 weight
    rounds: bool | None = None  # fp32 operands, to TF32; by default as PyTorch is set at each call
    function: str = ""  # the program of a user's epilogue, which takes `height` and `captures`
    logits: Logits | None = None  # these four as in `Epilogue`
    adds: bool = False
    keeps: bool = False
    leaves_rest: bool = False


def prepare(product: Product, arguments: Arguments) -> Launch:
    """Gives `launch(*values)`, for values laid out like these and in their order.

    It reads `a`, `b` and `out`, which is not empty, and any of `c`, `bias`, `alpha`, `beta`, `offs`
    and `FACTORS` that is not None. Other names only hold their places.
    """
    a, b = arguments["a"], arguments["b"]
    is_fp32 = a.dtype == torch.float32
    if product.activation in GATES and (product.group_size or (is_fp32 and not product.function)):
        return _with_gate_apart(product, arguments)
    if product.group_size:
        return _prepare_views(product, arguments)
    if is_fp32 and product.rounds is None:
        return _by_setting(product, arguments)
    if a.shape[-1] == 0:
        return after(operands.with_depth, product, arguments)
    if arguments.get("bias") is not None and b.ndim == 1 < a.ndim:  # a bias lies along b's columns
        return after(lambda xs: xs | {"a": xs["b"], "b": xs["a"].mT}, product, arguments)
    if names := operands.unconverted(arguments):
        return _after_converting(names, product, arguments)
    if 1 in (a.itemsize, b.itemsize) and not _is_fused(product, arguments):
        return after(operands.dequantized, product, arguments)
    return _prepare_views(product, arguments)


def likeness(a: Tensor, b: Tensor, *others: Tensor | None) -> Hashable:
    """Of a product's tensors. A matrix's lines count by their `rounded` number, and so does K."""
    found, folds = [], b.ndim <= 2
    for x in others:
        found.append(x is not None and _matrix_likeness(x))
        folds = folds and (x is None or x.ndim < 2)
    if folds:
        left = rows_likeness(a)
    elif a.ndim > 2 and a.is_contiguous() and _has_own_batches(b, a):
        *batch, rows, depth = a.shape
        left = *batch, rounded(rows), depth, *signature(a)[2:]
    else:
        left = _matrix_likeness(a)
    return left, _matrix_likeness(b), b.shape[-1], *found


def linear_likeness(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Hashable) -> Hashable:
    return rows_likeness(x), signature(weight), bias is not None and signature(bias), rest


def rows_likeness(x: Tensor) -> Hashable:
    """Of a left operand or a result, where any batches can become rows."""
    if not (x.is_contiguous() and (size := x.numel())):
        return _matrix_likeness(x)
    rank, width = x.ndim, x.shape[-1] if x.ndim else 1
    sizes = (rounded(size // width), width) if rank > 1 else rounded(size)
    return rank, sizes, x.dtype, x.device, x.data_ptr() % ALIGNMENT, x.is_neg()


def _has_own_batches(b: Tensor, a: Tensor) -> bool:
    return b.shape[:-2] == a.shape[:-2] and 0 not in b.stride()


def _matrix_likeness(x: Tensor) -> Hashable:
    found = signature(x)
    if len(found[0]) == 2:
        (rows, cols), (row_step, col_step) = found[:2]
        if col_step == 1 or cols == 1:
            return rounded(rows), rounded(cols), found[1:]
        if row_step == 1:
            return rows, rounded(cols), found[1:]
    return found


def after(change: Callable[[Arguments], Arguments], product: Product, like: Arguments) -> Launch:
    """Computes the product of the changed arguments, whose layouts the first call shows."""
    names, inner = tuple(like), None

    def launch(*values: Any) -> None:
        nonlocal inner
        arguments = change(dict(zip(names, values, strict=True)))
        inner = inner or prepare(product, arguments)
        inner(*arguments.values())

    return launch


def _with_gate_apart(product: Product, like: Arguments) -> Launch:
    """A gate in the epilogue would keep the weight from being the operand that is read in place."""
    out, at = like["out"], list(like).index("out")
    wide = Result((*out.shape[:-1], 2 * out.shape[-1]), out.dtype)
    multiply = prepare(product._replace(activation=""), like | {"out": wide.stand_in()})

    def launch(*values: Any) -> None:
        both = values[at].new_empty((*values[at].shape[:-1], wide.shape[-1]))
        multiply(*values[:at], both, *values[at + 1 :])
        activate.run_into(values[at], both, product.activation)

    return shared(launch, when=is_shared(multiply))


def _by_setting(product: Product, like: Arguments) -> Launch:
    """Like PyTorch's own products, it reads the setting at each call, also in a compiled graph."""
    names, setting = tuple(like), torch.backends.cuda.matmul
    first = setting.fp32_precision == "tf32"
    launches = {first: prepare(product._replace(rounds=first), like)}

    def launch(*values: Any) -> None:
        if (rounds := setting.fp32_precision == "tf32") not in launches:
            arguments = dict(zip(names, values, strict=True))
            launches[rounds] = prepare(product._replace(rounds=rounds), arguments)
        launches[rounds](*values)

    return shared(launch, when=is_shared(launches[first]))


def _after_converting(factors: list[str], product: Product, like: Arguments) -> Launch:
    """Unlike operands, factors are small enough to convert for the plan too."""
    names, inner = tuple(like), prepare(product, operands.converted(factors, like))

    def launch(*values: Any) -> None:
        inner(*operands.converted(factors, dict(zip(names, values, strict=True))).values())

    # The copy of any other factor has strides that follow from its length.
    return shared(launch, is_shared(inner) and all(like[x].is_contiguous() for x in factors))


def _is_fused(product: Product, arguments: Arguments) -> bool:
    a, b = arguments["a"], arguments["b"]
    granularities: dict[str, Any] = {
        name: _granularity(name, layout_of(arguments[name]), tuple(arguments[name[-1]].shape))
        for name in FACTORS
        if arguments.get(name) is not None
    }
    # Only `b` is decoded, and that swaps the operands, which leave the rows after the last group.
    if a.itemsize < b.itemsize or (a.itemsize > b.itemsize and product.groups):
        return False
    return Quantization(**granularities).is_fused((dtype_name(a.dtype), dtype_name(b.dtype)))


def _granularity(name: str, factor: Layout, operand: tuple[int, ...]) -> Granularity:
    rows, columns = (
        "one" if own == 1 else "each" if own == size else "blocks"
        for own, size in zip((1, 1, *factor.unexpanded.shape)[-2:], operand[-2:], strict=True)
    )
    return Granularity(rows, columns) if name[-1] == "a" else Granularity(columns, rows)


def _prepare_views(product: Product, arguments: Arguments) -> Launch:
    """For a product that the kernel takes, once its tensors are viewed or repacked."""
    given = {name: x for name, x in arguments.items() if x is not None}
    if given.get("beta") == 0:
        given.pop("c", None)
    fitted = _fitted(product, given)
    restaged = _restaged(product, fitted)
    problem = _describe(product, given, fitted, restaged)
    copies = {x: [_AnyLength(restage.prepare(product.gpu, y, x))] for x, y in restaged.items()}
    kernel, aux = prepare_kernel(product.gpu, problem)
    names, places = ("a", "b", "out", *aux), {name: i for i, name in enumerate(arguments)}
    pick = itemgetter(*[places[name.removeprefix("sums_")] for name in names])
    # An operand's sums start from what the kernel gets of it.
    steps = [
        (i, names.index(name.removeprefix("sums_")), step)
        for i, name in enumerate(names)
        for step in _steps(product, name, given, fitted) + copies.get(name, [])
    ]
    a_at, b_at, out_at = (places[name] for name in names[:3])

    def launch_plain(*values: Any) -> None:
        kernel(values[a_at], values[b_at], values[out_at], None)

    def launch(*values: Any) -> None:
        picked = [*pick(values)]
        for i, source, step in steps:
            picked[i] = step(picked[source])
        kernel(picked[0], picked[1], picked[2], tuple(picked[3:]) or None)

    inner = launch if steps or aux else launch_plain
    repack = fitted["out"][0].repack
    if repack:
        return partial(_through_buffer, inner, out_at, repack)
    # A single column is contiguous along its rows, whose exact number then bears on the kernel.
    holds_length = 1 in (problem.n, problem.k) or not all(_is_any_length(x) for *_, x in steps)
    return shared(inner, when=not holds_length)


def _through_buffer(launch: Launch, place: int, repack: Repack, *values: Any) -> None:
    buffer = repack.allocate(values[place])
    launch(*values[:place], buffer, *values[place + 1 :])
    repack.write(values[place], buffer)


def _fitted(product: Product, given: Arguments) -> Fitted:
    a, b, out = given["a"], given["b"], given["out"]
    if product.group_size:
        layout = padded((out.shape[-1], a.shape[-1]), a.itemsize).transposed
        b = Result.of(layout, a.dtype).stand_in()
    batch = (1, len(given["offs"])) if product.groups else ()
    named = dict(
        zip(("a", "b", "out", "c"), operands_of(a, b, out, given.get("c"), batch), strict=False)
    )
    # A group may start at any row, but a load only at 16 bytes.
    if product.groups == "rows" or product.group_size:
        named["a"] = named["a"]._replace(k_major=True)
    named |= {name: factor_of(given[name], named[name[-1]]) for name in FACTORS if name in given}
    flat = product.activation in GATES or bool(product.group_size)
    found = to_views(list(named.values()), flat, grouped=bool(batch))
    return dict(zip(named, zip(*found, strict=True), strict=True))


def _restaged(product: Product, fitted: Fitted) -> dict[str, RestageKernel]:
    (a, left), (b, right) = fitted["a"], fitted["b"]
    # A product with a vector has time to spare, and cuBLAS does not round it either.
    has_vector = 1 in fitted["out"][1].shape[-2:] and not product.gpu.is_invariant
    splits = has_vector or not product.rounds
    sides = Side("a", left, a.itemsize), Side("b", right.transposed, b.itemsize)
    return restage.choose(*sides, splits, product.activation in GATES)


def _steps(product: Product, name: str, given: Arguments, fitted: Fitted) -> list[Step]:
    if name in ("alpha", "beta"):
        return [float]
    if name == "bias":
        return _bias_steps(given[name], fitted["b"][1].shape[-1], bool(product.groups))
    if name.startswith("sums"):
        return [_AnyLength(operands.sums_along_k, name[-1])]
    if name == "offs":
        offs = given[name]
        needed = {"int": offs.dtype != torch.int32, "resolve_neg": offs.is_neg()}
        return [_any_length(method) for method, is_needed in needed.items() if is_needed]
    if name == "b" and product.group_size:
        fits = given[name].is_contiguous() and has_usable_pointer(given[name])
        return [] if fits else [lambda words: words.new_empty(words.shape).copy_(words)]
    if name not in fitted:
        return []
    operand, view = fitted[name]
    view = view.unexpanded if name in FACTORS else view
    steps: list[Step] = [operand.repack.read] if operand.repack and name != "out" else []
    return steps if view.same_as(operand.memory) else [*steps, _viewing(operand.memory, view)]


def _viewing(memory: Layout, view: Layout) -> Step:
    """Where it can, without the number of rows, so that other calls can share it."""
    shape, added = memory.shape, len(view.shape) - len(memory.shape)
    if len(shape) > 2 and memory.same_as(dense(shape)):
        if view.same_as(dense((prod(shape[:-1]), shape[-1]))):
            return _any_length("flatten", 0, -2)
    if added > 0 and view.shape[added:] == shape and view.same_as(memory.broadcast_to(view.shape)):
        return _any_length("expand", *view.shape[:added], *[-1] * len(shape))
    return methodcaller("as_strided", *view)


class _AnyLength(partial[Tensor]):
    """A step that holds no length."""


def _is_any_length(step: Step) -> bool:
    return step is float or type(step) is _AnyLength


def _any_length(method: str, *sizes: int) -> Step:
    return _AnyLength(methodcaller(method, *sizes))


def _bias_steps(bias: Tensor, width: int, grouped: bool) -> list[Step]:
    steps: list[Step] = [Tensor.resolve_neg] * bias.is_neg()
    if grouped:
        return steps + [_any_length("unsqueeze", 0)] * (bias.ndim == 1)
    return steps + [lambda bias: bias.view(-1).expand(width)] * (bias.shape != (width,))


def _describe(
    product: Product, given: Arguments, fitted: Fitted, restaged: dict[str, RestageKernel]
) -> GemmProblem:
    a, b, out = given["a"], given["b"], given["out"]
    views = {name: view for name, (_, view) in fitted.items()}
    *batch, m, n = views["out"].shape
    order, aligned = _store_order(views["out"], out.itemsize)
    c, bias = [dtype_name(given[name].dtype) if name in given else "" for name in ("c", "bias")]
    granularities: dict[str, Any] = {
        name: _granularity(name, views[name], views[name[-1]].shape)
        for name in FACTORS
        if name in given
    }
    fast = product.fast_accum and a.is_floating_point() and a.itemsize == 1
    quantization = UNQUANTIZED
    if granularities or fast or product.group_size:
        group_size = min(product.group_size, BLOCK)
        quantization = Quantization(**granularities, fast_accum=fast, group_size=group_size)
    dtypes = dtype_name(a.dtype), "int4" if product.group_size else dtype_name(b.dtype)
    if any(copy.splits for copy in restaged.values()):
        dtypes = (PARTS, FP32) if "a" in restaged else (FP32, PARTS)
    elif a.dtype == torch.float32:
        dtypes = TF32, TF32
    return GemmProblem(
        m=m,
        n=n,
        k=a.shape[-1],
        batches=prod(batch),
        dtypes=dtypes,
        out_dtype=dtype_name(out.dtype),
        a_k_major="a" in restaged or views["a"].has_aligned_rows(a.itemsize),
        b_k_major="b" in restaged
        or views["b"].transposed.has_aligned_rows(fitted["b"][0].itemsize),
        batched=bool(batch),
        out_order=order,
        out_aligned=aligned and (has_usable_pointer(out) or bool(fitted["out"][0].repack)),
        epilogue=Epilogue(given.get("alpha", 1) != 1, c, bias, product.activation, *product[-5:]),
        quantization=quantization,
        groups=product.groups,
        gathers="rows" in given,
    )


def _store_order(out: Layout, itemsize: int) -> tuple[str, bool]:
    """Along what `out` is contiguous, and whether those lines have aligned pitches."""
    if out.has_aligned_rows(itemsize):
        return "rows", True
    if out.transposed.has_aligned_rows(itemsize):
        return "cols", True
    return "rows" if out.steps[-1] == 1 else "cols" if out.steps[-2] == 1 else "none", False


def prepare_kernel(gpu: Gpu, problem: GemmProblem) -> tuple[Kernel, tuple[str, ...]]:
    """Gives the kernel, and the names of what it takes in `aux`.

    The operands and `out` are matrices or, if `batched`, have two equal batch dimensions in front.
    The addresses of `a` and `b` and all their strides but one are multiples of 16 bytes, and no
    size is 0. Two 8-bit operands are both K-major, and of two 32-bit ones at least one. So is one
    of `PARTS`, as `RestageKernel` writes it. An int4 `b` is its packed words, and not batched. At
    any strides, `aux` has:

    - The epilogue's terms. `c` has the rank of `out`, and `bias` is (N,). A function takes the
      `height` of one matrix, and its `captures`.
    - What `problem.quantization.aux` names, each with its operand's rank and order of dimensions.
      A dimension of size 1 broadcasts. Scales and zero points are fp32. Sums are int32, over K.
    - With `groups`, `offs`. The batch is then (1, groups), and a tensor that all groups share is
      expanded. `bias` is (groups or 1, N). An int4 `b` has the groups one below the other.
    - If it `gathers`, the `rows` of `a` that the product takes.
    """
    problem.check_sizes()
    candidate = overrides.pick(search.choose(gpu, problem), search.ranked(gpu, problem))
    config, tile, shape = candidate.kernel, candidate.kernel.tile, candidate.launch_shape
    kernel = compiler.load(config, gpu.target)
    if config.indexed:
        kernel = partial(_with_table, kernel, problem.batches + 1)
    guesses.order(gpu, problem)
    names = tuple(_other_side(x) if config.swapped else x for x in config.aux if x not in _OWN)
    first = (tuple(shape), 0) * (tile.arch == 90)
    if not (config.split or candidate.claims):
        return partial(kernel, *first), names
    split = (candidate.whole, candidate.parts, candidate.lead) * config.split
    piece_bytes = tile.warps * COUNTER_BYTES + candidate.parts * tile.m * tile.n * 4
    size, claims = candidate.tails * shape.down * shape.across * piece_bytes, candidate.claims

    def launch(a: Tensor, b: Tensor, out: Tensor, aux: Any, /) -> None:
        workspace = a.new_empty(size + COUNTER_BYTES, dtype=torch.uint8)  # the counters are last
        head = (first[0], workspace.data_ptr() + size) if claims else first
        kernel(*head, a, b, out, (*(aux or ()), *split, workspace) if split else aux)

    return launch, names


def _with_table(kernel: Any, size: int, *arguments: Any) -> None:
    kernel(*arguments[:-1], (*arguments[-1], arguments[-2].new_empty(size, dtype=torch.int32)))


def _other_side(name: str) -> str:
    stem, _, side = name.partition("_")
    return f"{stem}_{'b' if side == 'a' else 'a'}" if side else name
