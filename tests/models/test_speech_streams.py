"""Two recurrent models listen to a sentence that Piper speaks: Silero VAD, and Whisper."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import tensorkiln as tk
from tensorkiln.hub import local_path
from tests.models.test_piper import PIPER
from tests.support.models import assert_matches, onnx_runtime
from tests.support.tools import needs

pytestmark = pytest.mark.full
RATE = 16000
WHISPER = "Xenova/whisper-tiny"
PHONEMES = "ðə wˈɛðɚ ɪz vˈɛɹi nˈaɪs tədˈeɪ."  # noqa: RUF001


@pytest.fixture(scope="module")
def speech():
    owner, name, file = PIPER.removeprefix("hf://").split("/", 2)
    voice = json.loads(Path(hf_hub_download(f"{owner}/{name}", f"{file}.json")).read_bytes())
    ids = [voice["phoneme_id_map"][x][0] for x in f"^_{'_'.join(PHONEMES)}_$"]
    feeds = {"input": np.array([ids]), "input_lengths": np.array([len(ids)])}
    (sound,) = onnx_runtime(local_path(PIPER), feeds | {"scales": np.float32([0, 1, 0])})
    count = sound.size * RATE // voice["audio"]["sample_rate"]
    sound = np.fft.irfft(np.fft.rfft(sound.ravel())[: count // 2 + 1], count)
    return np.float32(0.5 * sound / np.abs(sound).max())


@needs(shutil.which("uv"), "uv, which fetches the model in its makers' package")
def test_a_voice_activity_detector_keeps_its_lstms_state(speech, tmp_path):
    install = ["uv", "pip", "install", "--quiet", "--no-deps", "--python", sys.executable]
    subprocess.run([*install, "--target", tmp_path, "silero-vad==6.3"], check=True)
    path = tmp_path / "silero_vad" / "data" / "silero_vad.onnx"
    stream, state = tk.compile(path, state="auto").stream(), np.zeros((2, 2, 128), np.float32)
    sounds, chances = np.stack([speech, np.zeros_like(speech)]), []
    for start in range(0, 20 * 512, 512):
        feeds = {"input": sounds[:, start : start + 576], "sr": np.array(RATE)}
        chance, state = onnx_runtime(path, feeds | {"state": state})
        np.testing.assert_allclose(stream.run(feeds)[0], chance, atol=1e-4)
        chances.append(chance.ravel())
    assert_matches([stream.state["state"]], [state], 1e-4)
    spoken, silent = np.median(chances, axis=0)
    assert spoken > 0.9 and silent < 0.1


def log_mel(sound):
    """Whisper's features: 30 seconds, as 80 bands of Slaney's scale for each 10 ms."""
    padded = np.pad(np.pad(sound, (0, 30 * RATE - sound.size)), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 400)[::160][:3000]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:400])) ** 2
    mels = np.linspace(0, 15 + 27 * np.log(8) / np.log(6.4), 82)
    edges = np.where(mels < 15, mels * 200 / 3, 1000 * 6.4 ** ((mels - 15) / 27))
    corners = np.lib.stride_tricks.sliding_window_view(edges, 3)
    bands = [np.interp(np.arange(201) * 40, x, [0, 2 / (x[2] - x[0]), 0]) for x in corners]
    levels = np.log10(np.maximum(np.stack(bands) @ power.T, 1e-10))
    return np.float32((np.maximum(levels, levels.max() - 8) + 4) / 4)[None]


def test_whisper_transcribes(speech):
    """Its decoder is one If. Only the first step computes the caches for the encoder's output."""
    folder = f"hf://{WHISPER}/onnx"
    encoder = local_path(f"{folder}/encoder_model.onnx")
    heard = onnx_runtime(encoder, {"input_features": log_mel(speech)})[0]
    tokenizer = Tokenizer.from_file(hf_hub_download(WHISPER, "tokenizer.json"))
    prompt = ("startoftranscript", "en", "transcribe", "notimestamps", "endoftext")
    *new, end = (tokenizer.token_to_id(f"<|{name}|>") for name in prompt)
    stream, said = tk.compile(f"{folder}/decoder_model_merged.onnx", state="auto").stream(), []
    while end not in new and len(said) < 20:
        feeds = {"input_ids": [new], "encoder_hidden_states": heard}
        logits, *_ = stream.run(feeds | {"use_cache_branch": [bool(said)]})
        said += (new := [int(logits[0, -1].argmax())])
    assert tokenizer.decode(said).strip() == "The weather is very nice today."
    assert stream.state["past_key_values.3.encoder.key"].shape == (1, 6, 1500, 64)
    assert stream.state["past_key_values.3.decoder.key"].shape == (1, 6, 3 + len(said), 64)
