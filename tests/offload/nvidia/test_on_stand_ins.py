import pytest

from tests.support.cuda_stand_in import run_on_stand_in


@pytest.mark.gate
@pytest.mark.parametrize("file", ["test_running.py", "test_tuning.py"])
def test_the_libraries_run_on_their_stand_ins(file, without_a_driver):
    flags = "-n0", "--cuda-stand-in", "--conformance", "--no-skips"
    run_on_stand_in("-m", "pytest", *flags, f"tests/offload/nvidia/{file}")
