"""The documentation is true: its examples run, and what it names exists."""

import inspect
import logging
import pkgutil
import re
import shutil
import subprocess
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt

import cute_kernels as ck

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EXTENDING = ROOT / "docs/extending.md"
# Their examples name no device. Those of other such pages are written for the CPU.
ANY_DEVICE = ("functions.md", "masks.md", "migration.md", "transformers.md")
# Their examples compile or export.
LONG = ("compiled.md", "pytorch.md")
# A block that shows a function's arguments, and is no call.
SIGNATURE = re.compile(r"ck\.[\w.]+\((.*\*,\s.*|[\w, ]+)\)\n", re.DOTALL)


def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text())
    return [token for block in blocks for token in (block, *(block.children or ()))]


def fences(page, language):
    return [x for x in tokens(page) if x.type == "fence" and x.info == language]


def examples(page, device):
    """As one program, at the page's line numbers. For the CPU only the device's name changes."""
    source = ""
    for fence in fences(page, "python"):
        if not SIGNATURE.fullmatch(fence.content):
            source += "\n" * (fence.map[0] + 1 - source.count("\n")) + fence.content
    return source.replace('"cuda"', f'"{device}"').replace(".cuda()", f".{device}()")


def runs():
    for page in PAGES:
        source = page != EXTENDING and examples(page, "cuda")
        if source:
            marks = [pytest.mark.full] * (page.name in LONG)
            yield pytest.param(page, "cpu", id=f"{page.name}-cpu", marks=marks)
        if source and ("cuda" in source or page.name in ANY_DEVICE):
            yield pytest.param(page, "cuda", id=f"{page.name}-cuda", marks=pytest.mark.gpu)


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Examples may write files and turn logging on."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.root, "handlers", list(logging.root.handlers))
    logger = logging.getLogger("cute_kernels")
    level = logger.level
    yield
    logger.setLevel(level)


@pytest.mark.parametrize(("page", "where"), list(runs()))
@pytest.mark.slow
def test_examples_run(page, where, scratch):
    torch.manual_seed(0)
    with torch.device(where) if page.name in ANY_DEVICE else nullcontext():
        exec(compile(examples(page, where), page, "exec"), {"__name__": "__main__"})
    if where == "cuda":
        torch.cuda.synchronize()


def signatures():
    blocks = [x.content for page in PAGES for x in fences(page, "python")]
    for block in filter(SIGNATURE.fullmatch, blocks):
        for name, arguments in re.findall(r"^ck\.([\w.]+)\(([^)]*)\)", block, re.MULTILINE):
            yield pytest.param(name, arguments, id=name)


@pytest.mark.parametrize(("name", "arguments"), list(signatures()))
def test_signatures_are_the_real_ones(name, arguments):
    def outline(function):
        return [
            (x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()
        ]

    documented = eval(f"lambda {' '.join(arguments.split())}: None")
    assert outline(documented) == outline(pkgutil.resolve_name(f"cute_kernels:{name}"))


def test_every_public_name_is_documented():
    named = {name for page in PAGES for name in re.findall(r"\bck\.(\w+)", page.read_text())}
    assert named == set(ck.__all__) - {"__version__"}


def apply_diff(diff, root):
    """Its hunks have no line numbers, so each must match in exactly one place.

    One that only adds lines goes to the end of its file, which may be new.
    """
    _, *files = re.split(r"^--- (.+)\n", diff, flags=re.MULTILINE)
    for name, hunks in zip(files[::2], files[1::2], strict=True):
        text = (root / name).read_text() if (root / name).exists() else ""
        for hunk in hunks.split("@@\n"):
            old, new = (
                "".join(f"\n{line[1:]}" for line in hunk.splitlines() if line[0] != other) + "\n"
                for other in "+-"
            )
            if old == "\n":
                text += new[1:]
                continue
            assert text.count(old) == 1, f"{name} has changed under the hunk:\n{hunk}"
            text = text.replace(old, new)
        (root / name).write_text(text)


# Plans the examples' calls for an H100, and compiles what the diffs added.
COMPILE = """
import runpy
from unittest.mock import patch
from cute_kernels.runtime import compiler, gpu, overrides

with overrides.DryRun(gpu.TARGETS["sm_90"]).active() as dry_run:
    with patch("torch.testing.assert_close"):  # no kernel runs
        runpy.run_path("examples.py")
for kernel in dry_run.kernels:
    if any(name in kernel.name for name in ("chunks", "relu2", "cap_logits")):
        compiler.build(kernel, dry_run.gpu.target)
        print(kernel.name)
runpy.run_path("examples.py")
"""


def extend(folder):
    """Leaves a copy of the package and its tests there, with the page's diffs."""
    for name in "cute_kernels", "tests":
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for fence in fences(EXTENDING, "diff"):
        apply_diff(fence.content, folder)


def run_extended(folder, where, *arguments):
    """Runs Python on such a copy, beside the page's examples."""
    extend(folder)
    (folder / "examples.py").write_text(
        "import torch; torch.manual_seed(0)" + examples(EXTENDING, where)
    )
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_extensions_apply(tmp_path):
    extend(tmp_path)


def test_an_attention_option_takes_four_files():
    section = EXTENDING.read_text().partition("## An attention option")[2].partition("\n## ")[0]
    assert len(re.findall(r"^--- ", section, re.MULTILINE)) == 4


@pytest.mark.full
def test_the_extensions_keep_the_released_ops_and_the_option_table(tmp_path):
    files = "tests/compat", "tests/attention/test_option_table.py"
    chosen = "op_only_gains or op_is_pinned or exported_program or option_table"
    assert " passed" in run_extended(tmp_path, "cpu", "-m", "pytest", *files, "-k", chosen)


@pytest.mark.full
def test_the_extensions_compile_and_run_on_the_cpu(tmp_path):
    compiled = run_extended(tmp_path, "cpu", "-c", COMPILE)
    for kernel in (
        "attention_list.*chunks",
        "attention_forward.*chunks",
        "_d.?kv.*chunks",
        "gemm.*relu2",
        "cap_logits",
    ):
        assert re.search(kernel, compiled), compiled


@pytest.mark.gpu
@pytest.mark.slow
def test_the_extensions_run_on_the_gpu(tmp_path):
    run_extended(tmp_path, "cuda", "examples.py")


def anchors(page):
    found = tokens(page)
    titles = [found[i + 1].content for i, x in enumerate(found) if x.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = filter(None, (x.attrs.get("href") or x.attrs.get("src") for x in tokens(page)))
    for link in (link for link in links if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def expanded(pattern):
    """`sm{80,90}.py` as the shell reads it."""
    parts = (part.split(",") for part in re.split("[{}]", pattern))
    return map("".join, product(*parts))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_named_sources_exist(page):
    """A page may leave out the first folders of a path."""
    folders = "cute_kernels", "benchmarks", "examples", "tests"
    files = [*ROOT.glob("*.py"), *(x for name in folders for x in (ROOT / name).rglob("*.py"))]
    paths = {*files, *(file.parent for file in files)}
    spans = [x.content for x in tokens(page) if x.type == "code_inline"]
    named = [span for span in spans if re.fullmatch(r"[\w/*{},]+(\.py|/)", span)]
    missing = [x for name in named for x in expanded(name) if not any(p.match(x) for p in paths)]
    assert not missing


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("## Documentation")[2]
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", table, re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES if page.parent.name == "docs"]
