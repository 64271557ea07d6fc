"""A packed weight as a module, so that it moves and is saved with its model."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK
from cute_kernels.gemm.int4 import checkpoints, format
from cute_kernels.reference import int4 as reference
from cute_kernels.runtime.checks import check_tensors

FLOATS = (torch.float16, torch.bfloat16, torch.float32)


class Int4Weight(torch.nn.Module):
    """An (out_features, in_features) weight whose elements stand for `scale * (code - zero)`.

    The constructor gives zeros, to load a state dict into. The state is integer buffers, which a
    change of dtype leaves alone: `words`, `header` with the format's version and the sizes, and
    `order` if the words' columns are not in the input's order.
    """

    words: Tensor
    header: Tensor
    order: Tensor | None

    def __init__(
        self,
        out_features: int,
        in_features: int,
        group_size: int = 128,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        _check_sizes(out_features, in_features, group_size)
        self.out_features, self.in_features, self.group_size = out_features, in_features, group_size
        shape = format.words_shape(*self.sizes)
        self.register_buffer("words", torch.zeros(shape, dtype=torch.int32, device=device))
        self.register_buffer("header", torch.tensor([format.VERSION, *self.sizes], device=device))
        self.register_buffer("order", None)

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        if not hasattr(self, "order"):  # pickled with format 1
            self.register_buffer("order", None)

    @property
    def sizes(self) -> tuple[int, int, int]:
        """The constructor's arguments."""
        return self.out_features, self.in_features, self.group_size

    @classmethod
    def from_codes(
        cls, codes: Tensor, scale: Tensor, zero: Tensor, group_size: int = 128
    ) -> "Int4Weight":
        """Packs a weight that is already quantized. It waits for the device, to check ranges.

        Args:
            codes: (out_features, in_features), integers in 0..15.
            scale: (out_features, groups) in fp16, bf16 or fp32, which loses its lowest 4 bits.
            zero: shaped like `scale`, integers in 0..15.
        """
        check_tensors(codes=codes, scale=scale, zero=zero)
        if codes.ndim != 2:
            raise ValueError(
                f"codes has shape {tuple(codes.shape)}; it must be (out_features, in_features)"
            )
        n, k = codes.shape
        weight = cls(n, k, group_size, device=codes.device)
        _check_factors(codes, (n, -(-k // group_size)), scale=scale, zero=zero)
        if scale.dtype not in FLOATS:
            raise TypeError(f"scale is {scale.dtype}; it must be one of {FLOATS}")
        _check_nibbles(codes=codes, zero=zero)
        scale = scale.detach().float().resolve_neg()
        for rows, strips in format.chunks(n, k):
            parts = codes[rows].byte(), scale[rows], zero[rows].byte()
            weight.words[:, strips] = format.encode(*parts, group_size)
        return weight

    @classmethod
    def from_checkpoint(
        cls, state: Mapping[str, Tensor], prefix: str, *, format: checkpoints.Format
    ) -> "Int4Weight":
        """Repacks a published layer on its tensors' device, with no rounding.

        Args:
            state, prefix: a state dict, and the layer's name in it.
            format: "awq", "gptq", "gptq_v2" or "compressed-tensors".
        """
        codes, scale, zero, size, order = checkpoints.read(state, prefix, format)
        weight = cls.from_codes(codes if order is None else codes[:, order], scale, zero, size)
        weight._take_order(order)
        return weight

    def _take_order(self, order: Tensor | None) -> None:
        version = format.VERSION if order is None else format.ORDERED_VERSION
        self.order, self.header = order, self.header.new_tensor([version, *self.sizes])

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor], prefix: str = "") -> "Int4Weight":
        """The weight that `state` holds under `prefix`. It shares those tensors."""
        weight = cls(*_saved_sizes(state, prefix), device="meta")
        weight.words, weight.header = state[f"{prefix}words"], state[f"{prefix}header"]
        weight.order = state.get(f"{prefix}order")
        return weight

    def dequantize(self, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        """The (out_features, in_features) matrix that `linear` multiplies an `x` of `dtype` by."""
        if dtype not in (*FLOATS, torch.float64):
            raise TypeError(f"dtype is {dtype!r}; it must be torch.float64 or one of {FLOATS}")
        matrix = dequantize(self.words, *self.sizes, dtype)
        return matrix if self.order is None else matrix[:, self.order.argsort()]

    def extra_repr(self) -> str:
        return "out_features={}, in_features={}, group_size={}".format(*self.sizes)

    def _load_from_state_dict(self, state: Mapping[str, Tensor], prefix: str, *rest: Any) -> None:
        if f"{prefix}words" in state or f"{prefix}header" in state:
            if (saved := _saved_sizes(state, prefix)) != self.sizes:
                raise ValueError(
                    f"{prefix}header has (out_features, in_features, group_size) = {saved}, but "
                    f"this Int4Weight has {self.sizes}; Int4Weight.from_state_dict takes any"
                )
            order = state.get(f"{prefix}order")
            if (order is None) != (self.order is None):
                self.order = order if order is None else order.to(self.words.device, copy=True)
        super()._load_from_state_dict(state, prefix, *rest)


def pack_int4(weight: Tensor, *, group_size: int = 128) -> Int4Weight:
    """Rounds a weight to 4 bits for `linear`. It is an offline step, in plain PyTorch.

    Args:
        weight: (out_features, in_features) in fp16, bf16 or fp32, on any device. It may be a
            parameter: the result is a new weight, which no gradient passes.
        group_size: how many elements of a row share a scale and a zero point: 32, 64 or a multiple
            of 128. A row's last group may be shorter.
    """
    check_tensors(weight=weight)
    if weight.dtype not in FLOATS:
        raise TypeError(f"weight is {weight.dtype}; it must be one of {FLOATS}")
    if weight.ndim != 2:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}; it must be (out_features, in_features)"
        )
    n, k = weight.shape
    packed = Int4Weight(n, k, group_size, device=weight.device)
    for rows, strips in format.chunks(n, k):
        parts = reference.quantize(weight.detach()[rows], group_size)
        packed.words[:, strips] = format.encode(*parts, group_size)
    return packed


