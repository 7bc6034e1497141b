from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.runtime.model import executable_of, package_of
from tests.support.models import assert_matches, make_model, node, random, reference
from tests.support.targets import why_unavailable
from tests.support.tools import needs
from tests.vta.models import CALIBRATION, FEEDS, TARGETS, network, on_device


@cache
def on_cpu():
    return tk.compile(network(), "llvm", calibration=CALIBRATION).run(FEEDS)


def placed(target="vta", **options):
    """It gives the CPU's very bits, and the device has really run its share."""
    compiled = tk.compile(network(), target, calibration=CALIBRATION, **options)
    assert_matches(compiled.run(FEEDS), on_cpu(), 0)
    assert executable_of(compiled).device.launches == len(on_device(compiled))
    return compiled


def copies(compiled):
    return [f"{x.tensor.split(chr(39))[1]}>{x.to}" for x in package_of(compiled).manifest.transfers]


@pytest.mark.parametrize("hardware", TARGETS)
@pytest.mark.gate
def test_with_no_names_it_takes_all_that_it_can(hardware):
    compiled = placed(TARGETS[hardware])
    assert on_device(compiled) == ["first", "second", "third", "hidden"]
    expected = "a>device c>host pool>device third>host flat>device d>host"
    assert copies(compiled) == expected.split()


@pytest.mark.parametrize(
    ("options", "layers"),
    [
        ({"graph_pack": ("Relu", "MaxPool")}, "first second"),
        ({"graph_pack": ("Conv:1", "hidden")}, "second third"),
        ({"graph_pack": ("MaxPool", None)}, "third hidden"),
        ({"device_annot": True}, "first second third hidden"),
        ({"annot_start_name": "Conv", "annot_end_name": "Conv"}, "first second third"),
        ({"annot_start_name": "second", "annot_end_name": "Conv:2"}, "second"),
        ({"graph_pack": (None, "Flatten"), "annot_start_name": "MaxPool"}, "third"),
    ],
)
def test_names_bound_the_device(options, layers):
    assert on_device(placed(**options)) == layers.split()


def test_a_residual_that_crosses_the_boundary_is_packed_and_copied_too():
    compiled = placed(graph_pack=("first", "pool"))
    assert on_device(compiled) == ["second"]
    assert sorted(copies(compiled)) == ["a>device", "b>device", "c>host"]
    transfers = package_of(compiled).manifest.transfers
    assert all(x.type.endswith("{0,1,2,3,0:1,1:16}") for x in transfers)


def test_packing_and_annotating_have_ranges_of_their_own():
    compiled = placed(graph_pack=("stem", "Flatten"), annot_end_name="first")
    calls = {call.nodes[0]: call for call in package_of(compiled).manifest.calls}
    second = calls["Conv 'second'"]
    assert second.on_host_because == "it is outside the annotated range"
    assert second.choice.endswith("> NCHW1n16c")


@needs(not why_unavailable("opencl"), "an OpenCL platform")
def test_the_same_range_on_opencl():
    compiled = tk.compile(
        network(),
        "opencl",
        calibration=CALIBRATION,
        annot_start_name="second",
        annot_end_name="flat",
    )
    # Its host is a baseline CPU, whose float layers round a little differently.
    assert_matches(compiled.run(FEEDS), on_cpu(), 1e-2)
    assert on_device(compiled) == ["second", "pool", "third"]
    assert executable_of(compiled).device.launches == 3
    assert sorted(copies(compiled)) == ["a>device", "b>device", "flat>host"]


@pytest.mark.parametrize(
    ("kind", "options", "words"),
    [
        (
            "vta",
            {"annot_start_name": "nn.conv2d"},
            "annot_start_name: .* are Conv:0 to Conv:3, Relu",
        ),
        ("vta", {"annot_end_name": "Conv:4"}, "no node matches 'Conv:4'"),
        ("vta", {"graph_pack": ("secnod", None)}, "Did you mean 'second'"),
        (
            "vta",
            {"annot_start_name": "third", "annot_end_name": "Add"},
            "after the start.* are Conv:3, ",
        ),
        ("vta", {"graph_pack": ("pool", "pool")}, "does not come after the start"),
        ("vta", {"graph_pack": "Conv"}, "a pair"),
        (
            "vta",
            {},
            "No layer can run on vta: it is a float operator. A float model needs calibration",
        ),
        ("vta", {"calibration": CALIBRATION, "annot_end_name": "a"}, "outside the annotated range"),
        ("llvm", {"device_annot": True}, "no device.* opencl or cuda or vta"),
        ("opencl", {"graph_pack": (None, None)}, "for the target vta"),
    ],
)
def test_what_cannot_be_met_is_refused(kind, options, words):
    with pytest.raises(tk.TensorkilnError, match=words):
        tk.compile(network(), kind, **options)


def test_an_integer_model_needs_no_calibration_and_wraps_as_a_cast_does():
    feeds = {"x": random(2, 5, 6, 6, dtype=np.int8)}
    constants = {"w": random(5, 5, 3, 3, dtype=np.int8), "k": np.int32(100_003), "top": np.int32(9)}
    nodes = [
        node("ConvInteger", "x w", "p", pads=[1] * 4, name="it"),
        node("Cast", "x", "wide", to=6),
        node("Mul", "wide k", "scaled"),
        node("Add", "scaled p", "q"),
        node("Max", "top q", "r"),
        node("Cast", "r", "y", to=3),
    ]
    model = make_model(nodes, feeds, constants=constants)
    compiled = tk.compile(model, "vta")
    assert [call.device for call in package_of(compiled).manifest.calls] == ["llvm", "vta", "llvm"]
    with ThreadPoolExecutor(3) as threads:
        for results in threads.map(compiled.run, [feeds] * 6):
            assert_matches(results, reference(model, feeds))
