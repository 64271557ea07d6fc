"""Plans: all that a call's shapes, strides and options decide, worked out once.

A key holds everything that checking and planning read, so a hit needs no checks.
A miss is checked, and may then find the launch of a call that was much like it.
Neither keys nor plans hold a caller's tensor.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import gcd
from operator import methodcaller
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from cute_kernels.runtime import ahead
from cute_kernels.runtime.checks import check_destination, check_size
from cute_kernels.runtime.gpu import Gpu, current_gpu, plan_cache
from cute_kernels.runtime.invariance import MODE
from cute_kernels.runtime.layout import ALIGNMENT, MAX_SIZE, Layout, dense_strides
from cute_kernels.runtime.overrides import DRY_RUN, OVERRIDE
from cute_kernels.runtime.staging import bytes_spanned, check_writable, layout_of

MAX_PLANS = 8192
PLANS = plan_cache()

_override, _dry_run = OVERRIDE.get, DRY_RUN.get
_META = torch.device("meta")


class Result(NamedTuple):
    """A tensor that a call returns. Under a tracer its sizes may be symbolic."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None = None  # or contiguous

    @staticmethod
    def of(layout: Layout, dtype: torch.dtype) -> "Result":
        return Result(layout.shape, dtype, layout.strides)

    def new(self, beside: Tensor) -> Tensor:
        if self.strides is None:
            return beside.new_empty(self.shape, dtype=self.dtype)
        return beside.new_empty_strided(self.shape, self.strides, dtype=self.dtype)

    @property
    def maker(self) -> Callable[[Tensor], Tensor]:
        """`new`, with no Python to run."""
        shape, dtype, strides = self
        return methodcaller(
            "new_empty_strided", shape, strides or dense_strides(shape), dtype=dtype
        )

    def stand_in(self) -> Tensor:
        """Without memory. Its address, 0, is aligned like a new tensor's."""
        if self.strides is None:
            return torch.empty(self.shape, dtype=self.dtype, device=_META)
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=_META)


class Launch(Protocol):
    """Fills the results, which come first, from the call's arguments. None is a result unwanted."""

    def __call__(self, *args: Any, **kwargs: Any) -> object: ...


def shared(launch: Any, when: bool = True) -> Launch:
    """Marks a launch that holds no size but those in its op's `likeness`."""
    launch.is_shared = when
    return launch


def is_shared(launch: Launch) -> bool:
    return getattr(launch, "is_shared", False)


def signature(t: Tensor) -> tuple[Any, ...]:
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % ALIGNMENT, t.is_neg()


def outline(t: Tensor, lengths: int) -> Hashable:
    """A likeness without the first `lengths` sizes, of whose strides it has only the alignment.

    It still tells whether such a size is 1, and whether a tensor is empty or near a limit.
    """
    if not 0 < t.numel() <= MAX_SIZE:
        return signature(t)
    shape, strides = tuple(t.shape), t.stride()
    pitches = [shape[i] > 1 and gcd(strides[i], ALIGNMENT) for i in range(lengths)]
    layout = *pitches, shape[lengths:], strides[lengths:], strides[-1:] == (1,), t.is_contiguous()
    return layout, t.dtype, t.device, t.data_ptr() % ALIGNMENT, t.is_neg()


def key_of(*arguments: Any) -> Hashable:
    """Serves any op, but takes three times as long as a key that is written for one."""
    return tuple([signature(x) if isinstance(x, Tensor) else x for x in arguments])


