"""SmolLM2-135M-Instruct, as GenAI's builder writes it, against transformers."""

import json
import subprocess

import pytest

import tensorkiln as tk
from benchmarks.decoder_files import checkpoint, export_python, genai_folder
from tensorkiln.generation.files import DecoderFiles
from tensorkiln.generation.text import TextCodec
from tests.support.tools import needs_exporter

pytestmark = [
    pytest.mark.full,
    needs_exporter,
]

CHATS = [
    [{"role": "user", "content": "Why is the sky blue?"}],
    [
        {"role": "system", "content": "Réponds en français. 🙂"},
        {"role": "user", "content": "Count, please:\n" + " ".join(map(str, range(60)))},
        {"role": "assistant", "content": "  60\n"},
        {"role": "user", "content": "And then?"},
    ],
]
"""The second is longer than a chunk."""
TRANSFORMERS = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
for chat in json.load(sys.stdin):
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids = prompt["input_ids"][0].tolist()
    new = model.generate(**prompt, max_new_tokens=32, do_sample=False)[0, len(ids) :].tolist()
    new = [token for token in new if token != tokenizer.eos_token_id]
    print(json.dumps([ids, new, tokenizer.decode(new, skip_special_tokens=True)]))
"""


def test_prompts_and_greedy_answers_are_those_of_transformers():
    folder, original = genai_folder("135m", "fp32"), checkpoint("135m")
    command = [export_python(), "-c", TRANSFORMERS, original]
    printed = subprocess.check_output(command, input=json.dumps(CHATS), text=True)
    lm = tk.Generator(folder)
    for chat, line in zip(CHATS, printed.splitlines(), strict=True):
        ids, tokens, text = json.loads(line)
        assert TextCodec(DecoderFiles(folder)).encode(chat, chat=True)[0] == ids
        assert list(lm.tokens(ids, 32)) == tokens
        assert "".join(lm.text(chat, 32)) == text
        # The authors keep the template in tokenizer_config.json. Their tokenizer.json splits at
        # digits, which transformers leaves out, so only the text can be compared.
        theirs = TextCodec(DecoderFiles(original))
        ours = theirs.encode(chat, chat=True)[0]
        assert "".join(theirs.pieces(ours, [])) == "".join(theirs.pieces(ids, []))
