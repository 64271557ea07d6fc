"""Run the demo or the tests from a fresh clone, with only Python installed.

    python3 dev.py demo
    python3 dev.py test [--full] [pytest arguments]
    python3 dev.py install [pip arguments]

Without --full, the tests that take long on a CPU are left out.
The first run installs the project and its dependencies into .venv. `install` does that
ahead of `test`, for example with pinned versions.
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


def install(task: str, *options: str) -> None:
    """Install, unless that was already done for this very pyproject.toml and nothing is added."""
    project = (ROOT / "pyproject.toml").read_bytes()
    stamp = VENV / f"installed-for-{task}"
    if not options and stamp.exists() and stamp.read_bytes() == project:
        return
    print(f"Installing into {VENV}. PyTorch and the CuTe DSL take several GB.", flush=True)
    venv.create(VENV, symlinks=True, with_pip=True)
    arguments = "install", *options, "--editable", TASKS[task][0]
    pip = subprocess.run([VENV / "bin/python", "-m", "pip", *arguments])
    if pip.returncode:
        sys.exit("Installation failed: see pip's messages above.")
    stamp.write_bytes(project)


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in (*TASKS, "install"):
        sys.exit(__doc__)
    task, *arguments = sys.argv[1:]
    os.chdir(ROOT)
    if task == "install":
        install("test", *arguments)
        return
    install(task)
    program, *options = TASKS[task][1]
    executable = str(VENV / "bin" / program)
    os.execv(executable, [executable, *options, *arguments])


if __name__ == "__main__":
    main()
