"""What `inspect` prints fits a terminal, and loses nothing by it."""

import onnx
import pytest
from rich.cells import cell_len

from tests.support.models import make_model, node, random


def assert_fits(cli, *arguments, columns=100):
    """Returns the text without its white space, and the report that it shows."""
    outcome = cli("inspect", *arguments)
    assert outcome.status == 0, outcome.stderr
    assert max(map(cell_len, outcome.stdout.splitlines())) <= columns
    return squeezed(outcome.stdout), cli("inspect", *arguments, "--json").report()


def squeezed(text):
    return "".join(text.split())


def assert_shows_every_call(text, report):
    assert report["calls"]
    for call in report["calls"]:
        for part in (call["kernel"], *call["operators"], *call["results"], *call["nodes"]):
            assert squeezed(part) in text


@pytest.mark.parametrize("name", ["/encoder/layer.0" * 12, "输入" * 60], ids=["path", "wide"])
@pytest.mark.parametrize(("terminal", "columns"), [("", 100), ("300", 100), ("60", 60)])
def test_long_names_are_wrapped(name, terminal, columns, cli, monkeypatch):
    x, y = f"{name}/x", f"{name}/y"
    nodes = [node("Relu", [x], "a", name=f"{name}/a"), node("Concat", ["a", x], [y], axis=0)]
    onnx.save(make_model(nodes, {x: random(2, 3)}, [y]), "model.onnx")
    monkeypatch.setenv("COLUMNS", terminal)
    text, report = assert_fits(cli, "model.onnx", columns=columns)
    assert_shows_every_call(text, report)
    assert x in text and y in text
    assert f"{name}/a" in assert_fits(cli, "model.onnx", "--offloads", columns=columns)[0]


@pytest.mark.full
def test_resnet18_fits(cli):
    from benchmarks.models import MODELS

    cli("compile", MODELS["resnet18"].path(), "-o", "model.tkm", "--json").report()
    assert_shows_every_call(*assert_fits(cli, "model.tkm"))
