"""The command line: `python -m benchmarks [GROUP...]`."""

import os
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from typer import Argument, Option

from benchmarks.measure import measure
from benchmarks.precompile import precompile
from benchmarks.report import report_of
from benchmarks.row import Row
from benchmarks.run import Run, by_group
from benchmarks.selection import GROUPS, select
from cute_kernels.runtime.pool import JOBS_VARIABLE

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


class Arch(str, Enum):
    SM_80 = "sm_80"
    SM_86 = "sm_86"
    SM_89 = "sm_89"


@app.command()
def main(
    groups: Annotated[
        list[str] | None,
        Argument(help=f"Any of {', '.join(GROUPS)}. By default all. With --report, JSON files."),
    ] = None,
    match: Annotated[
        list[str] | None, Option(help="Only rows whose name contains this. Repeatable.")
    ] = None,
    peers: Annotated[
        str | None, Option(help="Only these peers, separated by commas; '' for none.")
    ] = None,
    arch: Annotated[
        list[Arch] | None, Option(help="Also time our kernels for this chip. Repeatable.")
    ] = None,
    also: Annotated[
        list[str] | None, Option(help="Also time this mode of ours, such as deterministic.")
    ] = None,
    jobs: Annotated[
        int, Option(min=1, help="Compile our kernels beforehand in this many processes.")
    ] = 1,
    json: Annotated[
        Path | None, Option(dir_okay=False, help="Save the results here after every row.")
    ] = None,
    report: Annotated[
        bool, Option("--report", help="Time nothing: print saved runs. A later file's rows win.")
    ] = False,
    plots: Annotated[
        Path | None, Option(file_okay=False, help="With --report: draw SVG plots into this folder.")
    ] = None,
    docs: Annotated[
        bool, Option("--docs", help="With --report: rewrite the documentation's tables and plots.")
    ] = False,
) -> None:
    """Check our kernels and their peers, then time them. Exits with 1 if one of ours fails."""
    if report:
        show_saved([Path(name) for name in groups or []], plots, docs)
        return
    if plots or docs:
        raise typer.BadParameter("--plots and --docs work on saved runs: add --report and files")
    chosen_peers = None if peers is None else peers.replace(",", " ").split()
    archs = [chip.value for chip in arch or []]
    select_rows = partial(select, groups or GROUPS, match or [], chosen_peers, archs, also or [])
    try:
        rows = select_rows()
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error
    if not torch.cuda.is_available():
        raise SystemExit("The benchmarks need a CUDA GPU, and PyTorch sees none.")
    os.environ[JOBS_VARIABLE] = "1"  # Compiles in the background would disturb the host's times.
    if jobs > 1:
        precompile(select_rows, min(jobs, len(rows)))
    run = run_rows(rows, json)
    if any(name in row.failures for row in run.rows for name in row.ours):
        raise SystemExit("FAILED: one of our kernels raised or gave a wrong result.")


def show_saved(files: list[Path], folder: Path | None, docs: bool) -> None:
    if not files:
        raise typer.BadParameter("--report needs the files that --json saved")
    try:
        groups = by_group(map(Run.load, files))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise typer.BadParameter(f"cannot read a saved run: {error}") from error
    if not (folder or docs):
        print(report_of(groups))
        return
    from benchmarks import pages, plots  # Timing needs no matplotlib.

    if folder:
        plots.draw_groups(groups, folder)
        plots.draw_headline(groups, folder)
    if docs:
        print(*pages.rewrite(groups), sep="\n")


def run_rows(rows: list[tuple[str, Row]], json: Path | None) -> Run:
    run = Run.start()
    # Without auto_refresh there is no drawing thread to disturb host timings.
    progress = Progress(auto_refresh=False, console=Console(stderr=True))
    try:
        with progress:
            for group, row in progress.track(rows, description="Timing"):
                run.rows.append(measure(group, row))
                if json:
                    run.save(json)
    finally:
        print(report_of(by_group([run])))
    return run


if __name__ == "__main__":
    app(prog_name="python -m benchmarks")
