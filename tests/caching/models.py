"""Small models of each kind that `tk.compile` treats in its own way."""

import numpy as np
import onnx

from tests.support.models import ints, make_model, node, random

ROWS = {"rows": ints(0, 70_000, 139_999)}


def saved(model, path, **options):
    onnx.save(model, path, **options)
    return path


def scaling(factor=2, shape=(3,)):
    x = {"x": np.ones(3, np.float32)}
    constants = {"factor": np.float32([factor] * 3)}
    return make_model([node("Mul", "x factor", "y")], x, "y", constants, {"x": shape}), x


def looking_up(value):
    """Its table of 4.5 MB is large enough to be known by its stamp, and to be mapped."""
    table = np.full((140_000, 8), value, np.float32)
    return make_model([node("Gather", "table rows", "y")], ROWS, constants={"table": table})


def assuming():
    """These feeds give one name two sizes."""
    feeds = {"a": random(2), "b": random(1)}
    nodes = [node("Add", "a b", "sum"), node("Mul", "sum factor", "y")]
    shapes = dict.fromkeys(feeds, ("n",))
    return make_model(nodes, feeds, "y", {"factor": np.float32(3)}, shapes), feeds


def specialising():
    feeds = {"x": random(2, 3), "axes": ints(1)}
    return make_model([node("Unsqueeze", "x axes", "y")], feeds), feeds


def counting():
    feeds = {"x": random(3), "h": random(3, seed=1)}
    return make_model([node("Add", "x h", "hn"), node("Neg", "hn", "y")], feeds, "y hn"), feeds
