import pytest

from tensorkiln.offload.coverage import coverage_of
from tensorkiln.offload.registry import backend_for


@pytest.fixture
def fresh_backends():
    """For a test that changes the installation, which a process otherwise looks at once."""
    backend_for.cache_clear()
    coverage_of.cache_clear()
    yield
    backend_for.cache_clear()
    coverage_of.cache_clear()
