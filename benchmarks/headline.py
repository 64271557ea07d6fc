"""The comparisons that sum the benchmarks up."""

from typing import NamedTuple

from benchmarks.measure import BEST
from benchmarks.report import has_mean, label, summaries, timed_peers
from benchmarks.run import Run

HEADERS = "workload", "against", "geometric mean", "worst row"
SUMMARY_HEADERS = "group", "card", *HEADERS[1:]


class Line(NamedTuple):
    workload: str
    group: str
    peer: str = BEST
    ours: str = "ours"

    def cells(self, groups: dict[str, Run]) -> list[str] | None:
        """Under `HEADERS`, if these runs hold the comparison."""
        rows = groups[self.group].rows if self.group in groups else []
        if not any(row.ratio(self.peer, self.ours) for row in rows):
            return None
        against = _best_of(timed_peers(rows) if self.peer == BEST else [self.peer])
        return [self.workload, against, *summaries(rows, self.peer, self.ours)]


def summary(run: Run) -> list[str]:
    """Under `SUMMARY_HEADERS`, after the group."""
    peers, (mean, worst) = timed_peers(run.rows), summaries(run.rows, BEST, "ours")
    if has_mean(run.rows):
        return [run.setting, _best_of(peers), mean, worst]
    return [run.setting, "by row: " + ", ".join(map(label, peers)), "-", worst]


def _best_of(peers: list[str]) -> str:
    return "best of " * (len(peers) > 1) + ", ".join(map(label, peers))


PLOTTED = [
    Line("attention forward", "attention_forward"),
    Line("attention forward, random shapes", "attention_random"),
    Line("attention forward and backward", "attention_train"),
    Line("attention under a boolean mask", "attention_masked"),
    Line("decoding", "attention_decode"),
    Line("a server's step on a paged cache", "attention_serving"),
    Line("few queries on many keys", "attention_short"),
    Line("large GEMM", "gemm_large"),
    Line("small GEMM", "gemm_small"),
    Line("GEMM, random shapes", "gemm_random"),
    Line("fp8 and int8 GEMM", "gemm_scaled"),
    Line("grouped GEMM", "gemm_grouped"),
    Line("eager calls, with the host's time", "eager_calls"),
    Line("whole models, eager", "eager_models"),
    Line("on a GPU with 1 or 16 SMs held", "crowded"),
]
LINES = [
    *PLOTTED,
    Line("large GEMM, against cuBLAS alone", "gemm_large", "cublas"),
    Line("tiny GEMMs in great numbers", "gemm_tiny"),
    Line("attention with repeatable gradients", "attention_repeatable"),
    Line("attention off the usual grid", "attention_everyday"),
    Line("score and mask functions", "attention_flex"),
    Line("attention with a bias or dropout", "attention_biased"),
    Line("attention in 8 bits, against 16", "attention_8bit"),
    Line("a layer of experts", "layer_moe"),
    Line("output layer and loss", "layer_head"),
    Line("a layer's training step in fp8, against bf16", "layer_fp8"),
    Line("fp32 GEMM", "gemm_fp32"),
    Line("TF32 GEMM", "gemm_tf32"),
    Line("batch-invariant calls", "invariant"),
    Line("latent attention (MLA), decoding", "attention_latent"),
    Line("sparse latent attention", "attention_sparse"),
    Line("attention at head dim 512", "attention_wide"),
    Line("unaligned GEMM", "gemm_unaligned"),
    Line("attention forward, Ampere kernels", "attention_forward", "fa2", "ours sm_80"),
    Line("large GEMM, Ampere kernels", "gemm_large", "cublas", "ours sm_80"),
]
