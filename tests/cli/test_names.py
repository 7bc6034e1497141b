"""A name is arbitrary text, and stays text: in flags, files, generated code and messages."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.base.npz import write_npz
from tests.support.models import ints, make_model, node, random

NAMES = [
    "/layer.0/Add:0",
    "two words 'and' \"quotes\" \\22",
    'line\nbreak"\n}\ndefine void @f() {\r',
    "вход 输入 🙂",
    "\x1b[2J\x1b]0;title\x07\x9b31m\u202e",
    "[bold red]{0} %s[/] :smile: ../x.npy",
    "allow_pickle",
]
NUL_NAME = "nul\0byte"
"""No archive can hold it, but all else can."""
TABLE, ROWS = random(5, 4), ints(4, 0, -1)
CONTROLS = set("\0\x07\r\x1b\x9b\u202e")

any_name = pytest.mark.parametrize("name", [*NAMES, NUL_NAME], ids=ascii)
storable_name = pytest.mark.parametrize("name", NAMES, ids=ascii)


def named_model(name, last="Abs"):
    """The name is that of an input, and part of those of a dimension, a node and every value."""
    table, rows, result = (f"{name} {role}" for role in ("table", "rows", "result"))
    nodes = [
        node("Gather", [table, name], [rows], name=f"{name} node"),
        node(last, [rows], [result]),
    ]
    return make_model(nodes, {name: ROWS}, [result], {table: TABLE}, {name: [f"{name} size"]})


@pytest.fixture(autouse=True)
def saved_model(name, tmp_path):
    onnx.save(named_model(name), tmp_path / "model.onnx")


def save_input(name, array):
    write_npz(Path("x.npz"), {name: array})


def assert_harmless(text):
    assert text and CONTROLS.isdisjoint(text)
    assert "\ndefine void @f()" not in text


@any_name
def test_it_survives_a_package(name, tmp_path):
    tk.compile(tmp_path / "model.onnx").save(tmp_path / "model.tkm")
    model = tk.load(tmp_path / "model.tkm")
    assert (model.inputs[0].name, model.outputs[0].name) == (name, f"{name} result")
    np.testing.assert_array_equal(model.run({name: ROWS})[0], np.abs(TABLE[ROWS]))


@any_name
def test_it_can_be_given_a_shape(name, cli):
    for shapes in (f"{name}:[3]", json.dumps({name: [3]})):
        report = cli("inspect", "model.onnx", "--input-shapes", shapes, "--json").report()
        assert [(x["name"], x["shape"]) for x in report["inputs"]] == [(name, [3])]


@storable_name
def test_it_names_arrays_in_files(name, cli):
    save_input(name, ROWS)
    outcome = cli("run", "model.onnx", "-i", "x.npz", "-o", "y.npz")
    assert outcome.status == 0, outcome.stderr
    assert_harmless(outcome.stdout)
    with np.load("y.npz") as outputs:
        np.testing.assert_array_equal(outputs[f"{name} result"], np.abs(TABLE[ROWS]))


@any_name
def test_it_stays_text_in_listings(name, cli):
    outcome = cli("inspect", "model.onnx", "--dump-code", "graph,loops,ll,asm")
    assert outcome.status == 0, outcome.stderr
    assert_harmless(outcome.stdout)


@storable_name
def test_it_stays_text_in_messages(name, cli):
    onnx.save(named_model(name, last="Unheard"), "unsupported.onnx")
    save_input(name, ints(77))
    for arguments, words in [
        (("run", "model.onnx", "-i", "x.npz"), "77"),
        (("compile", "unsupported.onnx"), "Unheard"),
        (("compile", "model.onnx", "--input-shapes", "other:[1]"), "other"),
        (("compile", "model.onnx", "--input-shapes", json.dumps({name: [1, 2]})), "[1, 2]"),
    ]:
        message = cli(*arguments).refusal()
        assert words in message
        assert_harmless(message)