@dataclass(eq=False)
class Planned:
    """A function of positional arguments, of which the first is a tensor, on plain tensors.

    Args:
        names: of its arguments.
        check: `(*arguments)` gives a `Result` or None for each result, or raises. It also runs on
            fake tensors.
        prepare: `(gpu, *results, *arguments)` gives the `Launch` for tensors laid out like these.
        reference: `(*arguments)` gives the results, on the CPU.
        likeness: `(*arguments)` gives a coarse key. Valid calls that have the same one share a
            launch that is marked as `shared`, so it must tell an empty or oversized call apart.
        key: `(*arguments)` gives all that `check` and `prepare` read.
        constant: `(*arguments)` gives each result's value where that takes no kernel, else None.
        out_likeness: `(out)` gives all that such a launch depends on in a caller's `out`.
        mutates: the arguments that it writes.
        in_place: an argument that may be `out` itself.
        returns_one: whether it returns its only result, rather than a tuple.
        eager: its `autograd.Function`, if it has a gradient.
    """

    names: Sequence[str]
    check: Callable[..., Sequence[Result | None]]
    prepare: Callable[..., Launch]
    reference: Callable[..., Any]
    likeness: Callable[..., Hashable] = key_of
    key: Callable[..., Hashable] = key_of
    constant: Callable[..., Sequence[float] | None] | None = None
    out_likeness: Callable[[Tensor], Hashable] = signature
    mutates: Sequence[str] = ()
    in_place: str = ""
    returns_one: bool = True
    eager: Any = None

    def run(self, *arguments: Any) -> Any:
        key = self, MODE.is_on, _override(), _dry_run(), self.key(*arguments)
        return (PLANS.get(key) or _remember(key, self._plan(key[1], arguments)))(*arguments)

    def run_first(self, *arguments: Any) -> Tensor:
        """The first result alone. The others are not computed."""
        key = self, MODE.is_on, _override(), _dry_run(), self.key(*arguments), None
        return (PLANS.get(key) or _remember(key, self._plan(key[1], arguments, True)))(*arguments)

    def run_into(self, out: Tensor, *arguments: Any, first_only: bool = False) -> Any:
        """With the first result in `out`: any view of its shape, even one of an argument."""
        own = self.key(*arguments)
        key = self, MODE.is_on, _override(), _dry_run(), own, signature(out), first_only
        plan = PLANS.get(key) or _remember(key, self._plan_into(key[1], out, arguments, first_only))
        return plan(out, *arguments)

    def _checked(self, arguments: tuple[Any, ...]) -> Sequence[Result | None]:
        """`check`, and what only real tensors can show."""
        results = self.check(*arguments)
        for name in self.mutates:
            if (tensor := arguments[self.names.index(name)]) is not None:
                check_writable(name.removeprefix("new_"), tensor, in_place=True)
        return results

    def _plan(self, mode: bool, arguments: tuple[Any, ...], first_only: bool = False) -> Any:
        """`mode` is as the key has it, though another thread may have switched it since."""
        first, *others = self._checked(arguments)
        assert first is not None
        others = [None] * len(others) if first_only else others
        like = mode, first_only, self, _override(), _dry_run(), self.likeness(*arguments)
        launch = PLANS.get(like) or self._shared_launch(like, first.stand_in(), others, arguments)
        (shape, dtype, strides), is_single = first, first_only or self.returns_one
        if not (is_single and dtype is arguments[0].dtype):
            makers = [x and x.maker for x in (first, *others)]
            return partial(_run_launch, launch, makers, is_single)
        strides = strides or dense_strides(shape)

        def plan_one(*arguments: Any) -> Tensor:
            out = arguments[0].new_empty_strided(shape, strides)  # a dtype would cost host time
            launch(out, *others, *arguments)
            return out

        return plan_one

    def _plan_into(
        self, mode: bool, out: Tensor, arguments: tuple[Any, ...], first_only: bool
    ) -> Callable[..., Any]:
        first, *others = self._checked(arguments)
        assert first is not None
        check_destination(out, arguments[0], first.shape, first.dtype)
        check_writable("out", out)
        others = [None] * len(others) if first_only else others
        alike = self.likeness(*arguments), self.out_likeness(out)
        like = mode, first_only, self, _override(), _dry_run(), *alike
        launch = PLANS.get(like) or self._shared_launch(like, out, others, arguments)
        overlaps, is_single = self._overlap_test(out, arguments), first_only or self.returns_one

        def plan(out: Tensor, *arguments: Any) -> Any:
            if overlaps(out, arguments):
                if is_single:
                    return out.copy_(self.run_first(*arguments))
                result, *rest = self.run(*arguments)
                return out.copy_(result), *rest
            rest = others and [x and x.new(out) for x in others]
            launch(out, *rest, *arguments)
            increment_version(out)
            return out if is_single else (out, *rest)

        return plan

    def _shared_launch(
        self, like: tuple[Any, ...], first: Tensor, others: list[Any], arguments: tuple[Any, ...]
    ) -> Launch:
        launch = self._launch(like[0], [first, *[x and x.stand_in() for x in others]], arguments)
        return _remember(like, launch) if is_shared(launch) else launch

    def _overlap_test(self, out: Tensor, arguments: tuple[Any, ...]) -> Callable[..., bool]:
        """Gives whether writing such an `out` could change what is still to be read."""
        size, device, inputs = bytes_spanned(out), out.device, []
        for i, x in enumerate(arguments):
            if x is not None and isinstance(x, Tensor) and x.device == device:
                may_be_out = self.names[i] == self.in_place and _is_laid_out_as(x, out)
                inputs.append((i, bytes_spanned(x), may_be_out))

        def overlaps(out: Tensor, arguments: tuple[Any, ...]) -> bool:
            start = out.data_ptr()
            for i, extent, may_be_out in inputs:
                offset = arguments[i].data_ptr() - start
                if -extent < offset < size and (offset or not may_be_out):
                    return True
            return False

        return (lambda out, arguments: False) if out.is_meta else overlaps

    def _launch(
        self, mode: bool, results: list[Tensor | None], arguments: tuple[Any, ...]
    ) -> Launch:
        named = zip(self.names, arguments, strict=False)
        tensors = {name: x for name, x in named if isinstance(x, Tensor)}
        written = [name for name in self.mutates if name in tensors]
        is_empty = not any(x.numel() for x in results if x is not None)
        if (is_empty and not written) or (arguments[0].is_meta and not _dry_run()):
            return _do_nothing
        if values := self.constant and self.constant(*arguments):
            return partial(_fill, values)
        if (gpu := gpu_for(arguments[0].device)) is None:
            return partial(self.run_reference, len(results))
        for name, tensor in tensors.items():
            check_size(name, tensor)
        launch = ahead.prepare(
            self, replace(gpu, is_invariant=True) if mode else gpu, results, arguments
        )
        places = [len(results) + self.names.index(name) for name in written]
        return shared(partial(_mutate, launch, places), is_shared(launch)) if places else launch

    def run_reference(self, count: int, *tensors: Any) -> None:
        """A `Launch` of `count` results."""
        found = self.reference(*tensors[count:])
        for result, values in zip(
            tensors[:count], [found] if self.returns_one else found, strict=True
        ):
            if result is not None:
                result.copy_(values)


