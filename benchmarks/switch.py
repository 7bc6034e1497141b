"""Times libraries on ONNX Runtime and on the stand-in: `python -m benchmarks.switch [NAME...]`.

Each runs unmodified, in a process for each engine, from its own input to its own result. The
processes take turns, on every usable core. Use `taskset` for fewer, as two of the libraries have no
setting for threads. `TENSORKILN_TARGET` applies.
"""

import argparse
import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import platformdirs

from benchmarks.report import cpu_name, markdown_table
from benchmarks.turns import ROOT, Contestant, take_turns
from tensorkiln.base.host import usable_cores
from tensorkiln.hub import local_path

THEIRS, OURS = "onnxruntime", "tensorkiln"
_MINILM = "hf://Xenova/all-MiniLM-L6-v2"
_VOICE = "hf://rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
_VOICE_RATE, _SPEECH_RATE = 22050, 16000


def switch_python():
    """Returns the Python that has the libraries, which `.ci/switch` makes."""
    usual = Path(platformdirs.user_cache_dir("tensorkiln"), "switch", "bin", "python")
    return Path(os.environ.get("TENSORKILN_SWITCH_PYTHON") or usual)


def minilm():
    for file in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        local_path(f"{_MINILM}/{file}")
    return local_path(f"{_MINILM}/onnx/model.onnx")


def voice():
    local_path(f"{_VOICE}.json")
    return local_path(_VOICE)


@cache
def speech():
    """Returns sentences that Piper speaks under ONNX Runtime, with silence after each."""
    piper = contestants(LIBRARIES["piper"])[THEIRS]
    pieces = []
    for sound in take_turns({THEIRS: piper}, {}, usable_cores(), rounds=0)[THEIRS].outputs:
        count = sound.size * _SPEECH_RATE // _VOICE_RATE
        pieces += [
            np.fft.irfft(np.fft.rfft(sound)[: count // 2 + 1], count),
            np.zeros(_SPEECH_RATE),
        ]
    return {"speech": np.float32(0.5 * np.concatenate(pieces * 3))}


def _tokens():
    ids = np.random.default_rng(0).integers(1000, 20000, (1, 64))
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def _file_bytes():
    return {"bytes": np.random.default_rng(0).integers(256, size=(1, 2048), dtype=np.int32)}


def _sound_chunk():
    sound = np.random.default_rng(0).random((1, 576), np.float32)
    return {"input": sound, "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}


@dataclass(frozen=True)
class Trial:
    settings: dict
    """The application's name, and its further arguments."""
    path: object = str
    """Gives the model's path, where the library does not ship it."""
    feeds: object = dict
    tolerance: float = 1e-4
    sessions: int = 1


LIBRARIES = {
    "fastembed": Trial({"name": "fastembed"}, minilm),
    "rapidocr": Trial({"name": "rapidocr"}, sessions=3),
    "magika": Trial({"name": "magika"}),
    "silero": Trial({"name": "silero"}, feeds=speech),
    "piper": Trial({"name": "piper"}, voice, tolerance=1e-3),
    "optimum": Trial({"name": "optimum"}, minilm),
}


def _server(path, feeds, callers, requests, package=None):
    settings = {"name": "server", "callers": callers, "requests": requests, "package": package}
    return Trial(settings, path, feeds)


SERVERS = {
    "minilm-2": _server(minilm, _tokens, 2, 16),
    "minilm-8": _server(minilm, _tokens, 8, 16),
    "magika-8": _server(lambda: "models/standard_v3_3/model.onnx", _file_bytes, 8, 32, "magika"),
    "silero-8": _server(lambda: "data/silero_vad.onnx", _sound_chunk, 8, 1600, "silero_vad"),
}
"""By the model, and the number of threads that call it."""


def contestants(trial):
    python, path = switch_python(), trial.path()
    commands = {THEIRS: (python,), OURS: (python, "-m", "tensorkiln.onnxruntime")}
    return {
        label: Contestant("application", path, trial.settings, ROOT / "src", command)
        for label, command in commands.items()
    }


def race(trial, rounds):
    """Returns both standings, once it is sure that each engine ran all of its side's models."""
    standings = take_turns(contestants(trial), trial.feeds(), usable_cores(), rounds)
    for label, standing in standings.items():
        if standing.facts["sessions"] != [label] * trial.sessions:
            sys.exit(f"The sessions of {label}'s process are from {standing.facts['sessions']}.")
    return standings


def error_of(standings):
    """Returns the largest error of any output. A difference in anything but floats is infinite."""
    errors = []
    for found, expected in zip(standings[OURS].outputs, standings[THEIRS].outputs, strict=True):
        if found.shape == expected.shape and expected.dtype.kind == "f":
            errors.append(np.abs(found - expected).max() / np.abs(expected).max())
        else:
            errors.append(0 if np.array_equal(found, expected) else np.inf)
    return np.max(errors)


def _report(trials, rounds, heading, unit, figure):
    """Prints a table, and returns the speed-ups. `figure` turns a trial's time into the unit."""
    rows, speed_ups = [], []
    for name, trial in trials.items():
        print(f"Timing {name}", file=sys.stderr)
        standings = race(trial, rounds)
        times = np.array([standings[label].times for label in (THEIRS, OURS)])
        speed_ups.append(np.median(times[0] / times[1]))
        figures = (f"{figure(trial, ms):.1f}" for ms in np.median(times, axis=1))
        rows.append([name, *figures, f"{speed_ups[-1]:.2f}", f"{error_of(standings):.0e}"])
    headings = [heading, f"ONNX Runtime, {unit}", f"Tensorkiln, {unit}", "Speed-up", "Error"]
    if rows:
        print(markdown_table(headings, rows), end="\n\n", flush=True)
    return speed_ups


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(LIBRARIES | SERVERS)}")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if unknown := set(arguments.names).difference(LIBRARIES, SERVERS):
        parser.error(f"there is no {', '.join(sorted(unknown))}")
    if not switch_python().exists():
        parser.error("the libraries are not installed: bash .ci/switch")
    libraries, servers = (
        {name: x for name, x in trials.items() if name in (arguments.names or trials)}
        for trials in (LIBRARIES, SERVERS)
    )
    target = os.environ.get("TENSORKILN_TARGET") or "llvm"
    print(f"{cpu_name()}, {usable_cores()} cores, `{target}`\n")
    if speed_ups := _report(libraries, arguments.rounds, "Library", "ms", lambda _, ms: ms):
        print(f"Geometric mean: {geometric_mean(speed_ups):.2f}\n")
    _report(servers, arguments.rounds, "Model and callers", "requests/s", _requests_per_second)


def _requests_per_second(trial, ms):
    return 1e3 * trial.settings["requests"] / ms


if __name__ == "__main__":
    main()
