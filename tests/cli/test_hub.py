import os
import shutil

import huggingface_hub
import onnx
import pytest
from huggingface_hub import errors

from tensorkiln.base.errors import ModelError
from tensorkiln.hub import local_path
from tests.cli.models import WEIGHT, dense_model


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """A folder that stands in for the repository owner/repo."""
    remote = tmp_path / "remote"
    (remote / "onnx").mkdir(parents=True)

    def download(repo_id, filename, local_dir):
        assert (repo_id, os.environ["HF_HUB_DISABLE_TELEMETRY"]) == ("owner/repo", "1")
        if not (remote / filename).exists():
            raise errors.EntryNotFoundError("404")
        if local_dir is None:
            return str(remote / filename)
        (local_dir / filename).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote / filename, local_dir / filename)

    monkeypatch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return remote


def test_a_whole_model_stays_in_the_hubs_cache(repository):
    onnx.save(dense_model(), repository / "onnx/model.onnx")
    assert local_path("hf://owner/repo/onnx/model.onnx") == repository / "onnx/model.onnx"


def test_external_data_is_fetched_beside_its_model(repository):
    external = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(dense_model(), repository / "onnx/model.onnx", **external)
    path = local_path("hf://owner/repo/onnx/model.onnx")
    shutil.rmtree(repository)
    assert onnx.load(path).graph.initializer[0].raw_data == WEIGHT.tobytes()


def test_external_data_outside_the_models_folder_is_not_fetched(repository):
    model = dense_model()
    onnx.external_data_helper.set_external_data(model.graph.initializer[0], "../weights.bin")
    (repository / "onnx/model.onnx").write_bytes(model.SerializeToString())
    assert local_path("hf://owner/repo/onnx/model.onnx") == repository / "onnx/model.onnx"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://owner/repo", "Expected hf://OWNER/REPO/FILE"),
        ("hf://owner/repo/../model.onnx", "Expected hf://OWNER/REPO/FILE"),
        ("hf://owner/repo/absent.onnx", "absent.onnx: the repository has no such file"),
    ],
)
def test_refusals(repository, source, message):
    with pytest.raises(ModelError, match=message):
        local_path(source)
