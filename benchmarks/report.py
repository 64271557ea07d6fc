"""A run's results: saved as JSON, printed as Markdown."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from datetime import date
from functools import partial
from importlib.metadata import distributions
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

import cute_kernels as ck
from benchmarks.measure import Result
from cute_kernels.runtime.gpu import ARCH_VARIABLE

PACKAGES = ("nvidia-cutlass-dsl", "flash-attn-4", "quack-kernels")
LONG_GROUP = 50  # With more rows, only the worst ones and the distribution are printed.
WORST_ROWS = 10
PERCENTILES = {
    "5th percentile": 5,
    "25th percentile": 25,
    "median": 50,
    "75th percentile": 75,
    "95th percentile": 95,
}


@dataclass
class Run:
    card: str
    date: str
    forced_arch: str | None
    versions: dict[str, str]
    rows: list[Result] = field(default_factory=list)

    @classmethod
    def start(cls) -> "Run":
        versions = {
            "cute-kernels": ck.__version__,
            "torch": str(torch.__version__),
            "cudnn": str(torch.backends.cudnn.version()),
        }
        versions |= {name: found.version for name in PACKAGES for found in distributions(name=name)}
        forced_arch = os.environ.get(ARCH_VARIABLE)
        return cls(torch.cuda.get_device_name(), date.today().isoformat(), forced_arch, versions)

    @classmethod
    def load(cls, path: Path) -> "Run":
        saved = json.loads(path.read_text())
        return cls(**saved | {"rows": [Result(**row) for row in saved["rows"]]})

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves it whole."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".tmp")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)


def print_report(run: Run) -> None:
    # Wider than any table, because Rich would otherwise cut digits to fit.
    console = Console(width=240, highlight=False)
    forced = f", {ARCH_VARIABLE}={run.forced_arch}" if run.forced_arch else ""
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    console.print(f"{run.card}{forced}, {run.date}; {versions}.")
    console.print("Times are in µs. A ratio is the peer's time over ours: under 1 is a loss.")
    for group in _unique(row.group for row in run.rows):
        rows = [row for row in run.rows if row.group == group]
        for ours in _unique(name for row in rows for name in row.ours):
            console.print(f"\n### {group}: {ours}\n", style="bold")
            console.print(_table([row for row in rows if ours in row.ours], ours))
        _print_failures(console, rows)


def ratios(row: Result, ours: str) -> dict[str, float]:
    """Each peer's time over ours, and under "best" the fastest peer's."""
    times = row.microseconds
    peers = [peer for peer in row.peers if peer in times]
    if ours not in times or not peers:
        return {}
    found = {peer: times[peer] / times[ours] for peer in peers}
    return found | {"best": min(found.values())}


def _table(rows: list[Result], ours: str) -> Table:
    peers = _unique(peer for row in rows for peer in row.peers if peer in row.microseconds)
    rivals = [*peers, "best"] if len(peers) > 1 else peers
    speed = ["TFLOP/s"] if any(row.flops for row in rows) else []
    headers = [*peers, "ours", *speed, *(f"vs {rival}" for rival in rivals)]
    columns = (Column(header, justify="right") for header in headers)
    table = Table("case", *columns, box=box.MARKDOWN)

    shown = rows
    summaries: dict[str, Callable[[list[float]], float]]
    summaries = {"geometric mean": geometric_mean, "worst row": min}
    if len(rows) > LONG_GROUP and rivals:
        shown = sorted(rows, key=lambda row: ratios(row, ours).get("best", 0))[:WORST_ROWS]
        table.columns[0].header = f"the {WORST_ROWS} worst of {len(rows)} cases"
        summaries |= {label: partial(np.percentile, q=q) for label, q in PERCENTILES.items()}

    for row in shown:
        time, found = row.microseconds.get(ours), ratios(row, ours)
        cells = [_time(row.microseconds.get(peer)) for peer in peers]
        cells.append(_time(time) if time else "[bold red]FAILED[/]")
        if speed:
            cells.append(f"{row.flops / time / 1e6:.0f}" if row.flops and time else "-")
        table.add_row(row.name, *cells, *(_ratio(found.get(rival)) for rival in rivals))

    if rivals:
        by_row = [ratios(row, ours) for row in rows]
        by_rival = [[found[rival] for found in by_row if rival in found] for rival in rivals]
        blanks = [""] * (len(headers) - len(rivals))
        for label, summarise in summaries.items():
            cells = [
                _ratio(summarise(values) if values else None) + _coverage(len(values), len(rows))
                for values in by_rival
            ]
            table.add_row(label, *blanks, *cells, style="bold")
    return table


def _print_failures(console: Console, rows: list[Result]) -> None:
    """One line for each contender and reason, since an absent peer fails every row alike."""
    cases = defaultdict(list)
    for row in rows:
        for name, reason in row.failures.items():
            cases[name, name in row.ours, reason].append(row.name)
    for (name, is_ours, reason), names in cases.items():
        where = "every row" if len(names) == len(rows) > 1 else ", ".join(names)
        verdict, style = ("FAILED", "bold red") if is_ours else ("was not timed", "yellow")
        line = f"- {name} {verdict} in {where}: {reason}"
        console.print(line, style=style, markup=False, soft_wrap=True)


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else f"{microseconds:.1f}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"[{'red' if ratio < 1 else 'green'}]{ratio:.3f}[/]"


def _coverage(timed: int, total: int) -> str:
    return "" if timed == total else f" ({timed}/{total} rows)"


def _unique(names: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(names))
