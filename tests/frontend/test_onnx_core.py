import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from tensorkiln.base.dtypes import DTYPES
from tensorkiln.frontend.external_data import ExternalData
from tensorkiln.frontend.tensors import ONNX_CODES, read_tensor, tensor_type

MODEL = """
<ir_version: 10, opset_import: ["": 20, "com.microsoft": 1]>
model (float[2, 3] x) => (float[2, 3] y) <float[3] w = {1, 2, 3}> {
    scaled = Mul (x, w)
    gated = com.microsoft.QuickGelu (scaled)
    y = Mish (gated)
}
"""

COMPILE_AND_THEN_IMPORT = """
import pickle, sys
from tensorkiln.base.target import Target
from tensorkiln.from_onnx import compile_model
from tensorkiln.frontend import onnx_core

compile_model(sys.argv[1], Target())
assert not {"onnx", "ml_dtypes"} & set(sys.modules)

import onnx
assert onnx.ModelProto is onnx.onnx_ml_pb2.ModelProto is onnx_core.ModelProto
assert onnx.defs.OpSchema is onnx.onnx_cpp2py_export.defs.OpSchema is onnx_core.defs.OpSchema
model = pickle.loads(pickle.dumps(onnx.load(sys.argv[1])))
onnx.checker.check_model(model, full_check=True)
compile_model(model, Target())
"""


def test_compiling_does_not_import_onnx_which_still_works_afterwards(tmp_path):
    onnx.save(onnx.parser.parse_model(MODEL), path := tmp_path / "model.onnx")
    command = [sys.executable, "-W", "error", "-c", COMPILE_AND_THEN_IMPORT, path]
    finished = subprocess.run(command, capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_each_type_has_the_code_and_the_field_that_onnx_gives_it(dtype):
    assert ONNX_CODES[dtype] == helper.np_dtype_to_tensor_dtype(dtype.numpy)
    expected = np.ones(5).astype(dtype.numpy)
    tensor = helper.make_tensor("ones", ONNX_CODES[dtype], [5], expected)
    found = read_tensor(tensor, ExternalData(None))
    assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("shape", [[], [0, 3, "n", None]])
def test_a_tensor_is_described_as_onnx_describes_it(shape):
    assert tensor_type(7, shape) == helper.make_tensor_type_proto(7, shape)
