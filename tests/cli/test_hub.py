"""`hf://` addresses, through the hub's own library, against a server and a cache of our own."""

import hashlib
import os
import sys
import threading
import types
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import unquote

import numpy as np
import onnx
import pytest
from huggingface_hub import constants

import tensorkiln as tk
from tensorkiln.base.errors import ModelError
from tensorkiln.generation.files import DecoderFiles
from tensorkiln.hub import local_path
from tests.cli.models import INPUT, WEIGHT, dense_model
from tests.support.models import import_model

OLD, NEW = "a" * 40, "b" * 40
ADDRESS = "hf://owner/repo/onnx/model.onnx"


def with_data_in(location):
    model = dense_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], location)
    model.graph.initializer[0].ClearField("raw_data")
    return model.SerializeToString()


class Hub(BaseHTTPRequestHandler):
    """Serves the repository owner/repo. Its weights were doubled between its two commits."""

    def do_HEAD(self):
        self.server.asked.append(self.path)
        repository, _, rest = self.path.removeprefix("/datasets").partition("/resolve/")
        revision, _, name = map(unquote, rest.partition("/"))
        commit = self.server.refs.get(revision, revision)
        files = {
            "whole.onnx": dense_model().SerializeToString(),
            "escaping.onnx": with_data_in("../weights.bin"),
            "onnx/model.onnx": with_data_in("./data/weights.bin"),
            "onnx/data/weights.bin": (WEIGHT * (1 + (commit == NEW))).tobytes(),
            "decoder/onnx/model.onnx": with_data_in("weights.bin"),
            "decoder/onnx/weights.bin": WEIGHT.tobytes(),
            "decoder/onnx/model_q4.onnx": dense_model().SerializeToString(),
            "decoder/config.json": b"{}",
            "decoder/tokenizer.json": b"[]",
            "decoder/model.tkm": b"native code",
        }
        found = {
            "RepoNotFound": repository == "/owner/repo",
            "RevisionNotFound": commit in (OLD, NEW),
            "EntryNotFound": name in files,
        }
        fault = next((code for code, is_found in found.items() if not is_found), "")
        content = b"" if fault else files[name]
        self.send_response(404 if fault else 200)
        if not (fault and self.server.is_mirror):
            self.send_header(*(("X-Error-Code", fault) if fault else ("X-Repo-Commit", commit)))
        self.send_header("ETag", hashlib.sha256(content).hexdigest())
        self.send_header("Content-Length", len(content))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)
            self.server.refs |= self.server.pushed

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.refs, server.pushed, server.asked = {"main": NEW, "v1": OLD, "refs/pr/3": OLD}, {}, []
    server.is_mirror = False
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server
    server.shutdown()
    server.server_close()


def weight_of(source):
    (weight,) = (
        x.data
        for node in import_model(source).nodes
        for x in node.inputs
        if x.rank == 2 and x.data is not None
    )
    return weight


def share(link, cache):
    """Moves a file's blob to the store of all repositories, as the hub does with large files."""
    blob = link.resolve()
    shared = cache / "blobs" / blob.name[:2] / blob.name
    shared.parent.mkdir(parents=True, exist_ok=True)
    blob.rename(shared)
    blob.symlink_to(os.path.relpath(shared, blob.parent))
    return shared


@pytest.mark.parametrize(
    ("repository", "factor"),
    [
        ("owner/repo", 2),
        ("models/owner/repo", 2),
        ("owner/repo@v1", 1),
        ("models/owner/repo@refs/pr/3", 1),
        (f"datasets/owner/repo@{OLD}", 1),
    ],
)
def test_a_model_and_its_data_are_fetched_and_then_found_offline(
    hub, monkeypatch, repository, factor
):
    address = f"hf://{repository}/onnx/model.onnx"
    np.testing.assert_array_equal(weight_of(local_path(address)), WEIGHT * factor)
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_array_equal(weight_of(local_path(address)), WEIGHT * factor)
    assert not hub.asked


