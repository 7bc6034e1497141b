"""The padding rule follows the library's release, and the shim does not trust it."""

from dataclasses import replace

import pytest

import tensorkiln as tk
from tensorkiln.offload.acl import backend
from tensorkiln.offload.acl.installation import find_installation
from tensorkiln.offload.acl.shim import shim_for
from tensorkiln.offload.matching import claim_nodes
from tensorkiln.pipeline import optimise
from tests.offload.acl.nets import ACL, joined, outcomes
from tests.support.models import import_model, random
from tests.support.tools import needs_acl

pytestmark = needs_acl

ODD = {
    "pooling": lambda n: n.GlobalAveragePool(n.floats(1, 1001, 13, 13)),
    "input": lambda n: n.MatMul(n.floats(2, 7), random(7, 8)),
    "result": lambda n: n.MatMul(n.floats(2, 8), random(8, 1)),
    "add": lambda n: n.Add(n.floats(3, 5), n.floats(3, 5)),
}


@pytest.fixture
def claim_release(monkeypatch, fresh_backends):
    """The library, and so the shim, stay those of 20.08."""
    real = find_installation()
    assert real.version == (20, 8)

    def claim(version):
        monkeypatch.setattr(backend, "find_installation", lambda: replace(real, version=version))
        monkeypatch.setattr(backend, "shim_for", lambda _: shim_for(real))

    return claim


@pytest.mark.parametrize(
    ("version", "library"), [((20, 8), None), ((20, 11), "acl"), ((21, 2), "acl")]
)
def test_a_newer_release_gets_odd_sizes(claim_release, version, library):
    claim_release(version)
    graph = optimise(import_model(joined(ODD)[0]))
    claims = claim_nodes(graph, {"acl": backend.ArmComputeLibrary(tk.Target(ACL))})
    assert [claims.of[x].library if x in claims.of else None for x in graph.nodes] == [library] * 5


def test_the_shim_fails_rather_than_corrupt(claim_release):
    def classifier(n):
        return n.GlobalAveragePool(n.Conv(n.floats(1, 4, 13, 13), random(1001, 4, 1, 1)))

    claim_release((20, 11))
    message = r"average_pool from \[1, 13, 13, 1001\] to .* asks for padding"
    with pytest.raises(tk.TensorkilnError, match=message):
        outcomes({"classifier": classifier})


def test_the_shim_refuses_a_bias_that_would_wrap():
    def dense(n):
        return n.coded(n.Gemm(n.reals(n.codes(1, 16)), n.weights(16, 16), random(16) * 1e6))

    with pytest.raises(tk.TensorkilnError, match=r"dense from .* could overflow int32"):
        outcomes({"dense": dense})
