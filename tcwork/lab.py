"""Gives the learner copies of the notebooks, and opens them in JupyterLab."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from tcwork.errors import TcworkError
from tcwork.files import write_whole

FIRST_NOTEBOOK = "00-start-here.ipynb"


def shipped_notebooks() -> list[Path]:
    """Inside the package when it came from a wheel, beside it in a checkout."""
    package = Path(__file__).parent
    return sorted((package / "notebooks").glob("*.ipynb")) or sorted((package.parent / "notebooks").glob("*.ipynb"))


def copy_notebooks(folder: Path) -> None:
    """Output-free copies. A file that is already there is the learner's, and is left alone."""
    folder.mkdir(parents=True, exist_ok=True)
    for original in shipped_notebooks():
        copy = folder / original.name
        if copy.exists():
            continue
        notebook = json.loads(original.read_bytes())
        for cell in notebook["cells"]:
            if cell["cell_type"] == "code":
                cell |= {"outputs": [], "execution_count": None}
        write_whole(copy, json.dumps(notebook, indent=1, ensure_ascii=False) + "\n")


def lab_command(folder: Path, jupyter_arguments: Sequence[str]) -> list[str]:
    # Jupyter refuses to start as root, which is the usual user in a container.
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    return [
        sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.absolute()}",
        f"--LabApp.default_url=/lab/tree/{FIRST_NOTEBOOK}", *as_root, *jupyter_arguments,
    ]  # fmt: skip


def open_lab(folder: Path, jupyter_arguments: Sequence[str]) -> int:
    if not shipped_notebooks():
        raise TcworkError("This installation of tcwork has no notebooks. Install it again from a clone.")
    copy_notebooks(folder)
    print(f"Your copies of the notebooks are in {folder.absolute()}", flush=True)
    command = lab_command(folder, jupyter_arguments)
    if os.name == "posix":
        os.execv(command[0], command)  # so that Ctrl-C reaches Jupyter alone
    return subprocess.call(command)