def _is_laid_out_as(x: Tensor, out: Tensor) -> bool:
    layout = layout_of(out)
    return x.dtype == out.dtype and layout_of(x).broadcast_to(layout.shape).same_as(layout)


def _run_launch(launch: Launch, makers: list[Any], is_single: bool, *arguments: Any) -> Any:
    beside = arguments[0]
    results = [new and new(beside) for new in makers]
    launch(*results, *arguments)
    return results[0] if is_single else tuple(results)


def _do_nothing(*arguments: Any) -> None:
    pass


def _fill(values: Sequence[float], *results: Any) -> None:
    for value, result in zip(values, results, strict=False):
        if result is not None:
            result.fill_(value)


def _mutate(launch: Launch, places: list[int], *arguments: Any) -> None:
    launch(*arguments)
    increment_version([arguments[i] for i in places])


def planned_once(
    key: Hashable, plan: Callable[[], Any], keeps: Callable[[Any], bool] = bool
) -> Any:
    """For a step inside an op."""
    key = _override(), _dry_run(), key
    if found := PLANS.get(key):
        return found
    return _remember(key, made) if keeps(made := plan()) else made


def _remember(key: Hashable, plan: Callable[..., Any]) -> Callable[..., Any]:
    if _dry_run():  # its kernels do nothing
        return plan
    # The oldest goes, which spares every hit the bookkeeping of an LRU.
    if len(PLANS) >= MAX_PLANS:
        PLANS.popitem(last=False)
    PLANS[key] = plan
    return plan


def gpu_for(device: torch.device) -> Gpu | None:
    """The GPU to plan for, or None where the reference runs."""
    if dry_run := _dry_run():
        return dry_run.gpu
    return current_gpu(device.index) if device.type == "cuda" else None


@cache
def dtype_name(dtype: torch.dtype) -> Any:
    """A dtype as kernel configs, which know nothing of torch, spell it."""
    return str(dtype).removeprefix("torch.")
