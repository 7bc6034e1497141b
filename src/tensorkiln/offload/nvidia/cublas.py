"""Offloads matrix products to cuBLASLt, with a scale, a bias and a residual.

Its matrices are column-major, so it sees each of ours transposed. It therefore multiplies our right
operand by our left one, which gives the transposed result.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorkiln.codegen.llvm.writer import Register, literal
from tensorkiln.graph.pattern import Pattern, anything, op
from tensorkiln.offload.interface import Backend, Code, Match, Region
from tensorkiln.offload.nvidia import cublas_api as api
from tensorkiln.offload.nvidia.layers import (
    CUBLAS_LT,
    OPERAND_ALIGNMENT,
    Epilogue,
    epilogue_of,
    with_epilogue,
)
from tensorkiln.offload.nvidia.matrices import BatchedProduct, StridedMatrices, product_of
from tensorkiln.offload.nvidia.program import NO_KERNEL, NvidiaProgram
from tensorkiln.runtime.manifest import SharedLibrary

_WORKSPACE_BYTES = 32 << 20
"""What NVIDIA recommends from Hopper on. Earlier GPUs want less."""
_MOST_VIEWS = 4
_TYPES = {"float32": api.CUDA_R_32F, "float16": api.CUDA_R_16F, "bfloat16": api.CUDA_R_16BF}
_BYTES = {"i32": 4, "i64": 8, "ptr": 8}
_ERRORS = {
    api.CUBLAS_STATUS_NOT_INITIALIZED: "it could not start, which needs a driver for CUDA 13",
    api.CUBLAS_STATUS_ALLOC_FAILED: "there is no memory",
    api.CUBLAS_STATUS_ARCH_MISMATCH: "it does not support this GPU",
    api.CUBLAS_STATUS_EXECUTION_FAILED: "the GPU did not run its kernel",
    api.CUBLAS_STATUS_NOT_SUPPORTED: "it does not support this layer",
}


def _viewed() -> Pattern:
    chain = anything()
    for _ in range(_MOST_VIEWS):
        chain = op("decode reshape transpose", chain) | anything()
    return chain


class Cublas(Backend):
    device = "cuda"
    merges = False
    patterns = {"matmul": with_epilogue(op("matmul", _viewed(), _viewed()))}  # noqa: RUF012

    def decline(self, match: Match) -> str | None:
        layer = _layer(match)
        return layer if isinstance(layer, str) else None

    def generate(self, region: Region) -> Code:
        layer = _layer(region.matches[0])
        assert not isinstance(layer, str)
        p = NvidiaProgram(region, self.target.cpu, "cublasLt")
        _write(p, *layer, self.target.is_fast)
        return p.code(_WORKSPACE_BYTES, _ERRORS)

    def shared_libraries(self) -> Sequence[SharedLibrary]:
        return (CUBLAS_LT,)


def _layer(match: Match) -> tuple[BatchedProduct, Epilogue] | str:
    anchor = match.named["anchor"]
    if isinstance(epilogue := epilogue_of(match, len(anchor.shape) - 1), str):
        return epilogue
    if epilogue.limit is not None:
        return "its ReLU is not documented to keep NaN"
    if anchor.operands[0].shape[-1] == 1:
        return "it adds nothing up"
    return product if isinstance(product := product_of(anchor), str) else (product, epilogue)


def _write(p: NvidiaProgram, product: BatchedProduct, epilogue: Epilogue, is_fast: bool) -> None:
    a, b, result = product.right, product.left, epilogue.result
    d = StridedMatrices(result, b.rows, a.columns, False, a.columns, b.rows * a.columns)
    is_tf32 = is_fast and a.tensor.dtype == "float32"
    compute = api.CUBLAS_COMPUTE_32F_FAST_TF32 if is_tf32 else api.CUBLAS_COMPUTE_32F
    matmul = _create(p, "MatmulDesc", compute, api.CUDA_R_32F)
    for name, x in ((api.CUBLASLT_MATMUL_DESC_TRANSA, a), (api.CUBLASLT_MATMUL_DESC_TRANSB, b)):
        operation = api.CUBLAS_OP_T if x.is_transposed else api.CUBLAS_OP_N
        _set(p, "MatmulDesc", matmul, name, literal("i32", operation))
    if epilogue.bias:
        with_bias = literal("i32", api.CUBLASLT_EPILOGUE_BIAS)
        _set(p, "MatmulDesc", matmul, api.CUBLASLT_MATMUL_DESC_EPILOGUE, with_bias)
    _point_at_bias(p, matmul, epilogue)  # The choice of algorithm depends on its alignment.
    layouts = [_layout(p, x, product.batches) for x in (a, b, d)]
    layouts.append(layouts[-1])  # The residual lies as the result does.
    algorithm = _choose_algorithm(p, matmul, layouts)
    p.end_function("build")

    _point_at_bias(p, matmul, epilogue)
    tensors = (a.tensor, b.tensor, epilogue.residual or result, result)
    pairs = [(p.address(x), p.load(word)) for x, word in zip(tensors, layouts, strict=True)]
    alpha = p.array("float", [float(np.float32(epilogue.scale))])
    beta = p.array("float", [1.0 if epilogue.residual else 0.0])
    operands = (alpha, *pairs[0], *pairs[1], beta, *pairs[2], *pairs[3])
    workspace = p.workspace, literal("i64", _WORKSPACE_BYTES)
    p.call("Matmul", p.handle, p.load(matmul), *operands, p.at(algorithm), *workspace, p.stream)
    p.end_function("compute")


def _create(p: NvidiaProgram, kind: str, *operands: Register | int) -> int:
    word = p.word_for(f"{kind}Destroy")
    p.call(f"{kind}Create", p.at(word), *operands)
    return word


def _set(p: NvidiaProgram, kind: str, word: int, name: int, value: Register) -> None:
    size = literal("i64", _BYTES[value.element])
    p.call(f"{kind}SetAttribute", p.load(word), name, p.array(value.element, [value]), size)


def _point_at_bias(p: NvidiaProgram, matmul: int, epilogue: Epilogue) -> None:
    if bias := epilogue.bias:
        _set(p, "MatmulDesc", matmul, api.CUBLASLT_MATMUL_DESC_BIAS_POINTER, p.address(bias))


def _layout(p: NvidiaProgram, x: StridedMatrices, batches: int) -> int:
    sizes = (x.rows, x.columns) if x.is_transposed else (x.columns, x.rows)
    numbers = (literal("i64", n) for n in (*sizes, x.pitch))
    word = _create(p, "MatrixLayout", _TYPES[x.tensor.dtype], *numbers)
    if batches > 1:
        for name, value in (
            (api.CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, literal("i32", batches)),
            (api.CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, literal("i64", x.batch_stride)),
        ):
            _set(p, "MatrixLayout", word, name, value)
    return word


def _choose_algorithm(p: NvidiaProgram, matmul: int, layouts: Sequence[int]) -> int:
    """Asks the library's heuristic for its best algorithm, and returns the word where it starts."""
    preference, alignment = _create(p, "MatmulPreference"), literal("i32", OPERAND_ALIGNMENT)
    # The other schemes add up the parts of a split sum in the result's type, which may be 16 bits.
    reduction = literal("i32", api.CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE)
    for name, value in (
        (api.CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, literal("i64", _WORKSPACE_BYTES)),
        (api.CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, reduction),
        (api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, alignment),
        (api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, alignment),
        (api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, alignment),
        (api.CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, alignment),
    ):
        _set(p, "MatmulPreference", preference, name, value)
    found, count = p.reserve(api.HEURISTIC_RESULT_BYTES // 8), p.reserve()
    descriptors = map(p.load, (matmul, *layouts, preference))
    p.call("MatmulAlgoGetHeuristic", p.handle, *descriptors, 1, p.at(found), p.at(count))
    is_empty = p.w.compare("icmp eq", p.load(count, "i32"), literal("i32", 0))
    p.check(p.w.select(is_empty, literal("i32", NO_KERNEL), literal("i32", 0)))
    return found
