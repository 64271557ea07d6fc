"""Running a user's function on stand-ins, which note what is done to them and compute nothing.

Every call does this, so it sees what the closure, the globals and any attributes hold now. The
steps are the key under which `trace` keeps the program. Tensors and most numbers are left out of
them, and go to the kernel as arguments.
"""

import operator
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, NoReturn

import torch
from torch import Tensor

from cute_kernels.device.program import MAX_INTEGER
from cute_kernels.pointwise.trace import Step, dtype_of

# By their names without underscores, the functions that take a tensor wherever they take a number.
# A kernel is compiled for an integer divisor or exponent, since that makes it far cheaper.
_TAKE_INTEGERS = frozenset(
    "add sub rsub subtract mul multiply truediv true_divide div divide lt le gt ge eq ne less "
    "less_equal greater greater_equal not_equal where masked_fill clamp clip clamp_min "
    "clamp_max".split()
)
_TAKE_FLOATS = _TAKE_INTEGERS | {"floordiv", "floor_divide", "mod", "remainder", "fmod", "pow"}
_OPERAND_KEYWORDS = "input", "other", "min", "max", "value", "exponent"
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int32, torch.int16)
_DTYPES += (torch.int8, torch.uint8, torch.bool)  # type: ignore[assignment]


class Tape:
    """`name` is the argument that the function came as, and `beside` one of the call's tensors."""

    def __init__(self, name: str, beside: Tensor) -> None:
        self.name, self.device, self.is_double = name, beside.device, beside.dtype is torch.float64
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.floats: list[float] = []
        self.integers: list[int] = []
        self._slots: dict[int, tuple[int, Tensor]] = {}

    def add(self, *step: Any) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def arguments(self, dtypes: tuple[torch.dtype, ...]) -> list["StandIn"]:
        return [StandIn(self, self.add("argument", i, dtype)) for i, dtype in enumerate(dtypes)]

    def call(self, function: Any, name: str, arguments: Any, keywords: Any = None) -> "StandIn":
        """`function` may be the name of a method."""
        floats = name in _TAKE_FLOATS
        integers = name in _TAKE_INTEGERS and not (keywords and keywords.get("rounding_mode"))
        operands = tuple([self.operand(x, floats, integers) for x in arguments])
        named = keywords and [
            (key, self.operand(x, *(floats, integers) * (key in _OPERAND_KEYWORDS)))
            for key, x in keywords.items()
        ]
        return StandIn(self, self.add("call", function, operands, tuple(named or ())))

    def operand(self, x: Any, floats: bool = False, integers: bool = False) -> Any:
        """The number of a step, or a constant with its type."""
        kind = type(x)
        if kind is StandIn and x.tape is self:
            return x.step
        if kind is float:
            if not floats:
                return kind, x
            self.floats.append(x)
            return self.add("float", len(self.floats) - 1)
        if kind is int or kind is torch.SymInt:
            if not (integers and -MAX_INTEGER <= x <= MAX_INTEGER):
                return int, int(x)
            self.integers.append(x)
            return self.add("integer", len(self.integers) - 1)
        if isinstance(x, Tensor):
            return self._whole(x)
        if kind is bool or x is None or kind is torch.dtype:
            return kind, x
        if isinstance(x, (Real, torch.SymFloat)):  # NumPy's too
            return self.operand(int(x) if isinstance(x, Integral) else float(x), floats, integers)
        if kind is torch.device or (kind is str and x.startswith(("cuda", "cpu"))):
            return str, "cpu"  # where the steps are traced
        if kind is str or (isinstance(x, (tuple, list)) and all(type(n) is int for n in x)):
            return kind, x if kind is str else tuple(x)
        raise TypeError(f"{self.name} uses {x!r}; an operand must be one element, or a number")

    def load(self, tensor: Tensor, indices: tuple[Any, ...]) -> Any:
        if not all(isinstance(x, (StandIn, Integral, torch.SymInt, Tensor)) for x in indices):
            raise TypeError(f"{self.name} indexes a tensor with {indices}; each must be an integer")
        if len(indices) < tensor.ndim:
            return Slice(self, tensor, indices)
        if len(indices) > tensor.ndim or 0 in tensor.shape:
            raise ValueError(
                f"{self.name} gives {len(indices)} indices to a tensor of shape "
                f"{tuple(tensor.shape)}, which has no such element"
            )
        operands = tuple([self.operand(x, integers=True) for x in indices]) or ((int, 0),)
        slot = self._slot(tensor)
        return StandIn(self, self.add("load", slot, self.tensors[slot].dtype, operands))

    def _whole(self, tensor: Tensor) -> int:
        if tensor.numel() != 1:
            raise ValueError(
                f"{self.name} uses a whole tensor of shape {tuple(tensor.shape)}; "
                "it must index each of its dimensions"
            )
        is_number = tensor.ndim == 0 and tensor.is_cpu and self.device.type != "cpu"
        if not is_number or (tensor.requires_grad and torch.is_grad_enabled()):
            return self.load(tensor, (0,) * tensor.ndim).step
        operand = self.operand(tensor.item(), floats=True, integers=True)
        return self.add("call", torch.as_tensor, (operand,), ())

    def _slot(self, tensor: Tensor) -> int:
        if id(tensor) in self._slots:
            return self._slots[id(tensor)][0]
        if tensor.device != self.device:
            raise ValueError(
                f"{self.name} captures a tensor on {tensor.device}; "
                f"it must be on the inputs' device, {self.device}"
            )
        taken = tensor if tensor.ndim else tensor[None]
        if tensor.dtype not in _DTYPES:
            if not tensor.is_floating_point():
                raise TypeError(
                    f"{self.name} captures a tensor of {tensor.dtype}; "
                    "it must hold real floats, signed integers, uint8 or bools"
                )
            taken = taken.double() if self.is_double else taken.float()
        if (
            tensor.requires_grad and not self.steps[0][2].is_floating_point
        ):  # a mask has no gradient
            taken = taken.detach()
        self._slots[id(tensor)] = len(self.tensors), tensor
        self.tensors.append(taken)
        return len(self.tensors) - 1


