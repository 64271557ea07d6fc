"""Rewrites what the documentation has between `<!-- results: NAME -->` and `<!-- end -->`."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks import headline, plots
from benchmarks.report import markdown, section
from benchmarks.run import Run
from benchmarks.selection import GROUPS, rows_of

ROOT = Path(__file__).parents[1]
PAGE, PLOTS, README = "docs/performance.md", "docs/plots", "README.md"
BLOCK = re.compile(r"<!-- results: (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)


def rewrite(groups: dict[str, Run]) -> Iterator[str]:
    """Yields what was done and what was left. Only a group with all its rows replaces anything."""
    whole = {group: run for group, run in groups.items() if _is_whole(group, run)}
    plotted = {line.group: whole[line.group] for line in headline.PLOTTED if line.group in whole}
    images = {
        group: f"![Each row against its best peer](plots/{group}.svg)\n\n" for group in plotted
    }
    _fill(PAGE, {group: images.get(group, "") + section(run) for group, run in whole.items()})
    plots.draw_groups(plotted, ROOT / PLOTS)
    for group in _blocks(PAGE):
        reason = "the runs lack some of its rows" if group in groups else "not in the runs"
        yield f"{group}: rewritten" if group in whole else f"{group}: left alone, {reason}"
    yield from _rewrite_headline(whole)


def _rewrite_headline(groups: dict[str, Run]) -> Iterator[str]:
    lines = _blocks(README)["headline"].splitlines()
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line)
    old = {cells[0]: cells for cells in rows}
    kept = [line for line in headline.LINES if line.workload in old and not line.cells(groups)]
    new = filter(None, (line.cells(groups) or old.get(line.workload) for line in headline.LINES))
    _fill(README, {"headline": markdown(headline.HEADERS, new, text_columns=2)})
    for line in kept:
        yield f"README: kept the old figures for {line.workload}"
    if lacking := [line.group for line in kept if line in headline.PLOTTED]:
        yield f"README: its plot is NOT redrawn, which also takes {', '.join(lacking)}"
    else:
        plots.draw_headline(groups, ROOT / PLOTS)


def _is_whole(group: str, run: Run) -> bool:
    names = {row.name for row in run.rows}
    return group in GROUPS and names == {row.name for row in rows_of(group)}


def _blocks(name: str) -> dict[str, str]:
    return dict(BLOCK.findall((ROOT / name).read_text()))


def _fill(name: str, contents: dict[str, str]) -> None:
    def filled(block: re.Match[str]) -> str:
        if block[1] not in contents:
            return block[0]
        return f"<!-- results: {block[1]} -->\n\n{contents[block[1]]}\n\n<!-- end -->"

    (ROOT / name).write_text(BLOCK.sub(filled, (ROOT / name).read_text()))
