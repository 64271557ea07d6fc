"""One query token against a full cache. The peers take no lengths, and need no mask."""

from functools import partial

from torch.nn.attention import SDPBackend

from benchmarks.attention import fa4, sdpa
from benchmarks.decode import LONG, SHORT, decode_row
from cute_kernels.runtime.timing import Call


def without_lengths(call: Call) -> Call:
    return lambda q, k, v, lengths: call(q, k, v)


PEERS = {
    "fa2": without_lengths(partial(sdpa, backend=SDPBackend.FLASH_ATTENTION)),
    "cudnn": without_lengths(partial(sdpa, backend=SDPBackend.CUDNN_ATTENTION)),
    "fa4": without_lengths(fa4),
}
ROWS = [decode_row(step, PEERS) for step in (SHORT, *LONG)]
