"""Run the demo or the tests from a fresh clone, with only Python installed.

    python3 dev.py demo
    python3 dev.py test [--full] [pytest arguments]

Without --full, the tests that take long on a CPU are left out.
The first run installs the project and its dependencies into .venv.
"""

import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"

# Each task's requirement and command line.
TASKS = {
    "demo": (".", ["cute-kernels", "demo"]),
    "test": (".[dev]", ["pytest", "--numprocesses=auto", "--maxprocesses=16"]),
}


def install(task: str, requirement: str) -> None:
    """Install, unless that was already done for this very pyproject.toml."""
    project = (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f"installed-for-{task}"
    if stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing into {VENV}. PyTorch and the CuTe DSL take several GB.", flush=True)
    venv.create(VENV, symlinks=True, with_pip=True)
    pip = subprocess.run([VENV / "bin/python", "-m", "pip", "install", "--editable", requirement])
    if pip.returncode:
        sys.exit("Installation failed: see pip's messages above.")
    stamp.write_bytes(project)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in TASKS:
        sys.exit(__doc__)
    task, *arguments = sys.argv[1:]
    requirement, (program, *options) = TASKS[task]
    os.chdir(ROOT)
    install(task, requirement)
    executable = str(VENV / "bin" / program)
    os.execv(executable, [executable, *options, *arguments])


if __name__ == "__main__":
    main()
