"""Turn command-line choices into rows to run."""

import logging
import pkgutil
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

import benchmarks.groups
from benchmarks.row import Row
from cute_kernels.runtime.gpu import forced_arch
from cute_kernels.runtime.timing import Call

log = logging.getLogger(__name__)

GROUPS = [module.name for module in pkgutil.iter_modules(benchmarks.groups.__path__)]


def rows_of(group: str) -> list[Row]:
    return list(import_module(f"benchmarks.groups.{group}").ROWS)


def select(
    groups: Sequence[str],
    match: Sequence[str],
    peers: Sequence[str] | None,
    archs: Sequence[str],
    also: Sequence[str],
) -> list[tuple[str, Row]]:
    """(group, row) for each row whose name contains any of `match`. No `match` means all rows."""
    _require_known("group", groups, GROUPS)
    rows = [
        (group, _with_archs(row, archs))
        for group in groups
        for row in rows_of(group)
        if not match or any(text in row.name for text in match)
    ]
    if not rows:
        raise ValueError(f"no row's name contains {' or '.join(map(repr, match))}")
    rows = [(group, row) for group, row in rows if _can_run(row)]
    if not rows:
        raise ValueError("each of the chosen rows needs a package that is not installed")
    # `route_sdpa` leaves a Python kernel in front of PyTorch's SDPA, which would slow later peers.
    rows.sort(key=lambda pair: pair[1].routes_sdpa)
    _require_known("mode", also, sorted({mode for _, row in rows for mode in row.optional}))
    rows = [(group, _with_modes(row, also)) for group, row in rows]
    if peers is None:
        return rows
    _require_known("peer", peers, sorted({peer for _, row in rows for peer in row.peers}))
    return [(group, _with_peers(row, peers)) for group, row in rows]


def _can_run(row: Row) -> bool:
    if row.needs and not find_spec(row.needs):
        log.warning("%s is left out: it needs %s, which is not installed", row.name, row.needs)
        return False
    return True


def _require_known(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(
                f"unknown {kind} {name!r}; choose from {', '.join(known) or 'none here'}"
            )


def _with_peers(row: Row, peers: Sequence[str]) -> Row:
    return replace(row, peers={name: call for name, call in row.peers.items() if name in peers})


def _with_modes(row: Row, modes: Sequence[str]) -> Row:
    added = {f"ours {mode}": call for mode, call in row.optional.items() if mode in modes}
    return replace(row, ours=row.ours | added)


def _with_archs(row: Row, archs: Sequence[str]) -> Row:
    if row.eager:  # Switching architectures around each call would be timed as part of it.
        return row
    added = {f"ours {arch}": _on_arch(row.ours["ours"], arch) for arch in archs}
    return replace(row, ours=row.ours | added)


def _on_arch(call: Call, arch: str) -> Call:
    def forced(*inputs: torch.Tensor) -> Any:
        with forced_arch(arch):
            return call(*inputs)

    return forced
