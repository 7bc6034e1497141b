"""Prompts to ids, ids to text, and the files that say how."""

import json
import sys
from datetime import datetime

import pytest
from tokenizers import Tokenizer, decoders, models

import tensorkiln as tk
from tensorkiln.generation.files import DecoderFiles
from tensorkiln.generation.text import TextCodec
from tests.generation import tiny
from tests.generation.tiny import BOS, EOS, greedy, ids_of

MESSAGES = [{"role": "system", "content": "é <&>"}, {"role": "user", "content": "Hi"}]
ASKED = [BOS, *ids_of("user → Hi\nassistant → ")]


def codec_of(folder):
    return TextCodec(DecoderFiles(folder))


def answer(ids, count):
    return tiny.tokenizer().decode(greedy(ids, count)).rstrip("\ufffd")


def test_text_is_the_answer_to_the_template_or_the_continuation(lm):
    assert "".join(lm.text("Hi", 20, stop=())) == answer(ASKED, 20)
    assert "".join(lm.text(MESSAGES[1:], 20, stop=())) == answer(ASKED, 20)
    assert "".join(lm.text("Hi", 20, chat=False, stop=())) == answer([BOS, *ids_of("Hi")], 20)


def test_without_a_template_text_is_continued_and_messages_are_refused(changed):
    codec = codec_of(changed({"chat_template.jinja": None}))
    assert codec.encode("Hi", chat=True)[0] == [BOS, *ids_of("Hi")]
    assert codec.end_of_text == (EOS,)
    with pytest.raises(tk.TensorkilnError, match="the model has none"):
        codec.encode(MESSAGES, chat=True)


@pytest.mark.parametrize(
    "template", [tiny.TEMPLATE, [{"name": "default", "template": tiny.TEMPLATE}]]
)
def test_older_files_have_the_template_and_special_tokens_elsewhere(changed, template):
    files = {
        "chat_template.jinja": None,
        "tokenizer_config.json": {"chat_template": template, "add_bos_token": True},
        "special_tokens_map.json": {"bos_token": "<s>"},
    }
    assert codec_of(changed(files)).encode("Hi", chat=True)[0] == ASKED


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ messages[0] | tojson }}", '{"role": "system", "content": "é <&>"}'),
        ("{% for m in messages %}{{ m.role }}{% break %}{% endfor %}", "system"),
        ("{% generation %}{{ tools is none }}{% endgeneration %}{{ eos_token }}", "True</s>"),
        ("{{ strftime_now('%Y')[:2] }}", str(datetime.now().year // 100)),
    ],
)
def test_what_transformers_gives_a_template(changed, template, expected):
    codec = codec_of(changed({"chat_template.jinja": template}))
    assert codec.encode(MESSAGES, chat=True)[0] == ids_of(expected)


def test_a_tokenizer_file_neither_cuts_nor_pads_a_prompt(changed):
    tokenizer = tiny.tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=50)
    assert codec_of(changed({"tokenizer.json": tokenizer.to_str()})).encode("Hi", True)[0] == ASKED


def test_pieces_are_whole_characters(saved):
    pieces = codec_of(saved).pieces([*ids_of("aé"), EOS, *ids_of("輸🙂b🙂")[:-1]], [])
    assert list(pieces) == ["a", "é", "輸", "🙂", "b"]


def test_pieces_keep_their_spaces_and_survive_bytes_that_are_no_text(changed):
    words = ["▁one", "▁two", "<0x0A>", "<0xE2>", "<0x98>", "<0x83>"]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    codec = codec_of(changed({"tokenizer.json": tokenizer.to_str()}))
    assert list(codec.pieces([0, 1, 2, 3, 4, 5, 0], [])) == ["one", " two", "\n", "☃", " one"]
    assert list(codec.pieces([1, 2, 3, 0], [0])) == [" two", "\n", "\ufffd one"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(changed, encoding):
    texts = {
        name: x if isinstance(x, str) else json.dumps(x, indent=1)
        for name, x in tiny.companions().items()
    }
    files = {name: text.replace("\n", "\r\n").encode(encoding) for name, text in texts.items()}
    assert "".join(tk.Generator(changed(files)).text("Hi", 20, stop=())) == answer(ASKED, 20)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("tokenizer.json", None, "needs the model's tokenizer.json"),
        ("tokenizer.json", "{}", "tokenizer.json is not a tokenizer"),
        ("tokenizer_config.json", "[]", "must hold a JSON object"),
        ("config.json", '{"a": 1,}', "config.json is not valid JSON: .* line 1"),
        ("config.json", b'{"a": "\xe9"}', "Cannot read .*config.json"),
        ("config.json", {"n_positions": 0}, "config.json has a bad n_positions"),
        ("generation_config.json", {"top_p": "high"}, "has a bad top_p"),
        ("genai_config.json", {"model": []}, "has a bad model.decoder"),
        ("genai_config.json", {"model": {"decoder": {"filename": "../m"}}}, "outside its folder"),
        ("chat_template.jinja", "\n{% for %}", "is broken in its line 2"),
        ("chat_template.jinja", "", "gives no text"),
        ("chat_template.jinja", "{{ 1 / 0 }}", "fails on these messages: ZeroDivisionError"),
        ("chat_template.jinja", "{{ messages.pop() }}", "SecurityError"),
        ("chat_template.jinja", "{{ raise_exception('No!') }}", "refuses these messages: No!"),
    ],
)
def test_a_broken_file_is_named(changed, name, content, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        tk.Generator(changed({name: content})).text("Hi")


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "is empty"),
        ([], {}, "is empty"),
        (None, {}, "text, or a list of dicts"),
        ([{"content": "Hi"}], {}, "text, or a list of dicts"),
        (MESSAGES, {"chat": False}, "it is turned off"),
        ("\udcff", {}, "not valid Unicode"),
        ("long " * 40, {}, "Shorten the prompt"),
        ("Hi", {"top_p": 2}, "top_p must be"),
    ],
)
def test_a_prompt_is_checked_at_the_call(lm, prompt, options, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        lm.text(prompt, **options)


def test_only_text_needs_the_extra(saved, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    lm = tk.Generator(saved)
    assert list(lm.tokens([1], 1)) == greedy([1], 1)
    with pytest.raises(tk.TensorkilnError, match="its `generate` extra"):
        lm.text("Hi")
