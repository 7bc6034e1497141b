"""Small models to tune, and ways into their kernels."""

import json

import tensorkiln as tk
from tensorkiln.database.history import TuningHistory
from tensorkiln.pipeline import build_package, form_kernels, optimise
from tensorkiln.strategy.select import select
from tensorkiln.tuning.layout_options import default_choices
from tests.support.models import import_model, make_model, node, random

RECORDS, WORKLOADS, PLANS = (
    f"database_{name}.json" for name in ("tuning_record", "workload", "graph_plan")
)


def dense(rows=24, declared=None):
    feeds = {"x": random(rows, 48)}
    constants = {"w": random(48, 80) / 7, "b": random(80)}
    nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "q"), node("Relu", "q", "y")]
    shapes = {"x": (declared or rows, 48)}
    return make_model(nodes, feeds, constants=constants, shapes=shapes), feeds


def branching(channels=64, prefix="", reverse=False):
    """A residual add, a concat, a tensor with three readers, and two outputs."""
    feeds = {"x": random(1, 3, 12, 12)}
    constants = {
        "w0": random(channels, 3, 3, 3) / 5,
        "w1": random(channels, channels, 1, 1) / 8,
        "w2": random(channels, 1, 3, 3) / 3,
    }
    same = {"pads": [1, 1, 1, 1]}
    branches = [
        node("Conv", "a w2", "d", group=channels, **same),
        node("MaxPool", "a", "p", kernel_shape=[3, 3], **same),
    ]
    nodes = [
        node("Conv", "x w0", "a", **same),
        *(reversed(branches) if reverse else branches),
        node("Conv", "d w1", "e"),
        node("Add", "e a", "y"),
        node("Concat", "y p", "z", axis=1),
    ]
    for number, each in enumerate(nodes):
        each.name = f"{prefix}{number}"
    return make_model(nodes, feeds, "y z", constants), feeds


def fused_graph(model, target):
    return form_kernels(optimise(import_model(model)), tk.Target(target))


def choices_of(model, target):
    fused, target = fused_graph(model, target), tk.Target(target)
    return fused, default_choices(fused, select(fused, target), target)


def native_build(model, target):
    return build_package(fused_graph(model, target), tk.Target(target), TuningHistory())


def read(folder, name=RECORDS):
    return [json.loads(line) for line in (folder / name).read_text().splitlines() if line]


def distinct(folder, count):
    """So many records with different traces."""
    found = {json.dumps(x["trace"]): x for x in read(folder) if x["status"] != "failed"}
    assert len(found) >= count
    return list(found.values())[:count]


def write(folder, entries, name=RECORDS):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text("".join(json.dumps(entry) + "\n" for entry in entries))
