"""Continues a text with DistilGPT2, as torch exports it.

    uv run --group export-models examples/gpt2_greedy.py "The kiln was hot, and"

The first run exports the model into Tensorkiln's cache folder. Only that needs torch, and
`--export-python` names another interpreter to do it with.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import platformdirs

import tensorkiln as tk


def main() -> None:
    cache = os.environ.get("TENSORKILN_CACHE_DIR") or platformdirs.user_cache_dir("tensorkiln")
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="The kiln was hot, and the potter said that")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--folder", type=Path, default=Path(cache, "exports", "distilgpt2"))
    parser.add_argument("--export-python", default=sys.executable, help="a Python that has torch")
    options = parser.parse_args()

    if not (options.folder / "config.json").exists():
        export = [options.export_python, Path(__file__).with_name("gpt2_export.py"), options.folder]
        if subprocess.run(export, stdout=sys.stderr).returncode:
            sys.exit("The export failed. It needs the dependency group export-models.")

    lm = tk.Generator(options.folder, options.target)
    print(options.prompt, end="")
    for piece in lm.text(options.prompt, max_new_tokens=options.tokens, temperature=0):
        print(piece, end="", flush=True)
    print()


if __name__ == "__main__":
    main()
