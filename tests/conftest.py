import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
# A whole cached package would hide the compiler from the tests. Those of that cache turn it on.
os.environ["TENSORKILN_PACKAGE_CACHE_MIB"] = "0"
pytest_plugins = ["tests.support.bare_cuda", "tests.support.commands", "tests.support.targets"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the tests marked `full`")
    parser.addoption(
        "--conformance",
        action="store_true",
        help="run all of ONNX's node cases, not a sample, and the tests marked `gate`",
    )
    parser.addoption("--no-skips", action="store_true", help="fail each test that would skip")
    parser.addoption(
        "--seeds", type=seed_range, metavar="FIRST:END", help="the random graphs to run"
    )


def seed_range(text):
    return range(*map(int, text.split(":")))


def pytest_configure(config):
    config.addinivalue_line("markers", "full: slow, and run only with --full")
    config.addinivalue_line("markers", "gate: run only with --conformance, --target or --full")
    config.addinivalue_line("markers", "conformance: ONNX's node cases; all with --conformance")


def pytest_collection_modifyitems(config, items):
    tiers = {"full": ["full"], "gate": ["conformance", "target", "full"]}
    for mark, options in tiers.items():
        if not any(map(config.getoption, options)):
            config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker(mark)])
            items[:] = [item for item in items if not item.get_closest_marker(mark)]


def _fail_if_skipped(report, config):
    if report.skipped and config.getoption("no_skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item):
    return _fail_if_skipped((yield), item.config)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report(collector):
    return _fail_if_skipped((yield), collector.config)


@pytest.fixture(scope="session", autouse=True)
def private_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TENSORKILN_CACHE_DIR", str(tmp_path_factory.mktemp("kernels")))
        yield
