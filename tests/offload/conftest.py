import pytest

from tensorkiln.offload import registry


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a distribution that has these back ends as its entry points."""

    def installed(distribution, **backends):
        folder = tmp_path / "site" / f"{distribution}-1.0.dist-info"
        folder.mkdir(parents=True)
        (folder / "METADATA").write_text(f"Name: {distribution}\nVersion: 1.0\n")
        lines = (f"{name} = {value}\n" for name, value in backends.items())
        (folder / "entry_points.txt").write_text(f"[{registry.LIBRARIES.group}]\n{''.join(lines)}")
        monkeypatch.syspath_prepend(folder.parent)

    registry.backend_for.cache_clear()
    yield installed
    registry.backend_for.cache_clear()
