"""Small networks, many of which are compiled as one model, because qemu is slow to start."""

from dataclasses import dataclass
from functools import partial

import numpy as np

import tensorkiln as tk
from tensorkiln.export.emulated import emulate_if_foreign
from tensorkiln.from_onnx import compile_model
from tensorkiln.runtime.model import Model
from tests.support.models import assert_matches, make_model, node, onnx_runtime, random
from tests.support.tools import CORTEX_A72

ACL = f"{CORTEX_A72} -num-cores=2 -libs=acl"


class Net:
    """`net.Conv(x, weights, pads=...)` adds an ONNX node. An operand is a name or a constant."""

    def __init__(self, name):
        self.name, self.nodes, self.feeds, self.constants = name, [], {}, {}

    def __getattr__(self, op_type):
        return partial(self._apply, op_type)

    def _apply(self, op_type, *operands, **attributes):
        inputs = [x if isinstance(x, str) else self.constant(x) for x in operands]
        name = f"{self.name}/{op_type}/{len(self.nodes)}"
        self.nodes.append(node(op_type, inputs, [name], name=name, **attributes))
        return name

    def constant(self, array):
        name = f"{self.name}/constant/{len(self.constants)}"
        self.constants[name] = np.float32(array) if isinstance(array, float) else array
        return name

    def fed(self, array):
        name = f"{self.name}/input/{len(self.feeds)}"
        self.feeds[name] = array
        return name

    def floats(self, *shape):
        return self.fed(random(*shape, seed=len(self.feeds)))

    def codes(self, *shape):
        return self.fed(random(*shape, dtype=np.uint8, seed=len(self.feeds)))

    def reals(self, codes, scale=0.02, zero=120):
        return self.DequantizeLinear(codes, scale, np.uint8(zero))

    def coded(self, reals, scale=0.02, zero=120):
        return self.QuantizeLinear(reals, scale, np.uint8(zero))

    def weights(self, *shape, dtype=np.uint8, scale=0.002):
        return self.DequantizeLinear(
            random(*shape, dtype=dtype), scale, dtype(125 * (dtype is np.uint8))
        )


@dataclass
class Outcome:
    name: str
    placements: list
    results: list
    expected: list

    @property
    def regions(self):
        return len({x.region for x in self.placements if x.library})

    @property
    def ours(self):
        """The operators that the library did not get."""
        return [x.operator for x in self.placements if not x.library]

    @property
    def reasons(self):
        return " ".join(x.declines["acl"] for x in self.placements if not x.library)

    def check(self):
        """The library rounds in fixed point, so a code that it computes may be the next one."""
        for result, wanted in zip(self.results, self.expected, strict=True):
            if wanted.dtype == np.uint8 and self.regions:
                assert (result.dtype, result.shape) == (wanted.dtype, wanted.shape)
                np.testing.assert_allclose(
                    result.astype(int), wanted, rtol=0, atol=1, err_msg=self.name
                )
            else:
                try:
                    assert_matches([result], [wanted])
                except AssertionError as error:
                    error.add_note(self.name)
                    raise


def joined(builders):
    """One model of each builder's net, its feeds, and the names of its outputs."""
    nodes, feeds, constants, outputs = [], {}, {}, []
    for name, build in builders.items():
        results = build(net := Net(name))
        outputs += [results] if isinstance(results, str) else results
        nodes, feeds, constants = nodes + net.nodes, feeds | net.feeds, constants | net.constants
    return make_model(nodes, feeds, outputs, constants, opset=22), feeds, outputs


def outcomes(builders, target=ACL, oracle=onnx_runtime):
    model, feeds, outputs = joined(builders)
    compiled = compile_model(model, tk.Target(target))
    runnable = emulate_if_foreign(Model(compiled.package))
    # The first run packs the weights, and must leave nothing of its inputs behind.
    runnable.run({name: np.flip(array) for name, array in feeds.items()})
    results, expected = runnable.run(feeds), oracle(model, feeds)

    def outcome(prefix):
        own = [number for number, name in enumerate(outputs) if name.startswith(prefix)]
        placements = [
            x for x in compiled.placements if any(f"'{prefix}" in name for name in x.nodes)
        ]
        return Outcome(prefix, placements, [results[n] for n in own], [expected[n] for n in own])

    return {name: outcome(f"{name}/") for name in builders}
