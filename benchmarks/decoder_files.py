"""The language models that are raced, built on first use by ONNX Runtime GenAI's model builder."""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from benchmarks import models

FOLDER = models.FOLDER / "decoders"
REPOSITORIES = {
    "135m": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "360m": "HuggingFaceTB/SmolLM2-360M-Instruct",
}
FORMS = {
    "int4": ("int4", "prune_lm_head=true"),
    "int4-all-logits": ("int4",),
    "fp32": ("fp32",),
}
"""The builder's precision, and then its extra options."""


class BuildError(Exception):
    pass


def export_python() -> str:
    """Gives the Python that has the dependency group `export-models`."""
    return os.environ.get("TENSORKILN_EXPORT_PYTHON", sys.executable)


def run_quietly(*command: str | Path) -> str:
    """Gives a command's output, which is shown only if the command fails."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    except FileNotFoundError:
        raise BuildError(f"{command[0]} is not installed") from None
    if done.returncode:
        ending = (done.stdout + done.stderr)[-3000:]
        raise BuildError(f"{' '.join(map(str, command))} failed:\n{ending}")
    return done.stdout


def built(name: str, write: Callable[[Path], object]) -> Path:
    """Calls `write` to fill a missing folder. An interruption leaves nothing under the name."""
    folder = FOLDER / name
    if not folder.exists():
        print(f"Building {folder}", file=sys.stderr)
        shutil.rmtree(unfinished := FOLDER / f"{name}.part", ignore_errors=True)
        unfinished.mkdir(parents=True)
        write(unfinished)
        unfinished.rename(folder)
    return folder


def checkpoint(size: str) -> Path:
    """Gives the folder of the model as its authors published it."""
    from huggingface_hub import hf_hub_download

    names = ["config", "generation_config", "special_tokens_map", "tokenizer", "tokenizer_config"]
    for name in names:
        hf_hub_download(REPOSITORIES[size], f"{name}.json")
    return Path(hf_hub_download(REPOSITORIES[size], "model.safetensors")).parent


def genai_folder(size: str, form: str = "int4") -> Path:
    """Gives a folder with `model.onnx`, `genai_config.json` and the tokenizer."""
    precision, *options = FORMS[form]

    def write(folder: Path) -> None:
        with tempfile.TemporaryDirectory() as scratch:
            command = [export_python(), "-m", "onnxruntime_genai.models.builder"]
            command += ["-i", checkpoint(size), "-o", folder, "-c", scratch, "-p", precision]
            run_quietly(*command, "-e", "cpu", "--extra_options", "hf_token=false", *options)

    return built(f"smollm2-{size}-{form}", write)
