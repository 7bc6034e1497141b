"""Starts helper processes that import the same code as this one."""

import os
import subprocess
import sys
from pathlib import Path

_PACKAGE_ROOT = str(Path(__file__).absolute().parents[2])


def python_command(module: str) -> list[str]:
    """Returns the command that runs `module`. Use it with `python_environment`."""
    # -P keeps the current folder off the front of the import path.
    return [sys.executable, "-P", "-m", module]


def python_environment() -> dict[str, str]:
    """Returns this process's environment and import path, with the current folder searched last."""
    folders = [folder for folder in map(str, sys.path) if Path(folder).is_absolute()]
    if _PACKAGE_ROOT not in folders:
        folders.append(_PACKAGE_ROOT)
    folders.sort(key=lambda folder: folder != _PACKAGE_ROOT and _is_current_folder(folder))
    return {**os.environ, "PYTHONPATH": os.pathsep.join(folders)}


def run_module(module: str, *arguments: str) -> subprocess.CompletedProcess[str]:
    """Runs a module to its end in a process of its own, and returns its status and output."""
    return subprocess.run(
        [*python_command(module), *arguments],
        env=python_environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )


def _is_current_folder(folder: str) -> bool:
    try:
        return Path(folder).samefile(".")
    except OSError:
        return False
