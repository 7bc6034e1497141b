"""Model files, the tensors in them, and the files beside them."""

import mmap

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from tensorkiln.base.dtypes import DTYPES
from tensorkiln.base.errors import ModelError, UnsupportedError
from tests.support.models import Fed, import_model, ints, make_model, node, random, single_node


def returning(tensor):
    """A model whose output is its initialiser `w`."""
    model = make_model([node("Identity", "w", "y")], {})
    dense = isinstance(tensor, TensorProto)
    (model.graph.initializer if dense else model.graph.sparse_initializer).append(tensor)
    return model


def stored_in(source):
    return import_model(source).outputs[0].data


def save_external(path, dims, **fields):
    tensor = TensorProto(
        name="w", data_type=TensorProto.FLOAT, dims=dims, data_location=TensorProto.EXTERNAL
    )
    for key, value in fields.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(returning(tensor).SerializeToString())
    return path


def is_mapped(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, memoryview) and isinstance(array.obj, mmap.mmap)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (None, "cannot read .*No such file"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        (b"<!DOCTYPE html><html></html>", "not an ONNX model"),
        (bytes(100), "not an ONNX model"),
        (b"\x08\x07", "it has no graph"),
    ],
)
def test_files_that_are_not_models(tmp_path, contents, message):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(ModelError, match=message) as caught:
        import_model(path)
    assert "model.onnx" in str(caught.value)


def test_every_truncation_is_refused():
    data = single_node("Add", Fed(random(3)), random(3))[0].SerializeToString()
    for length in range(len(data)):
        with pytest.raises(ModelError):
            import_model(data[:length])


def test_damage_gives_a_graph_or_a_model_error():
    model, _ = single_node("Conv", Fed(random(1, 1, 3), ("n", 1, 3)), random(1, 1, 2), pads=[1, 1])
    data, rng, refused = model.SerializeToString(), np.random.default_rng(0), 0
    for position in list(range(len(data))) * 4:
        try:
            import_model(data[:position] + rng.bytes(1) + data[position + 1 :])
        except ModelError:
            refused += 1
    assert refused > len(data)


@pytest.mark.parametrize("dtype", [t for t in DTYPES.values() if not t.is_narrow], ids=str)
def test_raw_and_typed_data(dtype):
    """The narrow types need later opsets, and are with the tests of their casts."""
    array = random(2, 3, dtype=dtype.numpy)
    raw = numpy_helper.from_array(array, "w")
    for tensor in (raw, helper.make_tensor("w", raw.data_type, array.shape, array)):
        for source in (returning(tensor), returning(tensor).SerializeToString()):
            np.testing.assert_array_equal(stored_in(source), array, strict=True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, r"it has 8 bytes, but float32\[3\] needs 12"),
        ({"dims": [3], "float_data": [1, 2]}, "it has 2 elements"),
        ({"dims": [-1, -1], "float_data": [1]}, "negative dimension"),
        ({"dims": [0, 1 << 62]}, "past the limit"),
        ({"dims": [1] * 100, "float_data": [1]}, "rank 100 is past the limit"),
        ({"data_type": 99}, "99 is not an ONNX element type"),
        ({"data_type": TensorProto.STRING}, "string is not supported"),
    ],
)
def test_data_that_does_not_match_its_type(fields, message):
    tensor = TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT, **fields})
    with pytest.raises(ModelError, match=f"initialiser 'w': .*{message}"):
        import_model(returning(tensor))


def sparse(indices, dims=(2, 3)):
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    return returning(helper.make_sparse_tensor(values, numpy_helper.from_array(indices), dims))


@pytest.mark.parametrize("indices", [ints(1, 5), ints(0, 1, 1, 2).reshape(2, 2)])
def test_sparse_initialisers(indices):
    assert stored_in(sparse(indices)).tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize("indices", [ints(1, 6), ints(-1, 0), ints(1), np.float32([0, 1])])
def test_bad_sparse_indices(indices):
    with pytest.raises(ModelError, match=r"initialiser 'w': .*(index|indices)"):
        import_model(sparse(indices))


def test_a_sparse_shape_is_limited():
    with pytest.raises(UnsupportedError, match="past the limit"):
        import_model(sparse(ints(0, 1), (1 << 30, 1 << 30)))


def test_weights_in_a_large_model_file_are_mapped(tmp_path):
    array = random(600, 600)
    path = tmp_path / "model.onnx"
    path.write_bytes(returning(numpy_helper.from_array(array, "w")).SerializeToString())
    assert is_mapped(stored_in(path))
    np.testing.assert_array_equal(stored_in(path), array)


@pytest.mark.gate
def test_external_data_over_two_gigabytes_is_mapped(tmp_path):
    count = (1 << 29) + 8
    with (tmp_path / "weights").open("wb") as file:  # A hole, which takes no space.
        file.seek(3 + 4 * (count - 1))
        file.write(np.float32(42).tobytes())
    data = stored_in(save_external(tmp_path / "m.onnx", [count], location="weights", offset=3))
    assert is_mapped(data)
    assert (data[0], data[-1]) == (0, 42)


def test_links_of_the_hugging_face_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    save_external(blobs / "1a", [2], location="model.data")
    (blobs / "2b").write_bytes(np.float32([1, 2]).tobytes())
    snapshot.mkdir()
    (snapshot / "model.onnx").symlink_to("../blobs/1a")
    (snapshot / "model.data").symlink_to("../blobs/2b")
    assert stored_in(snapshot / "model.onnx").tolist() == [1, 2]


@pytest.mark.parametrize("location", ["../other", "sub/../../other", "link", "{root}/other"])
def test_external_data_stays_in_the_folder(tmp_path, location):
    (tmp_path / "other").write_bytes(bytes(8))
    path = save_external(tmp_path / "model/m.onnx", [2], location=location.format(root=tmp_path))
    (tmp_path / "model/link").symlink_to(tmp_path / "other")
    with pytest.raises(ModelError, match="outside the model's folder"):
        import_model(path)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"location": "absent"}, "No such file"),
        ({"location": "."}, "not a regular file"),
        ({"location": "a\0b"}, "cannot find"),
        ({"location": "data", "offset": 4}, "is truncated"),
        ({"location": "data", "offset": -4}, "offset .* cannot be '-4'"),
        ({"location": "data", "length": 4}, "has 4 bytes, but its shape needs 8"),
        ({"location": "pointer"}, "Git LFS pointer"),
    ],
)
def test_bad_external_data(tmp_path, fields, message):
    (tmp_path / "data").write_bytes(bytes(8))
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ModelError, match=f"initialiser 'w': .*{message}"):
        import_model(save_external(tmp_path / "m.onnx", [2], **fields))


def test_external_data_needs_a_path(tmp_path):
    with pytest.raises(ModelError, match="given as a path"):
        import_model(save_external(tmp_path / "m.onnx", [2], location="data").read_bytes())
