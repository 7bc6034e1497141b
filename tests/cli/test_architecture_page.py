"""The listings in the architecture page are what the compiler prints."""

import json
import re
from pathlib import Path

import onnx
from onnx import numpy_helper

import tensorkiln as tk
from tensorkiln.assemble.kernels import schedule_of
from tensorkiln.from_onnx import compile_model
from tensorkiln.frontend import read_model
from tensorkiln.graph.printer import format_graph
from tensorkiln.pipeline import optimise
from tests.support.models import random

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


def test_each_listing_is_part_of_a_real_dump(tmp_path, monkeypatch, capsys):
    model = onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + blocks("onnx")[0])
    for name, shape in {"w": (32, 16), "gain": (16,)}.items():
        model.graph.initializer.append(numpy_helper.from_array(random(*shape), name))
    target = tk.Target(re.search("We compile it for `(.*?)`", PAGE)[1])
    graph = read_model(model).graph
    compiled = compile_model(model, target, dump=["graph", "loops", "asm"])
    ((_, request),) = compiled.launches
    dumps = [
        format_graph(graph),
        format_graph(optimise(graph)),
        compiled.dumps["graph"],
        "\n".join(map(json.dumps, schedule_of(request).trace)),
        compiled.dumps["loops"],
        compiled.dumps["asm"],
    ]
    for listing, dump in zip(blocks("text"), dumps, strict=True):
        pieces = (re.escape(" ".join(piece.split())) for piece in listing.split("..."))
        assert re.search(".*?".join(pieces), " ".join(dump.split())), (
            f"{listing}\nis not in\n{dump}"
        )

    monkeypatch.chdir(tmp_path)
    onnx.save(model, "model.onnx")
    exec(blocks("python")[0], {})
    printed = capsys.readouterr().out
    assert dumps[0] in printed and dumps[1] in printed and "precompute" in printed
