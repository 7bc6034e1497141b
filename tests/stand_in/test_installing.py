"""`install()` and the script runner. Each changes its process for good, so has one of its own."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from tensorkiln.base.interpreter import python_environment
from tests.stand_in.models import ADD, STRINGS

INSTALL = "import tensorkiln.onnxruntime as ours; ours.install()\n"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "add.onnx").write_bytes(ADD)
    (tmp_path / "strings.onnx").write_bytes(STRINGS)

    def run(*arguments, status=0, **variables):
        environment = python_environment() | {"ORT_DISABLE_TELEMETRY": "1", **variables}
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return done

    return run


def test_installing_loads_no_compiler_and_nothing_of_the_real_one(python):
    code = """
        import sys, importlib.util
        import onnxruntime
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument, NoSuchFile
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
        ours.install()
        assert onnxruntime is ours and InferenceSession is ours.InferenceSession
        assert importlib.util.find_spec("onnxruntime")
        assert not {"onnx", "google.protobuf", "llvmlite"} & sys.modules.keys()
        assert "onnxruntime_pybind11_state" not in open("/proc/self/maps").read()
    """
    assert not python("-c", INSTALL + textwrap.dedent(code)).stderr


def test_a_script_gets_its_arguments_its_folder_and_its_status(python, tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "neighbour.py").write_text("import onnxruntime")
    (tmp_path / "app" / "main.py").write_text(
        "import sys, neighbour\n"
        "print(__name__, neighbour.onnxruntime.__name__, *sys.argv)\n"
        "sys.exit(5)"
    )
    done = python("-m", "tensorkiln.onnxruntime", "app/main.py", "--help", "-m", status=5)
    assert done.stdout == "__main__ tensorkiln.onnxruntime app/main.py --help -m\n"


@pytest.mark.gate
def test_a_module_can_be_run_and_bad_usage_is_reported(python, tmp_path):
    (tmp_path / "tool.py").write_text(
        "import sys, onnxruntime as o; print(o.__name__, sys.argv[1])"
    )
    done = python("-m", "tensorkiln.onnxruntime", "-m", "tool", "-x")
    assert done.stdout == "tensorkiln.onnxruntime -x\n"
    for arguments, word in {(): "Usage", ("absent.py",): "absent", ("-m", "a.b"): "a.b"}.items():
        message = python("-m", "tensorkiln.onnxruntime", *arguments, status=2).stderr
        assert word in message and "Traceback" not in message


@pytest.mark.gate
def test_children_that_start_afresh_get_the_stand_in(python, tmp_path):
    code = """
        import multiprocessing, onnxruntime
        def name():
            return onnxruntime.__name__
        if __name__ == "__main__":
            for method in ("spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(name))
    """
    (tmp_path / "parent.py").write_text(textwrap.dedent(code))
    done = python("-m", "tensorkiln.onnxruntime", "parent.py")
    assert done.stdout.split() == ["tensorkiln.onnxruntime"] * 2


@pytest.mark.gate
def test_the_real_tools_import_and_the_real_engine_takes_refused_models(python):
    code = """
        import onnxruntime, onnxruntime.transformers.fusion_options
        from onnxruntime import quantization
        from onnxruntime.quantization import QuantType
        from onnxruntime.capi._pybind_state import quantize_matmul_4bits
        from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
        assert quantization.QuantType is QuantType and onnxruntime is ours
        session = onnxruntime.InferenceSession("strings.onnx")
        try:
            session.run(None, {"x": [[1]]})
        except InvalidArgument:
            print(*session.run(None, {"x": [2, 1]})[0])
    """
    code = INSTALL + textwrap.dedent(code)
    done = python("-c", code, TENSORKILN_FALLBACK="onnxruntime")
    assert done.stdout == "b a\n" and "LabelEncoder" in done.stderr
    late = python("-c", f"import onnxruntime\n{code}", TENSORKILN_FALLBACK="onnxruntime")
    assert late.stdout == "b a\n" and "imported before" in late.stderr


@pytest.mark.gate
def test_the_real_one_need_not_be_installed(python, tmp_path):
    """The environment is linked to package by package, but for ONNX Runtime."""
    (packages := tmp_path / "packages").mkdir()
    folders = [x for x in sys.path if x.endswith("site-packages")]
    for entry in (x for folder in folders for x in Path(folder).iterdir()):
        if not entry.name.startswith("onnxruntime") and not (packages / entry.name).exists():
            (packages / entry.name).symlink_to(entry)
    kept = [x for x in python_environment()["PYTHONPATH"].split(":") if x not in folders]
    code = """
        import onnxruntime, pytest
        from onnxruntime.capi.onnxruntime_pybind11_state import NotImplemented
        print(onnxruntime.InferenceSession("add.onnx").run(None, {"x": [[1, 2]], "z": [[3, 4]]})[0])
        pytest.raises(ImportError, __import__, "onnxruntime.quantization")
        pytest.raises(NotImplemented, onnxruntime.InferenceSession, "strings.onnx").match("install")
    """
    variables = {
        "PYTHONPATH": ":".join([*kept, str(packages)]),
        "TENSORKILN_FALLBACK": "onnxruntime",
    }
    assert python("-S", "-c", INSTALL + textwrap.dedent(code), **variables).stdout == "[[4. 6.]]\n"
