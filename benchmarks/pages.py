"""Rewrites what the documentation has between `<!-- results: NAME -->` and `<!-- end -->`.

Each group has a page for its table, and a row and a plot in the performance page. A new group gets
all three from its first whole run; its page then starts with its module's docstring.
"""

import re
from collections.abc import Iterator
from importlib import import_module
from inspect import getdoc
from pathlib import Path

from benchmarks import headline, plots
from benchmarks.report import markdown, section
from benchmarks.run import Run
from benchmarks.selection import GROUPS, rows_of

ROOT = Path(__file__).parents[1]
PAGE, RESULTS, PLOTS, README = "docs/performance.md", "docs/results", "docs/plots", "README.md"
BLOCK = re.compile(r"<!-- results: (\w+) -->\n(.*?)<!-- end -->", re.DOTALL)
NEW_PAGE = """# `{group}`

{about}

`python -m benchmarks {group}` measures this.
[performance.md](../performance.md#method) has the method and explains the columns.

<!-- results: {group} -->
<!-- end -->
"""


def rewrite(groups: dict[str, Run]) -> Iterator[str]:
    """Yields what was done and what was left. Only a group with all its rows replaces anything."""
    whole = {group: run for group, run in groups.items() if _is_whole(group, run)}
    for group, run in whole.items():
        _rewrite_results(group, run)
    plots.draw_groups(whole, ROOT / PLOTS)
    _rewrite_summary(whole)
    for group in GROUPS:
        reason = "the runs lack some of its rows" if group in groups else "not in the runs"
        yield f"{group}: rewritten" if group in whole else f"{group}: left alone, {reason}"
    yield from _rewrite_headline(whole)


def _rewrite_results(group: str, run: Run) -> None:
    name = f"{RESULTS}/{group}.md"
    if not (ROOT / name).exists():
        about = getdoc(import_module(f"benchmarks.groups.{group}")) or ""
        (ROOT / RESULTS).mkdir(exist_ok=True)
        (ROOT / name).write_text(NEW_PAGE.format(group=group, about=about))
    _fill(name, {group: section(run)})


def _rewrite_summary(groups: dict[str, Run]) -> None:
    old, rows = _table(PAGE, "summary"), []
    for group in GROUPS:
        link = f"[{group}](results/{group}.md)"
        rows.append([link, *headline.summary(groups[group])] if group in groups else old.get(link))
    table = markdown(headline.SUMMARY_HEADERS, filter(None, rows), text_columns=3)
    drawn = (group for group in GROUPS if (ROOT / PLOTS / f"{group}.svg").exists())
    images = "\n".join(f"[![{group}](plots/{group}.svg)](results/{group}.md)" for group in drawn)
    _fill(PAGE, {"summary": table, "plots": images})


def _rewrite_headline(groups: dict[str, Run]) -> Iterator[str]:
    old = _table(README, "headline")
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


def _table(name: str, block: str) -> dict[str, list[str]]:
    """The rows that a page has now, by their first cells."""
    lines = dict(BLOCK.findall((ROOT / name).read_text()))[block].splitlines()
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line)
    return {cells[0]: cells for cells in rows}


def _fill(name: str, contents: dict[str, str]) -> None:
    def filled(block: re.Match[str]) -> str:
        if block[1] not in contents:
            return block[0]
        return f"<!-- results: {block[1]} -->\n\n{contents[block[1]]}\n\n<!-- end -->"

    (ROOT / name).write_text(BLOCK.sub(filled, (ROOT / name).read_text()))
