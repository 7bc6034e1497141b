import numpy as np
import pytest

from tensorkiln.base.errors import InputError
from tensorkiln.base.npz import read_npz, write_npz

NAMES = ["file", "allow_pickle", "/layer.0/Add:0", "a", "a.npy", "../输入 'x'"]


def test_any_name_comes_back(tmp_path):
    write_npz(tmp_path / "x", {name: np.array(number) for number, name in enumerate(NAMES)})
    assert read_npz(tmp_path / "x") == {name: number for number, name in enumerate(NAMES)}
    with np.load(tmp_path / "x") as archive:
        assert archive["/layer.0/Add:0"] == 2


def test_pickled_objects_are_never_loaded(tmp_path):
    np.savez(tmp_path / "x.npz", a=np.array([{}], object))
    with pytest.raises(InputError, match="numeric arrays"):
        read_npz(tmp_path / "x.npz")


def test_a_truncated_file_is_refused(tmp_path):
    np.savez_compressed(tmp_path / "x.npz", a=np.arange(100))
    (tmp_path / "x.npz").write_bytes((tmp_path / "x.npz").read_bytes()[:-30])
    with pytest.raises(InputError, match=r"not an \.npz file"):
        read_npz(tmp_path / "x.npz")
