"""A run's results, and their JSON file."""

import json
import os
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from importlib.metadata import distributions
from pathlib import Path

import torch

import cute_kernels as ck
from benchmarks.measure import Result
from benchmarks.selection import GROUPS, rows_of
from cute_kernels.runtime.gpu import ARCH_VARIABLE

PACKAGES = ("nvidia-cutlass-dsl", "flash-attn-4", "quack-kernels")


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
        return cls(**saved | {"rows": [_recounted(Result(**row)) for row in saved["rows"]]})

    @property
    def setting(self) -> str:
        return self.card + (f", {ARCH_VARIABLE}={self.forced_arch}" if self.forced_arch else "")

    def save(self, path: Path) -> None:
        """Replace the file in one step, so that a killed run leaves it whole."""
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(path.name + ".tmp")
        draft.write_text(json.dumps(asdict(self), indent=1) + "\n")
        draft.replace(path)


def by_group(runs: Iterable[Run]) -> dict[str, Run]:
    """Each group's latest results, row by row. Rows from unlike cards are never mixed."""
    groups: dict[str, Run] = {}
    for run in runs:
        for row in run.rows:
            before = groups.get(row.group)
            kept = before.rows if before and before.setting == run.setting else []
            latest = {result.name: result for result in (*kept, row)}
            groups[row.group] = replace(run, rows=list(latest.values()))
    return groups


def _recounted(result: Result) -> Result:
    """A row's work is counted and not measured, so saved times take the count as it is now."""
    for row in rows_of(result.group) if result.group in GROUPS else []:
        if row.name == result.name:
            return replace(result, flops=row.flops, bytes=row.bytes, bits=row.bits)
    return result
