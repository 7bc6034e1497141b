import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import package_of
from tests.support.models import assert_matches
from tests.tuning.models import read, write
from tests.vta.models import CALIBRATION, FEEDS, network

FLAGS = ("model.onnx", "--target", "vta", "--calibration", "data.npz")


@pytest.fixture(autouse=True)
def files(cli):
    onnx.save(network(), "model.onnx")
    np.savez("data.npz", x=np.concatenate([feeds["x"] for feeds in CALIBRATION]))


@pytest.mark.gate
def test_run_does_it_all_and_says_what_quantising_cost(cli):
    np.savez("inputs.npz", **FEEDS)
    text = cli("run", *FLAGS, "-i", "inputs.npz", "--check", "--tolerance", 0.05).stdout
    assert "Result error" in text and "simulator's time" in text and "The outputs match" in text


@pytest.mark.gate
def test_a_package_is_saved_loaded_and_profiled(cli):
    assert len(cli("compile", *FLAGS, "--json").report()["quantised"]) == 4
    expected = tk.compile(network(), calibration=CALIBRATION).run(FEEDS)
    assert_matches(tk.load("model.tkm").run(FEEDS), expected, 0)
    report = cli("profile", "model.tkm", "--json", "--trace", "trace.json").report()
    first = report["layers"][0]
    assert first["counters"]["gemm_counter"] == 8 * 8 * 2 * 2 * 9
    assert first["counters"]["out_store_nbytes"] == 8 * 8 * 32
    assert first["cycles"] > first["bound"] and first["timeline"]["store"][-1][1] <= first["cycles"]
    assert {x["tid"] for x in json.loads(Path("trace.json").read_text())["traceEvents"]} == {
        0,
        1,
        2,
    }
    text = cli("profile", "model.tkm").stdout
    assert text.count("compute |") == 4 and f"Simulated: {report['cycles']:,} cycles" in text
    assert "--calibration needs the ONNX" in cli("run", "model.tkm", *FLAGS[3:]).refusal()
    assert "cannot be exported" in cli("export", "model.tkm", "-o", "out").refusal()


@pytest.mark.gate
def test_inspect_shows_placement_copies_and_instructions(cli):
    ranges = "--graph-pack", "a", "Flatten", "--annot-start-name", "Conv:2", "--device-annot"
    text = cli("inspect", *FLAGS, *ranges, "--dump-code", "asm").stdout
    for words in (
        "Copy of",
        "outside the annotated range",
        "outside the packed region",
        "VTA has no pool",
    ):
        assert words in " ".join(text.split())
    assert "LOAD WGT sram=0 dram=in" in text and "FINISH pop_next" in text
    report = cli("inspect", *FLAGS, *ranges, "--offloads", "--json").report()
    assert report["regions"] == {"vta": 2}
    assert {"vta": "it is a float operator"} in [x["declines"] for x in report["nodes"]]


@pytest.mark.full
def test_tuning_lowers_simulated_cycles_and_every_record_validates(cli):
    def cycles(*flags):
        return cli("profile", *FLAGS, *flags, "--json").report()["cycles"]

    report = cli("tune", *FLAGS, "--database", "db", "--trials", 60, "--json").report()
    assert report["after_ms"] < report["before_ms"] and cycles("--database", "db") < cycles()
    tuned = tk.compile(network(), "vta", database="db", calibration=CALIBRATION)
    assert_matches(
        tuned.run(FEEDS), tk.compile(network(), calibration=CALIBRATION).run(FEEDS), 1e-2
    )
    with pytest.warns(UserWarning, match="No graph plan"):
        other = tk.compile(
            network(), "vta", database="db", calibration=CALIBRATION, annot_end_name="b"
        )
    assert [call.device for call in package_of(other).manifest.calls].count("vta") == 1

    verdicts = tk.validate("db")
    assert verdicts["passed"] and verdicts["counts"]["pass"] >= 60
    record = next(x for x in read(Path("db")) if x["algorithm"] == "vta_gemm")
    write(Path("db"), [{**record, "trace": record["trace"][:-1]}])
    assert not tk.validate("db")["passed"]
