"""How the CTAs that run take over the work of those that another kernel keeps waiting.

CTAs start in order, so the last are the ones to wait. Each CTA has *spare* workers, and each of
those stands in for one of the last workers, if that does not turn up. A share of the work is the
same whoever takes it, and so are the bits of its partials.
"""

from dataclasses import dataclass

from cutlass import Int64, cute

from cute_kernels.attention.kernels.decode.config import DecodeKernel
from cute_kernels.device import counter, gmem, ptx
from cute_kernels.device.integers import Flag, Index, clamp, select

CLOCKS_FOR_A_SEQUENCE, MOST_PATIENCE = 160, 40000


@dataclass(frozen=True)
class Share:
    """One split of the keys for one tile of rows, as a worker comes to take it."""

    number: Index
    is_spare: Flag
    is_contested: Flag  # between its own worker and a spare
    flag: Int64  # by which they settle that

    @staticmethod
    def of(config: DecodeKernel, worker: Index, owners: cute.Tensor) -> "Share":
        """The spares' flags follow the `owners`."""
        cta, ctas = cute.arch.block_idx()[0], cute.arch.grid_dim()[0]
        own, last = cta * config.workers + worker, ctas * config.workers - 1
        is_spare = config.spares > 0 and worker >= config.workers
        rank = select(is_spare, cta * config.spares + worker - config.workers, last - own)
        flag = gmem.address_of(owners, (owners.shape[0] + rank, 0))
        is_contested = config.spares > 0 and rank < ctas * config.spares
        return Share(select(is_spare, last - rank, own), is_spare, is_contested, flag)

    def fetch_flag(self) -> None:
        if self.is_contested is not False:
            ptx.prefetch(self.flag, "L2", when=self.is_contested)

    def contend(self, batch: Index) -> Int64:
        """Nothing waits for the answer until `is_lost` needs it.

        A large batch has a `Combine` that keeps some CTAs of the next call waiting. Their shares
        must not go to spares, whose SMs would then end last.
        """
        patience = clamp(CLOCKS_FOR_A_SEQUENCE * batch, counter.PATIENCE, MOST_PATIENCE)
        return counter.contend(self.flag, self.is_contested, self.is_spare, patience)

    def is_lost(self, answer: Int64) -> Flag:
        return counter.came_second(self.flag, answer)
