"""Time each rank's ring schedule on one GPU, beside its share of a single call.

    python -m benchmarks.ring [--json FILE]

The times include merges and sums. Nothing travels: the links' part is modelled, not measured.
"""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import cycle
from pathlib import Path
from statistics import median
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table
from torch import Tensor
from typer import Option

import cute_kernels as ck
from benchmarks.row import TOLERANCE
from cute_kernels.integrations.distributed import steps
from cute_kernels.integrations.distributed.schedule import Schedule
from cute_kernels.integrations.distributed.sequence import shard_of
from cute_kernels.integrations.distributed.steps import Keys, Queries, Results, Settings

ROUNDS = 3
DIM = 128
WARM_UP_TOKENS = 2048  # for each rank: enough to take the same kernels
LINKS = {"NVLink": 450, "InfiniBand": 50}  # GB/s each way: an H100's NVLink, and one 400 Gb/s port

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@dataclass(frozen=True)
class Problem:
    length: int
    ranks: int
    heads: int
    kv_heads: int

    @property
    def kv_bytes(self) -> int:
        """One rank's K and V."""
        return 2 * (self.length // self.ranks) * self.kv_heads * DIM * 2

    def shard(self, x: Tensor, rank: int) -> Tensor:
        return shard_of(x.detach(), rank, self.ranks, 1, "zigzag")


class Times(NamedTuple):
    """In milliseconds."""

    forward: float
    backward: float


class Turn(NamedTuple):
    marks: list[Any]  # before, between and after the two passes
    results: list[Tensor]  # the output and the gradients

    def times(self) -> Times:
        start, middle, end = self.marks
        end.synchronize()
        return Times(start.elapsed_time(middle), middle.elapsed_time(end))


def mark() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def run_single(inputs: list[Tensor], dout: Tensor, causal: bool) -> Turn:
    start = mark()
    out = ck.flash_attention(*inputs, causal=causal)
    middle = mark()
    gradients = torch.autograd.grad(out, inputs, dout)
    return Turn([start, middle, mark()], [out, *gradients])


class LocalLink:
    """Has every rank's keys and sums at hand. The sums are whole once all ranks have had a turn."""

    def __init__(
        self, schedule: Schedule, keys: Sequence[Keys], sums: Sequence[Sequence[Tensor]] = ()
    ) -> None:
        self.sources, self.keys, self.sums = schedule.sources, keys, sums
        self.turns = cycle(self.sources)

    def visitors(self) -> Iterator[Keys]:
        return (self.keys[source] for source in self.sources)

    def receive_sums(self) -> Sequence[Tensor]:
        return self.sums[next(self.turns)]

    def send_sums(self, sums: Sequence[Tensor]) -> None:
        """They were added to in place."""


def run_rank(schedule: Schedule, link: LocalLink, q: Tensor, dout: Tensor) -> Turn:
    queries, start = Queries(q), mark()
    out, lse = steps.forward(schedule, queries, link, Settings())
    middle = mark()
    dq, *_ = steps.backward(schedule, queries, link, Settings(), Results(out, dout, lse))
    return Turn([start, middle, mark()], [out, dq, *link.sums[schedule.rank]])


def run_round(problem: Problem, inputs: list[Tensor], dout: Tensor, causal: bool) -> list[Times]:
    """The single call's times, then each rank's. The GPU does not idle between them."""
    (q, k, v), ranks, shard = inputs, problem.ranks, problem.shard
    keys = [Keys(shard(k, rank), shard(v, rank)) for rank in range(ranks)]
    sums = [each.new_sums() for each in keys]
    single, turns = run_single(inputs, dout, causal), []
    for rank in range(ranks):
        schedule = Schedule(rank, ranks, problem.length // ranks, causal, "zigzag")
        link = LocalLink(schedule, keys, sums)
        turns.append(run_rank(schedule, link, shard(q, rank), shard(dout, rank)))
    for rank, turn in enumerate(turns):
        check(rank, turn.results, [shard(x, rank) for x in single.results])
    return [turn.times() for turn in (single, *turns)]


def check(rank: int, results: list[Tensor], expected: list[Tensor]) -> None:
    """Row by row. The mean size is added because a first query's dQ is 0."""
    for name, actual, wanted in zip(("out", "dq", "dk", "dv"), results, expected, strict=True):
        sizes = wanted.float().norm(dim=3)
        error = ((actual.float() - wanted).norm(dim=3) / (sizes + sizes.mean())).max().item()
        if not error <= TOLERANCE:
            raise SystemExit(f"FAILED: rank {rank}'s {name} is {error:.3g} from the single call's")


def measure(problem: Problem, causal: bool, rounds: int, device: str) -> list[Times]:
    torch.manual_seed(0)
    dout, *inputs = (
        torch.randn(1, problem.length, heads, DIM, dtype=torch.bfloat16, device=device)
        for heads in (problem.heads, problem.heads, problem.kv_heads, problem.kv_heads)
    )
    inputs = [x.requires_grad_() for x in inputs]
    samples = [run_round(problem, inputs, dout, causal) for _ in range(rounds)]
    return [Times(*map(median, zip(*each, strict=True))) for each in zip(*samples, strict=True)]


def modelled(problem: Problem, compute: Times, gigabytes_per_s: float) -> Times:
    """A rank's times on a ring. A step lasts as long as the slower of its work and its transfer.

    The backward also sends fp32 sums, twice the size of K and V. Their last hop overlaps nothing.
    """
    ranks, hop = problem.ranks, problem.kv_bytes / gigabytes_per_s / 1e6
    forward, backward = compute.forward / ranks, compute.backward / ranks
    return Times(
        forward + (ranks - 1) * max(forward, hop),
        backward + (ranks - 1) * max(backward, 3 * hop) + 2 * hop,
    )


def summarize(problem: Problem, causal: bool, times: list[Times]) -> list[dict[str, Any]]:
    single, *ranks = times
    rows = []
    for passes, count in ("forward", 1), ("forward and backward", 2):
        whole, each = sum(single[:count]), [sum(own[:count]) for own in ranks]
        speedups = {
            link: whole / max(sum(modelled(problem, own, speed)[:count]) for own in ranks)
            for link, speed in LINKS.items()
        }
        share = whole / problem.ranks
        rows.append(
            {
                "case": f"{'causal' if causal else 'full'}, {passes}",
                "single_ms": whole,
                "share_ms": share,
                "rank_ms": each,
                "slowest_over_share": max(each) / share,
                "modelled_speedup": speedups,
            }
        )
    return rows


def print_report(card: str, problem: Problem, rows: list[dict[str, Any]]) -> None:
    headers = ["single call, ms", f"1/{problem.ranks} of it", "fastest rank", "slowest rank"]
    headers += ["slowest / share"]
    headers += [f"model: speed-up on {link}, {speed} GB/s" for link, speed in LINKS.items()]
    table = Table("case", *(Column(text, justify="right") for text in headers), box=box.MARKDOWN)
    for row in rows:
        numbers = [row["single_ms"], row["share_ms"], min(row["rank_ms"]), max(row["rank_ms"])]
        numbers += [row["slowest_over_share"], *row["modelled_speedup"].values()]
        table.add_row(row["case"], *(f"{number:.2f}" for number in numbers))
    console = Console(width=200)
    console.print(
        f"{card}: {problem.length} tokens, {problem.ranks} ranks, {problem.heads}/"
        f"{problem.kv_heads} heads of {DIM}, bf16. Times are measured; speed-ups are a model."
    )
    console.print(table)


@app.command()
def main(
    length: Annotated[int, Option(min=2, help="Tokens in the whole sequence.")] = 131072,
    ranks: Annotated[int, Option(min=1)] = 8,
    heads: Annotated[int, Option(min=1, help="By default, a quarter of Llama 3 8B's.")] = 8,
    kv_heads: Annotated[int, Option(min=1)] = 2,
    path: Annotated[Path | None, Option("--json", dir_okay=False, help="Save results.")] = None,
) -> None:
    """Check every rank's schedule against a single call, and time both."""
    if length % (2 * ranks) or heads % kv_heads:
        raise typer.BadParameter("twice the ranks must divide the length, and KV heads the heads")
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU, and PyTorch sees none.")
    problem, card, rows = Problem(length, ranks, heads, kv_heads), torch.cuda.get_device_name(), []
    for causal in True, False:
        measure(replace(problem, length=WARM_UP_TOKENS * ranks), causal, 1, "cuda")
    for causal in True, False:
        rows += summarize(problem, causal, measure(problem, causal, ROUNDS, "cuda"))
    print_report(card, problem, rows)
    if path:
        saved = {"card": card, **asdict(problem), "dim": DIM, "links_gb_s": LINKS, "rows": rows}
        path.write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    app(prog_name="python -m benchmarks.ring")
