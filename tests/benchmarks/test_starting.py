import json

import onnx
import pytest

from benchmarks import models, starting
from tests.support.models import Fed, random, single_node


@pytest.mark.gate
def test_a_model_starts_cold_once_and_then_from_the_cache(tmp_path, monkeypatch, capsys):
    onnx.save(single_node("Neg", Fed(random(4)))[0], path := tmp_path / "tiny.onnx")
    monkeypatch.setitem(models.MODELS, "tiny", models.Entry("Tiny", lambda: path, threads=1))
    monkeypatch.setattr(starting, "write_bytecode", lambda _: None)
    starting.main(["tiny", "--rounds=1", "--json", str(tmp_path / "figures.json")])
    (result,) = json.loads((tmp_path / "figures.json").read_text())
    assert result["cold"]["compiled"]
    for engine in starting.OPENINGS:
        assert 0 < result[engine]["ready"] < result[engine]["result"]
    assert "| Tiny |" in capsys.readouterr().out
