"""Back ends are found through entry points, and one that cannot serve is an error."""

from pathlib import Path

import numpy as np
import pytest

import tensorkiln as tk
from tensorkiln.offload import registry
from tensorkiln.runtime import shared_libraries
from tests.offload.libraries import DNNL, algorithms, checked, declines, needs_dnnl
from tests.support.models import Fed, make_model, node, random, reference, single_node
from tests.support.tools import CORTEX_A72

EXAMPLE = Path(__file__).with_name("example")
MODEL, FEEDS = single_node("MatMul", Fed(random(2, 3)), random(3, 4))


def test_the_example_adds_a_library_through_its_entry_point(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    nodes = [node("Tanh", "x", "a"), node("Erf", "a", "b"), node("Neg", "b", "y")]
    feeds = {"x": random(3, 7)}
    compiled = checked(make_model(nodes, feeds), feeds, "llvm -libs=libm")
    assert algorithms(compiled) == ["libm", "libm", "generic"]

    wide = single_node("Tanh", Fed(random(5, dtype=np.float64)))
    compiled = checked(*wide, "llvm -libs=libm", reference)
    assert declines(compiled, "libm") == {"tanh": "tanhf: it takes float32, not float64"}


def test_the_manual_shows_the_example_as_it_is():
    manual = (EXAMPLE.parents[2] / "docs" / "offload.md").read_text()
    assert (EXAMPLE / "tensorkiln_libm.py").read_text() in manual


def refusal(target):
    with pytest.raises(tk.TensorkilnError) as caught:
        tk.compile(MODEL, target)
    return str(caught.value)


def test_an_unknown_library():
    message = refusal("llvm -libs=dnl")
    assert "'dnl' is unknown" in message and "Install" in message and "dnnl" in message


def test_a_library_for_another_architecture():
    message = refusal(f"{CORTEX_A72} -libs=dnnl")
    assert "the target is aarch64" in message and "install Arm Compute Library" in message


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("absent_module:Absent", "cannot load absent_module:Absent"),
        ("fractions:Fraction", "is not a tensorkiln.offload.Backend class"),
    ],
)
def test_a_broken_entry_point(install, value, message):
    install("broken", broken=value)
    assert message in refusal("llvm -libs=broken")


def test_a_library_cannot_have_the_name_of_an_algorithm(install, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLE)
    install("namesake", gemm="tensorkiln_libm:Libm")
    assert "has an algorithm of that name" in refusal("llvm -libs=gemm")


def test_two_packages_with_one_name(install):
    install("first", twin="first:Twin")
    install("second", twin="second:Twin")
    assert "first:Twin or second:Twin. Uninstall one" in refusal("llvm -libs=twin")


@needs_dnnl
def test_a_missing_extra_is_named_on_compiling_and_on_loading(tmp_path, monkeypatch):
    tk.compile(MODEL, DNNL).save(tmp_path / "model.tkm")
    architecture_of = shared_libraries.architecture_of
    monkeypatch.setattr(  # That is None for a file that is not there.
        shared_libraries,
        "architecture_of",
        lambda path: None if "dnnl" in path.name else architecture_of(path),
    )
    registry.backend_for.cache_clear()
    assert "pip install 'tensorkiln[dnnl]'" in refusal(DNNL)
    with pytest.raises(tk.TensorkilnError, match=r"pip install 'tensorkiln\[dnnl\]'"):
        tk.load(tmp_path / "model.tkm")
