import os
import signal
import stat

import pytest

from tensorkiln.base import files
from tensorkiln.base.files import atomic_write
from tests.runtime.scenarios import in_child


def test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt), atomic_write(path) as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_the_umask_is_honoured(tmp_path):
    previous = os.umask(0o027)
    try:
        with atomic_write(tmp_path / "file", durable=True) as file:
            file.write(b"new")
    finally:
        os.umask(previous)
    assert stat.S_IMODE((tmp_path / "file").stat().st_mode) == 0o640


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to("file")
    with atomic_write(tmp_path / "link") as file:
        file.write(b"new")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "file").read_bytes() == b"new"


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    with atomic_write(tmp_path / "pipe") as file:
        file.write(b"new")
    assert os.read(reader, 10) == b"new"
    os.close(reader)


def test_a_process_that_is_killed_leaves_the_old_file_and_nothing_else(tmp_path):
    def die_writing():
        with atomic_write(path) as file:
            file.write(bytes(100_000))
            os.kill(os.getpid(), signal.SIGKILL)

    path = tmp_path / "file"
    path.write_bytes(b"old")
    assert in_child(die_writing) == -signal.SIGKILL
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_a_file_system_without_nameless_files_serves_too(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_nameless_file", lambda _: None)
    test_a_failure_leaves_the_old_file_and_nothing_else(tmp_path)
    with atomic_write(tmp_path / "file") as file:
        file.write(b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]
