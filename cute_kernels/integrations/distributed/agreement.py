"""Ranks compare their calls before any tensor travels, so that a mismatch cannot end in a hang."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

Checked = TypeVar("Checked")
Facts = dict[str, object]


def agreed(
    check: Callable[[], tuple[Checked, Facts]], group: dist.ProcessGroup | None, check_ranks: bool
) -> Checked:
    """What `check` returns. All ranks raise if it fails on one, or if their facts differ."""
    check_member(group)
    if not check_ranks or dist.get_world_size(group) == 1:
        return check()[0]
    try:
        checked, facts = check()
    except Exception as error:
        _gathered(str(error), group)
        raise
    _compare(_gathered({name: _described(fact) for name, fact in facts.items()}, group))
    return checked


def check_member(group: dist.ProcessGroup | None) -> None:
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not in the group that it passed")


def _described(fact: object) -> str:
    if isinstance(fact, Tensor):
        return f"{tuple(fact.shape)} of {fact.dtype} on {fact.device.type}"
    return repr(fact)


def _gathered(report: object, group: dist.ProcessGroup | None) -> list[Any]:
    reports = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, report, group)
    return reports


def _compare(reports: list[Any]) -> None:
    """A report is an error's text, or the described facts."""
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise ValueError(f"the call on rank {rank} of the group is invalid: {report}")
    for rank, report in enumerate(reports):
        for name, first in reports[0].items():
            if report.get(name) != first:
                raise ValueError(
                    f"{name} is {first} on rank 0 of the group but {report.get(name)} on rank "
                    f"{rank}; all ranks must agree"
                )
