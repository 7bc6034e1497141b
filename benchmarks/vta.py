"""Trained ResNet-18 on the simulated accelerator: `python -m benchmarks.vta`."""

import statistics
import time

import numpy as np

import tensorkiln as tk
from benchmarks.photographs import HELD_OUT, calibration_images, centred_cosine, photograph
from benchmarks.resnet import resnet
from benchmarks.tuning import heading, row
from tensorkiln.cli.cycles import profile_cycles
from tensorkiln.cli.sources import Session


def accuracy(model, compiled):
    exact, found, expected, seconds = tk.compile(model), [], [], []
    for feeds in ({"image": photograph(name)} for name in HELD_OUT):
        start = time.perf_counter()
        found += compiled.run(feeds)
        seconds.append(time.perf_counter() - start)
        expected += exact.run(feeds)
    cosines = np.array([[centred_cosine(a, b) for b in expected] for a in found])
    own, others = cosines.diagonal(), cosines[~np.eye(len(found), dtype=bool)]
    agreeing = sum(a.argmax() == b.argmax() for a, b in zip(found, expected, strict=True))
    heading("What", "Result")
    row("Cosine with the float logits, mean / worst", f"{own.mean():.3f} / {own.min():.3f}")
    row("The best cosine with another photograph's", f"{others.max():.3f}")
    row("Top-1 agreement", f"{agreeing} of {len(found)}")
    row("One simulated inference", f"{statistics.median(seconds):.1f} s")


def cycles(model, paired, alone):
    sizes = {x.name: x.attribute[1].ints[0] for x in model.graph.node if x.op_type == "Conv"}
    reports = [
        profile_cycles(Session(x, {"image": photograph(HELD_OUT[0])})) for x in (paired, alone)
    ]
    heading("Window", "Result", "Residual", "Cycles", "Over bound", "GEMM busy", "With one thread")
    layers = zip(*(report["layers"] for report in reports), strict=True)
    for layer, serial in {layer["kernel"]: (layer, serial) for layer, serial in layers}.values():
        size = sizes[layer["nodes"][0].split("'")[1]]
        row(
            f"{size}x{size}",
            layer["results"][0].partition("[1, ")[2].partition("]")[0].replace(", ", "x"),
            "yes" * any(node.startswith("Add") for node in layer["nodes"]),
            f"{layer['cycles']:,}",
            f"{layer['cycles'] / layer['bound']:.2f}",
            *(f"{each['utilisation']:.0%}" for each in (layer, serial)),
        )
    row(
        "All 19",
        "",
        "",
        f"{reports[0]['cycles']:,}",
        "",
        *(f"{x['utilisation']:.0%}" for x in reports),
    )


if __name__ == "__main__":
    network, calibration = resnet("timm/resnet18.a1_in1k"), {"image": calibration_images()}
    builds = [
        tk.compile(network, f"vta -virtual-threads={n}", calibration=calibration) for n in (2, 1)
    ]
    accuracy(network, builds[0])
    cycles(network, *builds)
