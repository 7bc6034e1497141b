"""Runs a script with Tensorkiln in place of ONNX Runtime."""

import runpy
import sys
from pathlib import Path

from tensorkiln.onnxruntime import install

_USAGE = """\
Usage: python -m tensorkiln.onnxruntime SCRIPT [ARGS]
       python -m tensorkiln.onnxruntime -m MODULE [ARGS]

Runs a program in which `import onnxruntime` gives Tensorkiln."""


def main(arguments: list[str]) -> int:
    match arguments:
        case ["-h" | "--help", *_]:
            print(_USAGE)
        case ["-m", module, *rest]:
            return _run_module(module, rest)
        case [script, *rest] if not script.startswith("-"):
            return _run_script(script, rest)
        case _:
            return _refuse(_USAGE)
    return 0


def _run_module(module: str, arguments: list[str]) -> int:
    from importlib.util import find_spec

    install()
    try:
        found = find_spec(module)
    except (ImportError, ValueError) as error:
        return _refuse(f"Cannot run {module!r}: {error}.")
    if found is None:
        return _refuse(f"There is no module {module!r}.")
    sys.argv[1:] = arguments
    runpy.run_module(module, run_name="__main__", alter_sys=True)
    return 0


def _run_script(script: str, arguments: list[str]) -> int:
    if not Path(script).exists():
        return _refuse(f"There is no script {script!r}.")
    install()
    sys.argv[:] = [script, *arguments]
    if not sys.flags.safe_path:  # Python puts a script's folder where -m has the current one.
        sys.path[0] = str(Path(script).resolve().parent)
    runpy.run_path(script, run_name="__main__")
    return 0


def _refuse(message: str) -> int:
    print(message, file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