def test_a_whole_model_stays_in_the_hubs_cache(hub, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY", raising=False)
    path = local_path("hf://owner/repo/whole.onnx")
    assert path == tmp_path / "hub/models--owner--repo/snapshots" / NEW / "whole.onnx"
    assert os.environ["HF_HUB_DISABLE_TELEMETRY"] == "1"


def test_the_data_is_of_the_models_commit_even_if_the_branch_moves(hub):
    hub.refs["main"], hub.pushed["main"] = OLD, NEW
    np.testing.assert_array_equal(weight_of(local_path(ADDRESS)), WEIGHT)


@pytest.mark.parametrize(
    "shared", [[], ["data/weights.bin"], ["model.onnx"], ["data/weights.bin", "model.onnx"]]
)
def test_blobs_that_repositories_share_are_read(hub, tmp_path, shared):
    path = local_path(ADDRESS)
    for name in shared:
        share(path.parent / name, tmp_path / "hub")
    np.testing.assert_array_equal(weight_of(path), WEIGHT * 2)
    (tmp_path / "mine").mkdir()
    for name in ("model.onnx", "data"):
        (tmp_path / "mine" / name).symlink_to(path.parent / name)
    np.testing.assert_array_equal(weight_of(tmp_path / "mine/model.onnx"), WEIGHT * 2)


def test_a_cached_model_is_run_and_checked(hub, cli, tmp_path):
    share(local_path(ADDRESS).parent / "data/weights.bin", tmp_path / "hub")
    x = np.eye(4, dtype=np.float32)
    np.testing.assert_array_equal(tk.compile(ADDRESS).run({INPUT: x})[0], np.maximum(WEIGHT * 2, 0))
    outcome = cli("run", ADDRESS, "--check", "--input-shapes", f"{INPUT}:[2,4]")
    assert outcome.status == 0 and "ONNX Runtime" in outcome.stdout, outcome.stderr


@pytest.mark.parametrize("way", ["another repository", "the store", "through a blob"])
def test_data_that_is_not_the_repositorys_is_refused(hub, tmp_path, way):
    path, cache = local_path(ADDRESS), tmp_path / "hub"
    link, other = (
        path.parent / "data/weights.bin",
        {
            "another repository": cache / "models--owner--other/blobs/1a",
            "the store": share(path, cache).with_name("neighbour"),
            "through a blob": tmp_path / "token",
        }[way],
    )
    other.parent.mkdir(parents=True, exist_ok=True)
    other.write_bytes(WEIGHT.tobytes())
    link = link.resolve() if way == "through a blob" else link
    link.unlink()
    link.symlink_to(other)
    with pytest.raises(ModelError, match="outside the model's folder"):
        import_model(path)


@pytest.mark.parametrize(
    ("path", "model"),
    [
        ("decoder", ["model.onnx", "weights.bin"]),
        ("decoder/onnx", ["model.onnx", "weights.bin"]),
        ("decoder/onnx/model_q4.onnx", ["model_q4.onnx"]),
    ],
)
def test_only_the_files_that_a_decoder_needs_are_fetched(hub, tmp_path, monkeypatch, path, model):
    def found():
        files = DecoderFiles(f"hf://owner/repo/{path}")
        return [files.model(None, must_compile=False).name, *files.configs, *files.tokenizer]

    assert found() == [model[0], "config.json", "tokenizer.json"]
    fetched = {x.name for x in tmp_path.glob("hub/*/snapshots/**/*") if x.is_file()}
    assert fetched == {*model, "config.json", "tokenizer.json"}
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert found() == [model[0], "config.json", "tokenizer.json"]


def test_a_whole_repository_can_be_a_decoders_folder(hub):
    assert DecoderFiles("hf://owner/repo").model(None, must_compile=False).name == "model.onnx"
    with pytest.raises(ModelError, match="does not exist, or needs a token"):
        tk.Generator("hf://owner/absent")


def test_a_mirror_need_not_say_why_it_lacks_a_file(hub):
    hub.is_mirror = True
    assert list(DecoderFiles("hf://owner/repo/decoder").configs) == ["config.json"]


def test_external_data_outside_the_models_folder_is_not_fetched(hub):
    with pytest.raises(ModelError, match="outside the model's folder"):
        tk.compile("hf://owner/repo/escaping.onnx")
    assert {path.rpartition("/")[2] for path in hub.asked} == {"escaping.onnx"}


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://owner/repo", "Expected hf://OWNER/REPO/FILE"),
        ("hf://owner/repo/../model.onnx", "Expected hf://OWNER/REPO/FILE"),
        ("hf://owner/repo@/model.onnx", "Expected hf://OWNER/REPO/FILE.*revision"),
        ("hf://buckets/owner/repo/model.onnx", "Expected hf://OWNER/REPO/FILE"),
        ("hf://owner/repo/absent.onnx", "absent.onnx: the repository has no such file"),
        ("hf://owner/repo@v9/whole.onnx", "no such branch, tag or commit"),
        ("hf://owner/absent/whole.onnx", "does not exist, or needs a token"),
    ],
)
def test_refusals(hub, source, message):
    with pytest.raises(ModelError, match=message):
        local_path(source)


def test_a_client_too_old_for_addresses_is_reported(monkeypatch):
    """Optimum installs such a one."""
    old = types.ModuleType("huggingface_hub")
    monkeypatch.setitem(sys.modules, "huggingface_hub", old)
    with pytest.raises(tk.TensorkilnError, match=r"needs huggingface_hub 1\.13"):
        tk.compile("hf://owner/repo/model.onnx")
