"""How a rank's steps get their keys from the other ranks of a process group."""

from collections.abc import Iterator, Sequence

import torch.distributed as dist
from torch import Tensor

from cute_kernels.integrations.distributed.steps import Keys


class Shift:
    """Starts to send tensors to the next rank, and to receive their like from the one before."""

    def __init__(self, tensors: Sequence[Tensor], group: dist.ProcessGroup | None) -> None:
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)
        self.sent = self.received = list(tensors)
        self.transfers: list[dist.Work] = []
        if ranks > 1:
            self.sent = [x.resolve_neg().contiguous() for x in tensors]
            self.received = [x.new_empty(x.shape) for x in tensors]
            after, before = (rank + 1) % ranks, (rank - 1) % ranks
            self.transfers = dist.batch_isend_irecv(
                [dist.P2POp(dist.isend, x, group=group, group_peer=after) for x in self.sent]
                + [dist.P2POp(dist.irecv, x, group=group, group_peer=before) for x in self.received]
            )

    def wait(self) -> list[Tensor]:
        for transfer in self.transfers:
            transfer.wait()
        return self.received


class GroupLink:
    def __init__(self, own: Keys, group: dist.ProcessGroup | None) -> None:
        self.own, self.group = own, group
        self.sums: Shift | None = None

    def visitors(self) -> Iterator[Keys]:
        """Each step's keys are already on their way on while the caller works with them."""
        keys = self.own
        for _ in range(dist.get_world_size(self.group) - 1):
            shift = Shift([x for x in keys if x is not None], self.group)
            yield keys
            keys = Keys(*shift.wait())
        yield keys

    def receive_sums(self) -> Sequence[Tensor]:
        shift, self.sums = self.sums, None
        return self.own.new_sums() if shift is None else shift.wait()

    def send_sums(self, sums: Sequence[Tensor]) -> None:
        self.sums = Shift(sums, self.group)
