"""`tensorkiln generate`."""

import os
import subprocess
import sys

import pytest

from tensorkiln.generation.sampling import TokenSampler
from tests.generation.tiny import BOS, greedy, ids_of


@pytest.fixture
def says(monkeypatch):
    """Has the model say this text, and then be interrupted."""

    def script(text):
        tokens = ids_of(text)[::-1]

        def choose(sampler, logits):
            if not tokens:
                raise KeyboardInterrupt
            return tokens.pop()

        monkeypatch.setattr(TokenSampler, "choose", choose)

    return script


def test_the_flags_and_the_report(cli, saved, lm):
    """Its flags and keys are public: add to them, and change nothing."""
    flags = "--max-new-tokens 9 --temperature 3 --top-k 20 --top-p 0.9 --seed 4 --stop 1 --stop 2"
    arguments = "generate", saved, "--prompt", "Hi", "--system", "Be brief", *flags.split()
    report = cli(*arguments, "--chat", "--threads", 1, "--target", "llvm", "--json").report()
    messages = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}]
    options = {"temperature": 3, "top_k": 20, "top_p": 0.9, "seed": 4, "stop": [1, 2]}
    assert report["text"] == "".join(lm.text(prompt=messages, max_new_tokens=9, **options))
    assert report["ending"] == "max_new_tokens"
    assert report["new_tokens"] == len(report["tokens"]) == 9
    assert report["prompt_tokens"] == 1 + len(ids_of("system → Be brief\nuser → Hi\nassistant → "))
    assert report["prompt_tokens_per_second"] > 0 and report["decoding_tokens_per_second"] > 0
    assert "already compiled" in cli(*arguments, "--database", ".").refusal()


def test_the_end_of_the_context_is_reported(cli, saved):
    arguments = "generate", saved, "-p", "x" * 155, "--no-chat", "--no-stop", "-n", 9
    assert cli(*arguments, "--json").report()["tokens"] == greedy([BOS, *ids_of("x" * 155)], 4)
    outcome = cli(*arguments)
    assert outcome.status == 0 and "Stopped at the end of the model's context" in outcome.stderr
    assert "Prompt: 156 tokens, " in outcome.stderr and "Decoding: 4 tokens, " in outcome.stderr


def test_the_answer_cannot_drive_the_terminal(cli, saved, says):
    says("a\x1b[2J\r\x9b\n\t👩\u200d🚀\xa0b</s>")
    outcome = cli("generate", saved, "-p", "Hi")
    assert (outcome.status, outcome.stdout) == (0, "a\\x1b[2J\\r\\x9b\n\t👩\u200d🚀\xa0b\n")


def test_ctrl_c_keeps_the_answer_so_far(cli, saved, says):
    says("So far")
    outcome = cli("generate", saved, "-p", "Hi")
    assert (outcome.status, outcome.stdout) == (130, "So far\n")
    assert outcome.stderr.startswith("Interrupted.\nPrompt: ")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-p", ""], "The prompt is empty"),
        (["-p", "x" * 200], "Shorten the prompt"),
        (["-p", "Hi", "--temperature", "nan"], "temperature must be"),
        (["-p", "Hi", "--stop", "1", "--no-stop"], "contradict"),
        (["-p", "Hi", "--system", "Be brief", "--no-chat"], "Messages need a chat template"),
    ],
)
def test_bad_input_is_refused_before_the_model_is_read(cli, changed, flags, message):
    assert message in cli("generate", changed({"model.tkm": b""}), *flags).refusal()


def test_a_package_starts_without_the_compiler_and_stops_when_its_pipe_closes(saved):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-X", "importtime", "-m", "tensorkiln", "generate", saved]
    done = subprocess.run(
        [*command, "-p", "Hi", "-n", "100", "--no-stop"],
        stdout=writer,
        stderr=subprocess.PIPE,
        text=True,
    )
    os.close(writer)
    assert done.returncode == 0 and "Decoding: 100" not in done.stderr, done.stderr[-999:]
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    heavy = {"onnx", "huggingface_hub", "rich", "tensorkiln.ir", "tensorkiln.frontend"}
    assert "tokenizers" in imported and not imported & heavy
