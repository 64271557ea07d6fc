"""Results as Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from io import StringIO
from statistics import geometric_mean

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Column, Table

from benchmarks.limits import speed
from benchmarks.measure import BEST, Result
from benchmarks.run import Run

Summaries = dict[str, Callable[[list[float]], float]]

LONG_GROUP = 50  # With more rows, only the worst ones and the distribution are printed.
WORST_ROWS = 10
# Their rows are of several ops, and each meets the best libraries for its own.
MIXED_GROUPS = "crowded", "attention_short", "attention_everyday"
SUMMARIES: Summaries = {"geometric mean": geometric_mean, "worst row": min}
PERCENTILES: Summaries = {
    "median" if q == 50 else f"{q}th percentile": partial(np.percentile, q=q)
    for q in (5, 25, 50, 75, 95)
}
LABELS = {
    BEST: "best peer",
    "compile": "torch.compile",
    "cublas": "cuBLAS",
    "cublaslt": "cuBLASLt",
    "cudnn": "cuDNN",
    "fa2": "FA2",
    "fa4": "FA4",
    "flex": "FlexAttention",
    "ours": "default",
    "torch": "PyTorch",
    "usual": "our default mode",
}


def report_of(groups: dict[str, Run]) -> str:
    parts = ["A ratio is the peer's time over ours. Losses, under 1, are bold."]
    parts += unique(_provenance(run) for run in groups.values())
    parts += [f"### {group}\n\n{section(run)}" for group, run in groups.items()]
    return "\n\n".join(parts)


def section(run: Run) -> str:
    """One group's table, where it was measured, and what could not be."""
    parts = _table(run), f"{run.setting}, {run.date}.", "\n".join(_failures(run.rows))
    return "\n\n".join(filter(None, parts))


def markdown(headers: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    numbers = (Column(header, justify="right") for header in headers[text_columns:])
    table = Table(*headers[:text_columns], *numbers, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*row)
    # Wider than any table, because Rich would otherwise cut digits to fit.
    text = StringIO()
    Console(file=text, width=400, color_system=None, markup=False).print(table)
    header, rule, *lines = text.getvalue().strip().splitlines()
    return "\n".join([header, rule.replace("-|", ":|").replace(":|", "-|", text_columns), *lines])


def summaries(rows: list[Result], peer: str, ours: str, kinds: Summaries = SUMMARIES) -> list[str]:
    found = [ratio for row in rows if (ratio := row.ratio(peer, ours))]
    coverage = "" if len(found) == len(rows) else f" ({len(found)}/{len(rows)} rows)"
    return [_ratio(summarise(found)) + coverage if found else "-" for summarise in kinds.values()]


def timed_peers(rows: list[Result]) -> list[str]:
    return unique(peer for row in rows for peer in row.peers if peer in row.microseconds)


def has_mean(rows: list[Result]) -> bool:
    """A mean over rows with different kinds of peer says nothing."""
    return all(row.peers == rows[0].peers or row.group in MIXED_GROUPS for row in rows)


def label(contender: str) -> str:
    return LABELS.get(contender, contender)


def is_loss(ratio: float) -> bool:
    """As printed: 1.00 is a tie."""
    return round(ratio, 2) < 1


def unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))


def _table(run: Run) -> str:
    rows, columns = run.rows, _comparisons(run.rows)
    title, shown, kinds = "case", rows, SUMMARIES
    if len(rows) > LONG_GROUP and columns:
        title, kinds = f"the {WORST_ROWS} worst of {len(rows)} cases", SUMMARIES | PERCENTILES
        shown = sorted(rows, key=lambda row: row.ratio() or 0)[:WORST_ROWS]
    sized = unique(name for row in rows for name in row.peak_bytes)
    lines = [
        [row.name, _time(row), *speed(row, run.card), *[_memory(row, name) for name in sized]]
        + [_ratio(row.ratio(*pair)) for pair in columns.values()]
        for row in shown
    ]
    if columns and has_mean(rows):
        totals = [summaries(rows, *pair, kinds) for pair in columns.values()]
        blanks = [""] * (3 + len(sized))
        lines += [[name, *blanks, *cells] for name, *cells in zip(kinds, *totals, strict=True)]
    memories = ["MiB" if name == "ours" else f"MiB, {label(name)}" for name in sized]
    headers = [title, "µs", "speed", "of limit", *memories, *columns]
    used = [i for i in range(len(headers)) if any(line[i] for line in lines)]
    return markdown([headers[i] for i in used], ([line[i] for i in used] for line in lines))


def _comparisons(rows: list[Result]) -> dict[str, tuple[str, str]]:
    """(peer, ours) by header.

    An older chip's kernels meet the first peer, which is PyTorch's own. A mode meets our default.
    """
    peers = timed_peers(rows)
    columns = {label(peer): (peer, "ours") for peer in peers + [BEST] * (len(peers) > 1)}
    for ours in unique(name for row in rows for name in row.ours if name != "ours"):
        variant = ours.removeprefix("ours ")
        rival = peers[0] if peers and variant.startswith("sm_") else "ours"
        columns[f"{variant} vs {label(rival)}"] = rival, ours
    return columns


def _failures(rows: list[Result]) -> Iterable[str]:
    """One line for each contender and reason, since an absent peer fails every row alike."""
    cases = defaultdict(list)
    for row in rows:
        for name, reason in row.failures.items():
            cases[name, name in row.ours, reason].append(row.name)
    for (name, is_ours, reason), names in cases.items():
        where = "every row" if len(names) == len(rows) > 1 else ", ".join(names)
        verdict = f"{name} FAILED" if is_ours else f"{label(name)} was not timed"
        yield f"- {verdict} in {where}: {reason}"


def _provenance(run: Run) -> str:
    return f"{run.setting}: {', '.join(' '.join(pair) for pair in run.versions.items())}."


def _time(row: Result) -> str:
    time = row.microseconds.get("ours")
    return "FAILED" if time is None else f"{time:.1f}" if time < 100 else f"{time:,.0f}"


def _memory(row: Result, name: str) -> str:
    return f"{row.peak_bytes[name] / 2**20:,.0f}" if name in row.peak_bytes else "-"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"**{ratio:.2f}**" if is_loss(ratio) else f"{ratio:.2f}"
