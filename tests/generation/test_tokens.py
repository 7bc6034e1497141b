"""`Generator.tokens`, against the same decoder computed in NumPy with no cache."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.generation import decoder
from tests.generation import tiny
from tests.generation.tiny import CONTEXT, greedy
from tests.support.models import make_model, node, random

PROMPT = [5, 200, 17, 3]
LONG = np.random.default_rng(0).integers(0, 256, CONTEXT).tolist()


@pytest.mark.parametrize("length", [1, 7, 8, 9, 17])
def test_a_prompt_gives_the_same_tokens_however_it_falls_into_chunks(lm, length, monkeypatch):
    monkeypatch.setattr(decoder, "PROMPT_CHUNK", 8)
    assert list(lm.tokens(LONG[:length], 6, stop=())) == greedy(LONG[:length], 6)


def test_generation_ends_at_a_stop_token_the_limit_or_the_end_of_the_context(lm, changed):
    expected = greedy(PROMPT, 6)
    assert list(lm.tokens(np.array(PROMPT), stop={expected[3]})) == expected[:3]
    assert list(lm.tokens(iter(PROMPT), max_new_tokens=0)) == []
    assert list(lm.tokens(LONG[:-2], None, stop=())) == greedy(LONG[:-2], 2)
    own = tk.Generator(changed({"generation_config.json": {"eos_token_id": [1, expected[2]]}}))
    assert list(own.tokens(PROMPT)) == expected[:2]
    assert list(own.tokens(PROMPT, 6, stop=())) == expected


def test_without_a_config_the_table_of_positions_gives_the_context(changed):
    lm = tk.Generator(changed({"config.json": None}))
    assert len(list(lm.tokens(LONG[:-3]))) == 3
    with pytest.raises(tk.TensorkilnError, match="context of 160"):
        lm.tokens(LONG)


def test_the_public_names(saved, tmp_path):
    """Add to these, and change nothing."""
    lm = tk.Generator(path=str(saved), target="llvm", threads=1, database=None)
    options = {"max_new_tokens": 2, "temperature": 0, "top_k": 0, "top_p": 1, "seed": 0, "stop": ()}
    assert list(lm.tokens(ids=PROMPT, **options)) == greedy(PROMPT, 2)
    assert all(isinstance(piece, str) for piece in lm.text(prompt="Hi", chat=True, **options))
    lm.save(folder=str(tmp_path))
    assert {x.name for x in tmp_path.iterdir()} == {"model.tkm", *tiny.companions()}
    assert {name for name in dir(lm) if name[0] != "_"} == {"save", "text", "tokens"}


def test_generations_are_independent(lm):
    prompts = [LONG[n : n + 3] for n in range(4)]
    expected = [greedy(prompt, 8) for prompt in prompts]
    in_turns = zip(*(lm.tokens(prompt, 8, stop=()) for prompt in prompts), strict=True)
    assert np.transpose(list(in_turns)).tolist() == expected
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: list(lm.tokens(x, 8, stop=())), prompts)) == expected


def test_the_config_and_the_arguments_decide_whether_to_sample(lm, changed):
    def run(lm, **options):
        return list(lm.tokens(PROMPT, 12, stop=(), **options))

    expected, drawn = greedy(PROMPT, 12), run(lm, temperature=5, seed=1)
    assert run(lm, temperature=5, seed=1) == drawn != run(lm, temperature=5, seed=2)
    assert run(lm, top_p=1, seed=1) == run(lm, temperature=1, seed=1) != expected
    assert run(lm, seed=1) == run(lm, temperature=5, top_k=1) == expected
    warm = tk.Generator(changed({"generation_config.json": {"do_sample": True, "temperature": 5}}))
    assert run(warm, seed=1) == drawn and run(warm, temperature=0) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": []}, "The prompt is empty"),
        ({"ids": LONG}, "160 tokens, and the model's context of 160"),
        ({"ids": [1, 258]}, "the token 258, and ids go from 0 to 257"),
        ({"ids": [-1]}, "the token -1"),
        ({"ids": [1 << 70]}, "ids go from 0"),
        ({"ids": "text"}, "list of token ids, not str"),
        ({"ids": [1.0]}, "but holds 1.0"),
        ({"ids": np.ones((1, 2), int)}, r"but holds \[1, 1\]"),
        ({"stop": 2}, "stop must be a list"),
        ({"stop": ["\n"]}, "stop must be a list"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"temperature": -0.1}, "temperature must be"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"temperature": "1"}, "temperature must be"),
        ({"top_k": 1.5}, "top_k must be"),
        ({"top_p": 0}, "top_p must be"),
        ({"top_p": 1.1}, "top_p must be"),
        ({"seed": -1}, "seed must be"),
    ],
)
def test_arguments_are_checked_at_the_call(lm, arguments, message):
    with pytest.raises(tk.TensorkilnError, match=message):
        lm.tokens(**{"ids": PROMPT} | arguments)


SPELLINGS = {
    "builder": lambda: {"built.onnx": tiny.as_builder(), "genai_config.json": tiny.GENAI_CONFIG},
    "merged": lambda: {"decoder_model_merged.onnx": tiny.as_optimum(merged=True)},
    "one name for two lengths": lambda: {"model.onnx": tiny.as_optimum(mask_length="new")},
    "torch": lambda: {"exported.onnx": tiny.as_torch()},
}


@pytest.mark.gate
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_exporters_spelling(name, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "PROMPT_CHUNK", 8)
    lm = tk.Generator(tiny.write(tmp_path / "decoder", SPELLINGS[name]()))
    assert list(lm.tokens(LONG[:19], 8, stop=())) == greedy(LONG[:19], 8)
    with pytest.raises(tk.TensorkilnError, match=r"needs the model's tokenizer\.json"):
        lm.text("Hello")


@pytest.mark.gate
@pytest.mark.parametrize("flags", [[], ["--state", "auto"]])
def test_a_package_from_the_compile_command(flags, cli, source, tmp_path):
    folder = tiny.write(tmp_path / "decoder", tiny.companions())
    assert cli("compile", source / "onnx/model.onnx", "-o", folder / "lm.tkm", *flags).status == 0
    for path in (folder, folder / "lm.tkm"):
        assert list(tk.Generator(path).tokens(PROMPT, 5)) == greedy(PROMPT, 5)


def test_a_package_is_preferred_to_the_onnx_file_beside_it(changed, monkeypatch):
    folder = changed({"model.onnx": b"not read"})
    os.utime(folder / "model.tkm", (0, 0))
    with pytest.warns(UserWarning, match="model.tkm is older than model.onnx"):
        lm = tk.Generator(folder)
    lm.save(folder)
    monkeypatch.chdir(folder)
    assert list(tk.Generator(".").tokens(PROMPT, 2)) == greedy(PROMPT, 2)
    with pytest.raises(tk.TensorkilnError, match="is not an ONNX model"):
        tk.Generator(folder, "llvm -precision=fast")
    with pytest.raises(tk.TensorkilnError, match="already compiled"):
        tk.Generator(folder / "model.tkm", "llvm -precision=fast")


def test_saving_among_another_models_files_is_refused(lm, tmp_path):
    folder = tiny.write(tmp_path / "other", {"genai_config.json": {}})
    with pytest.raises(tk.TensorkilnError, match=r"'genai_config\.json', which would be read"):
        lm.save(folder)
    assert [path.name for path in folder.iterdir()] == ["genai_config.json"]


def without(model, *names):
    for listed in (model.graph.input, model.graph.output):
        for info in [info for info in listed if info.name in names]:
            listed.remove(info)
    return model


def with_input(model, name):
    model.graph.input.add().CopyFrom(model.graph.input[0])
    model.graph.input[-1].name = name
    return model


def with_fixed_length(model):
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 8
    return model


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: make_model([node("Relu", "x", "y")], {"x": random(2, 2)}), "no matrix of token"),
        (lambda: without(tiny.as_optimum(), "present.0.key", "present.0.value"), "has no cache"),
        (lambda: with_input(tiny.as_optimum(), "encoder_states"), "needs 'encoder_states'"),
        (lambda: without(tiny.as_optimum(), "logits"), "no floating-point output"),
        (lambda: with_fixed_length(tiny.as_optimum()), r"'input_ids' has shape \[batch, 8\]"),
    ],
)
def test_a_model_that_is_no_decoder_is_refused(make, message, tmp_path):
    with pytest.raises(tk.TensorkilnError, match=f"no decoder.*{message}"):
        tk.Generator(tiny.write(tmp_path, {"model.onnx": make()}))


def test_an_open_head_size_needs_a_config(tmp_path):
    model = tiny.as_optimum()
    model.graph.input[-1].type.tensor_type.shape.dim[3].dim_param = "size"
    with pytest.raises(tk.TensorkilnError, match="no config gives the number and size"):
        tk.Generator(tiny.write(tmp_path / "decoder", {"model.onnx": model}))


def test_a_folder_must_have_one_model(saved, tmp_path):
    with pytest.raises(tk.TensorkilnError, match="There is no file or folder"):
        tk.Generator(tmp_path / "absent")
    with pytest.raises(tk.TensorkilnError, match=r"has no model\.onnx"):
        tk.Generator(tmp_path)
    for name in ("a.tkm", "b.tkm"):
        shutil.copy(saved / "model.tkm", tmp_path / name)
    with pytest.raises(tk.TensorkilnError, match=r"several models: 'a\.tkm', 'b\.tkm'"):
        tk.Generator(tmp_path)