class StandIn:
    """For a tensor of one element."""

    __slots__ = ("step", "tape")
    __array_ufunc__ = None  # so that a NumPy number leaves an operator to this class

    def __init__(self, tape: Tape, step: int) -> None:
        self.tape, self.step = tape, step

    @property
    def dtype(self) -> torch.dtype:
        return dtype_of(self.tape.name, tuple(self.tape.steps[: self.step + 1]))

    @property
    def device(self) -> torch.device:
        return self.tape.device

    def __repr__(self) -> str:
        return "an element"

    def __getattr__(self, name: str) -> Callable[..., "StandIn"]:
        if name in ("item", "tolist"):
            self.__bool__()
        if name.startswith("_") or not callable(getattr(Tensor, name, None)):
            raise AttributeError(
                f"{self.tape.name} asks for {name}, which an element does not have"
            )
        return lambda *args, **keywords: self.tape.call(name, name, (self, *args), keywords)

    def __bool__(self) -> NoReturn:
        raise TypeError(
            f"{self.tape.name} turns a value into a Python number or bool, which only the GPU "
            "could tell; use torch functions, with torch.where, & and | for if, and and or"
        )

    __int__ = __float__ = __bool__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, keywords: Any = None) -> Any:
        name = function.__name__.strip("_")
        if name == "getitem":
            indices = args[1] if type(args[1]) is tuple else (args[1],)
            return _tape_among(indices).load(args[0], indices)
        tape = _tape_among((*args, *(keywords or {}).values()))
        if name == "setitem" or (function.__name__[-1] == "_" != function.__name__[0]):
            raise TypeError(f"{tape.name} calls {function.__name__}; it must not change a tensor")
        return tape.call(function, name, args, keywords)


def _tape_among(values: Any) -> Tape:
    for x in values:
        if isinstance(x, StandIn):
            return x.tape
    return _tape_among([x for group in values if isinstance(group, (tuple, list)) for x in group])


def _add_operator(name: str, reflected: bool = False) -> None:
    function = getattr(operator, f"__{name}__")
    setattr(
        StandIn, f"__{name}__", lambda *operands: operands[0].tape.call(function, name, operands)
    )
    if reflected:
        setattr(StandIn, f"__r{name}__", lambda x, other: x.tape.call(function, name, (other, x)))


for _name in "add sub mul truediv floordiv mod pow and or xor lshift rshift".split():
    _add_operator(_name, reflected=True)
for _name in "lt le gt ge eq ne neg pos abs invert".split():
    _add_operator(_name)


class Slice(StandIn):
    """A captured tensor with its first indices, as in `table[h][i]`. It is no operand."""

    __slots__ = ("indices", "tensor")

    def __init__(self, tape: Tape, tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.tape, self.tensor, self.indices = tape, tensor, indices

    def __repr__(self) -> str:
        return f"a tensor of shape {tuple(self.tensor.shape)} with {len(self.indices)} indices"

    def __getitem__(self, index: Any) -> Any:
        more = index if type(index) is tuple else (index,)
        return self.tape.load(self.tensor, (*self.indices, *more))