def dequantize(words: Tensor, n: int, k: int, group_size: int, dtype: torch.dtype) -> Tensor:
    result = words.new_empty((n, k), dtype=dtype)
    for rows, strips in format.chunks(n, k):
        parts = format.decode(words[:, strips], group_size)
        part = reference.dequantize(*parts, min(group_size, BLOCK), dtype)
        result[rows] = part[: n - rows.start, :k]
    return result


def check_words(name: str, words: Tensor, n: int, k: int, group_size: int) -> None:
    shape = format.words_shape(n, k, group_size)
    if words.dtype != torch.int32 or tuple(words.shape) != shape:
        raise ValueError(
            f"{name} is {words.dtype} of shape {tuple(words.shape)}; a {n} x {k} weight in groups "
            f"of {group_size} needs torch.int32 of shape {shape}"
        )


def _saved_sizes(state: Mapping[str, Tensor], prefix: str) -> tuple[int, int, int]:
    for key in f"{prefix}header", f"{prefix}words":
        if key not in state:
            raise ValueError(f"the state dict has no {key!r}; an Int4Weight needs header and words")
    header = state[f"{prefix}header"].flatten().tolist()
    if len(header) != 4 or header[0] not in (format.VERSION, format.ORDERED_VERSION):
        raise ValueError(
            f"{prefix}header is {header}, whose first number is the int4 format's version; this "
            "release reads [1 or 2, out_features, in_features, group_size]"
        )
    version, n, k, group_size = header
    _check_order(f"{prefix}order", state.get(f"{prefix}order"), version, k)
    _check_sizes(n, k, group_size)
    check_words(f"{prefix}words", state[f"{prefix}words"], n, k, group_size)
    return n, k, group_size


def _check_order(name: str, order: Tensor | None, version: int, k: int) -> None:
    if (order is None) != (version == format.VERSION):
        raise ValueError(f"the header has version {version}, and only version 2 has {name}")
    if order is not None and (order.dtype != torch.int64 or sorted(order.tolist()) != [*range(k)]):
        raise ValueError(f"{name} must be int64, and hold each number from 0 to {k - 1} once")


def _check_sizes(n: int, k: int, group_size: int) -> None:
    for name, value in ("out_features", n), ("in_features", k), ("group_size", group_size):
        if type(value) is not int:
            raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if n < 0 or k < 0:
        raise ValueError(f"out_features is {n} and in_features {k}; neither may be negative")
    if group_size not in (32, 64) and (group_size <= 0 or group_size % BLOCK):
        raise ValueError(f"group_size is {group_size}; it must be 32, 64 or a multiple of {BLOCK}")


def _check_factors(codes: Tensor, shape: tuple[int, int], **factors: Tensor) -> None:
    for name, factor in factors.items():
        if factor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(factor.shape)}; with codes of shape {tuple(codes.shape)} "
                f"it must be (out_features, groups) = {shape}"
            )
        if factor.device != codes.device:
            raise ValueError(f"{name} is on {factor.device}; it must be on codes' {codes.device}")


def _check_nibbles(**tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.dtype not in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
            raise TypeError(f"{name} is {tensor.dtype}; it must hold integers in 0..15")
        if tensor.numel() and not tensor.is_meta:
            low, high = map(int, tensor.aminmax())
            if low < 0 or high > 15:
                raise ValueError(f"{name} has values from {low} to {high}; they must lie in 0..15")
