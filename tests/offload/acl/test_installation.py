"""Finding the library, and building the shim once."""

import shutil

import pytest

import tensorkiln as tk
from tensorkiln.base.files import cache_folder
from tensorkiln.offload.acl import installation
from tensorkiln.offload.acl.installation import ROOT_VARIABLE, find_installation
from tensorkiln.offload.acl.shim import shim_for
from tests.offload.acl.nets import ACL
from tests.support.models import Fed, random, single_node
from tests.support.tools import needs_acl

pytestmark = pytest.mark.usefixtures("fresh_backends")

MODEL, _ = single_node("Neg", Fed(random(4)))
AARCH64, X86_64 = 183, 62


def install(prefix, release="v20.08", machine=AARCH64, headers=True):
    """As much of a library as is read to identify it."""
    (prefix / "lib").mkdir()
    header = b"\x7fELF\x02\x01".ljust(18, b"\0") + machine.to_bytes(2, "little")
    text = f"arm_compute_version={release} Build options".encode()
    (prefix / "lib/libarm_compute.so").write_bytes(header.ljust(64, b"\0") + text)
    if headers:
        (prefix / "include/arm_compute/runtime").mkdir(parents=True)


@pytest.fixture
def prefix(tmp_path, monkeypatch):
    monkeypatch.setenv(ROOT_VARIABLE, str(tmp_path))
    return tmp_path


def test_the_wrong_architecture():
    with pytest.raises(tk.TensorkilnError, match=r"is for aarch64.*x86_64.*libarm-compute-dev"):
        tk.compile(MODEL, "llvm -mtriple=x86_64-linux-gnu -mcpu=haswell -libs=acl")


def test_no_library(tmp_path, monkeypatch):
    monkeypatch.delenv(ROOT_VARIABLE, raising=False)
    monkeypatch.setattr(installation, "SYSTEM_PREFIXES", (tmp_path,))
    with pytest.raises(tk.TensorkilnError, match=r"-libs=acl: .* is not in .*libarm-compute-dev"):
        tk.compile(MODEL, ACL)


@pytest.mark.parametrize(
    ("flaw", "message"),
    [
        ({"machine": X86_64}, "not a readable library for aarch64"),
        ({"headers": False}, "has no headers"),
        ({"release": "unknown"}, "does not say which release"),
        ({"release": "v19.11"}, "older than release 20.08"),
    ],
)
def test_an_unusable_library(prefix, flaw, message):
    install(prefix, **flaw)
    with pytest.raises(tk.TensorkilnError, match=f"{message}.*libarm-compute-dev"):
        tk.compile(MODEL, ACL)


@pytest.mark.parametrize(("release", "version"), [("v20.11", (20, 11)), ("v52.3.0", (52, 3))])
def test_the_release_is_read_from_the_library(prefix, release, version):
    install(prefix, release)
    assert find_installation().version == version


def test_no_compiler(prefix, monkeypatch):
    install(prefix)
    monkeypatch.setenv("PATH", str(prefix))
    with pytest.raises(tk.TensorkilnError, match=r"C\+\+ compiler.*apt-get install g\+\+"):
        tk.compile(MODEL, ACL)


@needs_acl
def test_headers_that_do_not_build(prefix):
    install(prefix)
    with pytest.raises(tk.TensorkilnError, match=r"(?s)shim does not build.*NEArithmeticAddition"):
        tk.compile(MODEL, ACL)


@needs_acl
def test_the_shim_is_cached_and_a_damaged_copy_is_not_used(tmp_path, monkeypatch):
    found = find_installation()
    shim = shim_for(found)
    shutil.copytree(cache_folder() / "shims", tmp_path / "shims")
    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shim_for(found) == shim

    for entry in (tmp_path / "shims").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    with pytest.raises(tk.TensorkilnError, match=r"C\+\+ compiler"):
        shim_for(found)
