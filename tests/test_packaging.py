"""A wheel holds the whole package, and its command runs outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cute_kernels as ck

ROOT = Path(__file__).parents[1]


def files(root):
    paths = (root / "cute_kernels").rglob("*")
    return {path.relative_to(root) for path in paths if path.suffix in (".py", ".typed")}


@pytest.mark.full
def test_an_installed_wheel_is_whole_and_shares_the_checkouts_cache(tmp_path):
    # A copy, because setuptools leaves its work in the source folder and reuses it.
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT / "cute_kernels", source / "cute_kernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    for name in "pyproject.toml", "README.md", "LICENSE":
        shutil.copy(ROOT / name, source)
    offline = "--no-deps", "--no-index", "--no-build-isolation", "--no-compile", "--quiet"
    install = [sys.executable, "-m", "pip", "install", *offline, "--target", site, source]
    subprocess.run(install, check=True)
    assert files(site) == files(ROOT) and (site / "cute_kernels/py.typed").exists()

    count = len(ck.compile(ck.AttentionConfig(heads=2, dim=16, kv_valid=True), "sm_86").kernels)
    paths = [str(site), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    others = [path for path in paths if path and Path(path).resolve() != ROOT.resolve()]
    options = "--target", "sm_86", "--attention", "heads=2 dim=16 kv_valid=true"
    output = subprocess.check_output(
        [sys.executable, site / "bin/cute-kernels", "compile", *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(others)},
        text=True,
    )
    assert f"0 compiled, {count} found" in output
