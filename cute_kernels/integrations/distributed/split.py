"""How one call's work is divided over a device mesh, and the way between DTensors and its parts.

A label names each dimension of each tensor, as in `einsum`, with None for one that broadcasts.
Every mesh dimension splits one label or none. Nothing here gathers: placements that do not fit
together are refused.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from cute_kernels.runtime.layout import Layout, dense, strides_like

Labels = tuple[str | None, ...]


class Operand(NamedTuple):
    name: str
    tensor: Tensor  # a plain one counts as replicated
    labels: Labels


def broadcast_labels(shape: Sequence[int], labels: Labels, sizes: Mapping[str, int]) -> Labels:
    """For a tensor that broadcasts to dimensions with these labels."""
    own = zip(shape, labels[len(labels) - len(shape) :], strict=True)
    return tuple(label if label and size == sizes.get(label) else None for size, label in own)


class Split:
    """`sizes` has the labels that may be split, and `hint` tells a user which those are."""

    def __init__(self, operands: Sequence[Operand], sizes: Mapping[str, int], hint: str) -> None:
        distributed = [each for each in operands if isinstance(each.tensor, DTensor)]
        self.mesh, self.sizes = _common_mesh(distributed), sizes
        self.labels = [_label(distributed, axis, sizes, hint) for axis in range(self.mesh.ndim)]
        coordinate = self.mesh.get_coordinate()
        if coordinate is None:
            raise ValueError(f"{distributed[0].name} is on {self.mesh}, which lacks this rank")
        self.coordinate = coordinate

    def axes(self, label: str | None) -> list[int]:
        """The mesh dimensions that split it."""
        return [i for i, own in enumerate(self.labels) if label is not None and own == label]

    def ranks(self, axes: Sequence[int]) -> int:
        return math.prod([self.mesh.size(axis) for axis in axes])

    @property
    def index(self) -> int:
        """A number for this rank's part, which its replicas share."""
        index = 0
        for axis, label in enumerate(self.labels):
            if label is not None:
                index = index * self.mesh.size(axis) + self.coordinate[axis]
        return index

    def span(self, size: int, axes: Sequence[int]) -> tuple[int, int]:
        """This rank's start and end in a dimension sharded over `axes`, as DTensor cuts it."""
        start, end = 0, size
        for axis in axes:
            chunk = -(-(end - start) // self.mesh.size(axis))
            start = min(start + chunk * self.coordinate[axis], end)
            end = min(start + chunk, end)
        return start, end

    def own_axes(self, operand: Operand, dim: int) -> list[int]:
        """The mesh dimensions that already shard `dim`. The rest of its label's only narrow it."""
        placements, wanted = _placements(operand.tensor), self.axes(operand.labels[dim])
        own = [axis for axis, placement in enumerate(placements) if placement.is_shard(dim)]
        if own != wanted[: len(own)]:
            raise ValueError(
                f"{operand.name} is placed as {placements}, but this call splits its dimension "
                f"{dim} over the mesh dimensions {wanted}; shard it over all of them"
            )
        return own

    def _held(self, operand: Operand, same_gradient: Collection[int]) -> Tensor:
        """What this rank holds of it, once partial sums are reduced."""
        tensor = operand.tensor
        if not isinstance(tensor, DTensor):
            if not tensor.requires_grad:
                return tensor
            tensor = DTensor.from_local(tensor, self.mesh, [Replicate()] * self.mesh.ndim)
        tensor = reduced(tensor)
        gradient = list(tensor.placements)
        for axis, label in enumerate(self.labels):
            if label is not None and gradient[axis].is_replicate() and axis not in same_gradient:
                gradient[axis] = Partial()
        return tensor.to_local(grad_placements=gradient)

    def local(
        self, operand: Operand, same_gradient: Collection[int] = (), whole: str = ""
    ) -> Tensor:
        """The part of it that this rank works on, and all that it holds of the label `whole`.

        Ranks that hold the same values but do different work each get one term of the gradient,
        except along the mesh dimensions in `same_gradient`.
        """
        tensor = self._held(operand, same_gradient)
        for dim, label in enumerate(operand.labels):
            own, wanted = self.own_axes(operand, dim), self.axes(label)
            if own != wanted and label != whole:
                start, end = self.span(tensor.shape[dim], wanted[len(own) :])
                tensor = tensor.narrow(dim, start, end - start)
        return tensor

    def result(
        self,
        local: Tensor,
        labels: Labels,
        shape: tuple[int, ...],
        like: Tensor | None = None,
        is_reduced: bool = False,
    ) -> DTensor:
        """From each rank's dense part, which has the dimension order of `like` if that is given.

        It is a partial sum where a label that it lacks was split, unless it `is_reduced`.
        """
        shards: dict[str | None, Placement] = {label: Shard(i) for i, label in enumerate(labels)}
        lacking = Replicate() if is_reduced else Partial()
        placements = [shards.get(label, lacking) if label else Replicate() for label in self.labels]
        if all(shape[i] % self.ranks(self.axes(label)) == 0 for i, label in enumerate(labels)):
            return DTensor.from_local(local, self.mesh, placements)  # also takes symbolic sizes
        layout: Any = (
            dense(shape) if like is None else Layout(shape, strides_like(shape, like.stride()))
        )
        return DTensor.from_local(
            local, self.mesh, placements, shape=layout.shape, stride=layout.strides
        )


def reduced(tensor: DTensor) -> DTensor:
    """With an all-reduce for each partial placement."""
    if not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    placements = [Replicate() if each.is_partial() else each for each in tensor.placements]
    return tensor.redistribute(placements=placements)


def _placements(tensor: Tensor) -> tuple[Placement, ...]:
    return tensor.placements if isinstance(tensor, DTensor) else ()


def _common_mesh(operands: Sequence[Any]) -> DeviceMesh:
    first, *others = operands
    for other in others:
        if other.tensor.device_mesh != first.tensor.device_mesh:
            raise ValueError(
                f"{first.name} is on {first.tensor.device_mesh} but {other.name} is on "
                f"{other.tensor.device_mesh}; they must be on the same mesh"
            )
    return first.tensor.device_mesh


def _label(
    operands: Sequence[Operand], axis: int, sizes: Mapping[str, int], hint: str
) -> str | None:
    """The label that the operands shard along this mesh dimension."""
    found: dict[str, Operand] = {}
    for operand in operands:
        placement = _placements(operand.tensor)[axis]
        if placement.is_replicate() or placement.is_partial():
            continue
        label = operand.labels[placement.dim] if isinstance(placement, Shard) else None
        if label is None or label not in sizes:
            raise ValueError(f"on mesh dimension {axis}, {_described(operand, axis)}; {hint}")
        found.setdefault(label, operand)
    if len(found) > 1:
        each = [f"{_described(operand, axis)} (by {label})" for label, operand in found.items()]
        raise ValueError(
            f"on mesh dimension {axis}, {' but '.join(each)}; that would take a gather, "
            "so redistribute one of them first"
        )
    return next(iter(found), None)


def _described(operand: Operand, axis: int) -> str:
    name, tensor, _ = operand
    return f"{name}, of shape {tuple(tensor.shape)}, is {_placements(tensor)[axis]!r}"
