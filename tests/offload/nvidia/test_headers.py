"""Compiles what we assume of cuDNN and cuBLASLt against NVIDIA's own headers."""

import re
import subprocess

import pytest

import tensorkiln as tk
from tensorkiln.assemble import kernels
from tensorkiln.from_onnx import compile_model
from tensorkiln.offload.nvidia import cublas_api, cudnn_api
from tests.offload.nvidia.layers import HOPPER, product, residual_network
from tests.offload.nvidia.stand_in_libraries import GXX, needs_headers
from tests.support.tools import needs_nvrtc

pytestmark = [needs_headers, needs_nvrtc]

PRELUDE = """
#include <cublasLt.h>
#include <cudnn.h>
#include <cstddef>
#include <type_traits>

// How each C type is passed, by LLVM's names.
struct ptr; struct i32; struct i64;
template <class T> using passed_as = std::conditional_t<std::is_pointer_v<T>, ptr,
  std::conditional_t<std::is_floating_point_v<T>, T,
  std::conditional_t<sizeof(T) == 4, i32, std::conditional_t<sizeof(T) == 8, i64, void>>>>;
template <class...> struct types;
template <class R, class... A> types<passed_as<R>, passed_as<A>...> *signature(R (*)(A...));
"""


def complaints(assertions):
    source = PRELUDE + "".join(f"static_assert({each});\n" for each in assertions)
    command = [*GXX, "-fsyntax-only", "-xc++", "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True).stderr


def has_signature(function, types):
    return f"std::is_same_v<decltype(signature({function})), types<{', '.join(types)}> *>"


def test_each_constant_is_the_headers():
    ours = {f"CUDNN_{name}": x for name, x in vars(cudnn_api).items() if name.isupper()}
    ours |= {name: x for name, x in vars(cublas_api).items() if name.isupper()}
    ours["sizeof(cublasLtMatmulHeuristicResult_t)"] = ours.pop("HEURISTIC_RESULT_BYTES")
    ours["offsetof(cublasLtMatmulHeuristicResult_t, algo)"] = 0
    assert not complaints(f"{name} == {value}" for name, value in ours.items())


def test_each_call_has_the_headers_signature(monkeypatch):
    texts, kernel_ir = [], kernels.kernel_ir
    monkeypatch.setattr(kernels, "kernel_ir", lambda *x: texts.append(kernel_ir(*x)) or texts[-1])
    compile_model(residual_network()[0], tk.Target(HOPPER))
    compile_model(product((2, 5, 12), (2, 12, 7), fed_right=True)[0], tk.Target(HOPPER))

    # LLVM lets a call differ from the declaration, so each is checked.
    uses = re.findall(r"(?:declare|call) (\w+) @((?:cudnn|cublas)\w+)\(([^)]*)\)", "".join(texts))
    found = {
        (name, result, *(x.split()[0] for x in operands.split(",")))
        for result, name, operands in uses
    }
    assert len({name for name, *_ in found}) == 29
    assert not complaints(has_signature(name, types) for name, *types in found)


@pytest.mark.gate
def test_a_wrong_signature_would_be_noticed():
    wrong = has_signature("cudnnBackendSetAttribute", ["i32", "ptr", "i32", "i32", "i32", "ptr"])
    assert "static assertion failed" in complaints([wrong])
