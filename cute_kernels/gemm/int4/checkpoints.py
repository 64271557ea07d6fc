"""One layer's tensors as AWQ, GPTQ and compressed-tensors publish them; see `docs/int4.md`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import torch
from torch import Tensor

from cute_kernels.gemm.blocks.sizes import BLOCK, ceil_div, round_up

Format = Literal["awq", "gptq", "gptq_v2", "compressed-tensors"]
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7  # where a word has its eight columns
_ONES = 0x1111_1111


class Unpacked(NamedTuple):
    """As `Int4Weight.from_codes` takes them."""

    codes: Tensor
    scale: Tensor
    zero: Tensor
    group_size: int
    order: Tensor | None


@dataclass(frozen=True)
class _Layer:
    state: Mapping[str, Tensor]
    prefix: str
    format: str

    def has(self, name: str) -> bool:
        return self.state.get(self.prefix + name) is not None

    def get(self, name: str, kind: str, **sizes: int | None) -> Tensor:
        """`kind` is "int32", "integers" or "floats". A size of None may be any from 1."""
        key = self.prefix + name
        if not isinstance(x := self.state.get(key), Tensor):
            raise ValueError(f"the state dict has no tensor {key!r}, which {self.format} needs")
        is_right = x.is_floating_point() == (kind == "floats")
        if not is_right or (kind == "int32" and x.dtype != torch.int32):
            raise TypeError(f"{key} is {x.dtype}; in {self.format} it must hold {kind}")
        pairs = zip(x.shape, sizes.values(), strict=False)
        if x.ndim != len(sizes) or any(not n or size not in (None, n) for n, size in pairs):
            wanted = ", ".join(label + f"={n}" * (n is not None) for label, n in sizes.items())
            raise ValueError(
                f"{key} has shape {tuple(x.shape)}; in {self.format} it must be ({wanted})"
            )
        return x.detach()


def read(state: Mapping[str, Tensor], prefix: str, format: Format) -> Unpacked:
    if format not in get_args(Format):
        raise ValueError(f"format is {format!r}; it must be one of {get_args(Format)}")
    layer = _Layer(state, prefix if prefix.endswith(".") or not prefix else f"{prefix}.", format)
    reader = {"awq": _awq, "compressed-tensors": _compressed_tensors}.get(format, _gptq)
    return reader(layer)


def _nibbles(words: Tensor, places: Any = range(8)) -> Tensor:
    """Eight uint8 columns for each of the matrix's."""
    return torch.stack([(words >> 4 * i & 15).byte() for i in places], 2).flatten(1)


def _awq(layer: _Layer) -> Unpacked:
    words = layer.get("qweight", "int32", inputs=None, words=None)
    codes = _nibbles(words, _AWQ_NIBBLES).T
    scale = layer.get("scales", "floats", groups=None, outputs=len(codes))
    zeros = layer.get("qzeros", "int32", groups=len(scale), words=words.shape[1])
    return _grouped(layer, (codes, scale.T, _nibbles(zeros, _AWQ_NIBBLES).T), "scales", None)


def _gptq(layer: _Layer) -> Unpacked:
    codes = _nibbles(layer.get("qweight", "int32", words=None, outputs=None).T)
    scale = layer.get("scales", "floats", groups=None, outputs=len(codes))
    zeros = layer.get("qzeros", "int32", groups=len(scale), words=ceil_div(len(codes), 8))
    if layer.format == "gptq":  # 1 was taken from whole words, so a zero point of 0 has borrowed
        zeros = zeros.long() + _ONES
    return _grouped(layer, (codes, scale.T, _nibbles(zeros).T[: len(codes)]), "scales", "g_idx")


def _compressed_tensors(layer: _Layer) -> Unpacked:
    """Its values and zero points are signed, and packed with 8 added."""
    n, k = layer.get("weight_shape", "integers", sizes=2).tolist()
    codes = _nibbles(layer.get("weight_packed", "int32", outputs=n, words=ceil_div(k, 8)))[:, :k]
    scale, name = layer.get("weight_scale", "floats", outputs=n, groups=None), "weight_zero_point"
    if not layer.has(name):
        zero = torch.full_like(scale, 8, dtype=torch.uint8)
    elif layer.state[layer.prefix + name].dtype == torch.int32:
        words = layer.get(name, "int32", words=ceil_div(n, 8), groups=scale.shape[1])
        zero = _nibbles(words.T).T[:n]
    else:
        zero = layer.get(name, "integers", outputs=n, groups=scale.shape[1]) + 8
    return _grouped(layer, (codes, scale, zero), "weight_scale", "weight_g_idx")


def _grouped(layer: _Layer, parts: tuple[Tensor, ...], scales: str, index: str | None) -> Unpacked:
    """Sorts the columns by group, and cuts the groups to a size that the kernels take."""
    codes, scale, zero = parts
    (k, groups), order = (codes.shape[1], scale.shape[1]), None
    of_column = layer.get(index, "integers", inputs=k) if index and layer.has(index) else None
    if of_column is None or (of_column == -1).all():  # which stands for none
        size = k // groups
        if k % groups:
            raise ValueError(f"{layer.prefix}{scales} has {groups} groups; they must divide {k}")
    else:
        size, (rising, order) = max(int((of_column == 0).sum()), 1), of_column.sort(stable=True)
        columns = torch.arange(k, device=rising.device)
        if ceil_div(k, size) != groups or (rising != columns // size).any():
            raise ValueError(
                f"{layer.prefix}{index} must give each of the {groups} groups equally many "
                "inputs, and the last no more"
            )
        order = None if order.equal(columns) else order.to(codes.device)
    if groups == 1:
        return Unpacked(codes, scale, zero, round_up(k, BLOCK), order)
    if size % 32:
        raise ValueError(
            f"{layer.prefix}{scales} is for groups of {size}; only multiples of 32 work"
        )
    own = size if size % BLOCK == 0 else math.gcd(size, BLOCK)
    scale, zero = (
        x.repeat_interleave(size // own, 1)[:, : ceil_div(k, own)] for x in (scale, zero)
    )
    return Unpacked(codes, scale, zero, own, order)
