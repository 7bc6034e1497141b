// Stands in for cuBLASLt's cublasLtMatmul, as NVIDIA's manual and header define it.
#include <cublasLt.h>

#include <map>
#include <optional>
#include <string>

#include "device.h"

namespace {

// Attributes by name. Only those that a descriptor starts with can be set, and at their own size.
struct Attributes {
  std::map<int, std::string> values;

  template <class T>
  void start(int name, T value) {
    values[name].assign(reinterpret_cast<char *>(&value), sizeof value);
  }

  template <class T>
  T get(int name) const {
    T value;
    std::memcpy(&value, values.at(name).data(), sizeof value);
    return value;
  }
};

struct Multiplication : Attributes {
  cublasComputeType_t compute;
};

struct Matrices : Attributes {
  cudaDataType type;
  int64_t rows, columns, leading;

  int batches() const { return get<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT); }

  // The order is column-major, which is the default.
  int64_t at(int64_t batch, int64_t row, int64_t column) const {
    int64_t stride = get<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET);
    return batch * stride + column * leading + row;
  }

  Element element() const {
    return type == CUDA_R_32F   ? Element::float32
           : type == CUDA_R_16F ? Element::float16
                                : Element::bfloat16;
  }

  Elements in(const void *address) const {
    return Elements(address, element(), at(batches() - 1, rows - 1, columns - 1) + 1);
  }
};

// What the heuristic hides in a cublasLtMatmulAlgo_t: the most that the preference allows.
struct Algorithm {
  uint64_t mark, workspace;
  uint32_t alignments[4], sums_in_result_type;
};
constexpr uint64_t kMark = 0x616c676f;

template <class Own, class Handle>
Own &as(Handle handle) {
  return *reinterpret_cast<Own *>(handle);
}

template <class Own, class Handle>
Own &create(Handle *handle) {
  ++standInDescriptors;
  return as<Own>(*handle = reinterpret_cast<Handle>(new Own));
}

template <class Own, class Handle>
cublasStatus_t destroy(Handle handle) {
  --standInDescriptors;
  delete &as<Own>(handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t set(Attributes &attributes, int name, const void *value, size_t bytes) {
  auto found = attributes.values.find(name);
  if (found == attributes.values.end() || found->second.size() != bytes)
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "an attribute is unknown, or has another size");
  found->second.assign(static_cast<const char *>(value), bytes);
  return CUBLAS_STATUS_SUCCESS;
}

bool transposes(const Multiplication &m, int name) { return m.get<int32_t>(name) == CUBLAS_OP_T; }

bool has_bias(const Multiplication &m) {
  return m.get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE) == CUBLASLT_EPILOGUE_BIAS;
}

const char *why_unsupported(const Multiplication &m, const Matrices &a, const Matrices &b,
                            const Matrices &c, const Matrices &d) {
  bool flips_a = transposes(m, CUBLASLT_MATMUL_DESC_TRANSA);
  bool flips_b = transposes(m, CUBLASLT_MATMUL_DESC_TRANSB);
  if (a.type != b.type || c.type != d.type || (d.type != a.type && d.type != CUDA_R_32F))
    return "the types are in no row of the manual's table";
  if (m.compute != CUBLAS_COMPUTE_32F &&
      (m.compute != CUBLAS_COMPUTE_32F_FAST_TF32 || a.type != CUDA_R_32F))
    return "the compute type does not go with the operands' type";
  if ((flips_a ? a.columns : a.rows) != d.rows || (flips_b ? b.rows : b.columns) != d.columns ||
      (flips_a ? a.rows : a.columns) != (flips_b ? b.columns : b.rows) || c.rows != d.rows ||
      c.columns != d.columns)
    return "the shapes do not agree";
  for (const Matrices *each : {&a, &b, &c, &d}) {
    if (each->batches() != d.batches()) return "the batch counts differ";
    if (each->leading < each->rows) return "a leading dimension is less than the rows";
  }
  if (has_bias(m) ? !m.get<void *>(CUBLASLT_MATMUL_DESC_BIAS_POINTER)
                  : m.get<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE) != CUBLASLT_EPILOGUE_DEFAULT)
    return "the epilogue is unknown, or lacks its bias";
  return nullptr;
}

struct Call {
  Multiplication m;
  Matrices a, b, c, d;
  const void *a_at, *b_at, *c_at, *d_at;
  float alpha, beta;
  Algorithm algorithm;
  void *workspace;

  void operator()() const {
    ++standInLayersRun;
    if (algorithm.workspace) use_workspace(workspace, algorithm.workspace);
    Elements x = a.in(a_at), y = b.in(b_at), addend = c.in(c_at), result = d.in(d_at);
    std::optional<Elements> bias;
    if (has_bias(m)) bias.emplace(m.get<void *>(CUBLASLT_MATMUL_DESC_BIAS_POINTER), d.element(), d.rows);
    if (!x || !y || !addend || !result || (bias && !*bias)) return;
    bool flips_a = transposes(m, CUBLASLT_MATMUL_DESC_TRANSA);
    bool flips_b = transposes(m, CUBLASLT_MATMUL_DESC_TRANSB);
    int bits = m.compute == CUBLAS_COMPUTE_32F_FAST_TF32 ? 10 : 23;
    int sum_bits = algorithm.sums_in_result_type && d.type != CUDA_R_32F ? 7 : 23;
    for (int batch = 0; batch < d.batches(); ++batch)
      for (int64_t j = 0; j < d.columns; ++j)
        for (int64_t i = 0; i < d.rows; ++i) {
          float sum = 0;
          for (int64_t k = 0; k < (flips_a ? a.rows : a.columns); ++k) {
            float left = x[flips_a ? a.at(batch, k, i) : a.at(batch, i, k)];
            float right = y[flips_b ? b.at(batch, j, k) : b.at(batch, k, j)];
            sum += with_fraction_bits(left, bits) * with_fraction_bits(right, bits);
            sum = with_fraction_bits(sum, sum_bits);
          }
          sum = alpha * sum + (beta ? beta * addend[c.at(batch, i, j)] : 0);
          result.store(d.at(batch, i, j), bias ? sum + (*bias)[i] : sum);
        }
  }
};

}  // namespace

struct cublasLtContext : TiedToContext {};

cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) {
  if (!current_context()) return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "no context is current");
  ++standInHandles, *handle = new cublasLtContext;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  if (!handle->is_usable()) return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "it is in another context");
  --standInHandles, delete handle;
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t *handle, cublasComputeType_t compute,
                                        cudaDataType_t scale) {
  if (scale != CUDA_R_32F) return refuse(CUBLAS_STATUS_INVALID_VALUE, "scales are float32");
  auto &m = create<Multiplication>(handle);
  m.compute = compute;
  m.start<int32_t>(CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_N);
  m.start<int32_t>(CUBLASLT_MATMUL_DESC_TRANSB, CUBLAS_OP_N);
  m.start<uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_DEFAULT);
  m.start<const void *>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, nullptr);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *handle, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t leading) {
  if (type != CUDA_R_32F && type != CUDA_R_16F && type != CUDA_R_16BF)
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "the element type is unknown");
  auto &x = create<Matrices>(handle);
  x.type = type, x.rows = rows, x.columns = columns, x.leading = leading;
  x.start<int32_t>(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, 1);
  x.start<int64_t>(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, 0);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulPreferenceCreate(cublasLtMatmulPreference_t *handle) {
  auto &preference = create<Attributes>(handle);
  preference.start<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, 0);
  preference.start<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK,
                             CUBLASLT_REDUCTION_SCHEME_MASK);
  for (int number = 0; number < 4; ++number)
    preference.start<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + number, 256);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmulDescDestroy(cublasLtMatmulDesc_t handle) {
  return destroy<Multiplication>(handle);
}

cublasStatus_t cublasLtMatrixLayoutDestroy(cublasLtMatrixLayout_t handle) {
  return destroy<Matrices>(handle);
}

cublasStatus_t cublasLtMatmulPreferenceDestroy(cublasLtMatmulPreference_t handle) {
  return destroy<Attributes>(handle);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t handle,
                                              cublasLtMatmulDescAttributes_t name,
                                              const void *value, size_t bytes) {
  return set(as<Multiplication>(handle), name, value, bytes);
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t handle,
                                                cublasLtMatrixLayoutAttribute_t name,
                                                const void *value, size_t bytes) {
  return set(as<Matrices>(handle), name, value, bytes);
}

cublasStatus_t cublasLtMatmulPreferenceSetAttribute(cublasLtMatmulPreference_t handle,
                                                    cublasLtMatmulPreferenceAttributes_t name,
                                                    const void *value, size_t bytes) {
  return set(as<Attributes>(handle), name, value, bytes);
}

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t m, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t wishes, int most, cublasLtMatmulHeuristicResult_t results[],
    int *count) {
  if (!handle || most < 1) return refuse(CUBLAS_STATUS_INVALID_VALUE, "nothing is asked for");
  if (auto *reason = why_unsupported(as<Multiplication>(m), as<Matrices>(a), as<Matrices>(b),
                                     as<Matrices>(c), as<Matrices>(d)))
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, reason);
  if (!(*count = !std::getenv("STAND_IN_HAS_NO_KERNELS"))) return CUBLAS_STATUS_SUCCESS;
  auto &preference = as<Attributes>(wishes);
  Algorithm algorithm{kMark, preference.get<uint64_t>(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES)};
  for (int number = 0; number < 4; ++number)
    algorithm.alignments[number] =
        preference.get<uint32_t>(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES + number);
  algorithm.sums_in_result_type =
      preference.get<uint32_t>(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK) &
      (CUBLASLT_REDUCTION_SCHEME_INPLACE | CUBLASLT_REDUCTION_SCHEME_OUTPUT_TYPE);
  results[0] = {.workspaceSize = algorithm.workspace, .state = CUBLAS_STATUS_SUCCESS};
  std::memcpy(&results[0].algo, &algorithm, sizeof algorithm);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t m, const void *alpha,
                              const void *a_at, cublasLtMatrixLayout_t a, const void *b_at,
                              cublasLtMatrixLayout_t b, const void *beta, const void *c_at,
                              cublasLtMatrixLayout_t c, void *d_at, cublasLtMatrixLayout_t d,
                              const cublasLtMatmulAlgo_t *chosen, void *workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  Call call{as<Multiplication>(m), as<Matrices>(a), as<Matrices>(b), as<Matrices>(c),
            as<Matrices>(d), a_at, b_at, c_at, d_at, *static_cast<const float *>(alpha),
            *static_cast<const float *>(beta), as<const Algorithm>(chosen), workspace};
  if (!handle->is_usable()) return refuse(CUBLAS_STATUS_NOT_INITIALIZED, "it is in another context");
  if (auto *reason = why_unsupported(call.m, call.a, call.b, call.c, call.d))
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, reason);
  if (call.algorithm.mark != kMark)
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "the algorithm is not the heuristic's");
  if (workspace_bytes < call.algorithm.workspace || !is_aligned(workspace, 256))
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "the workspace is too small, or not aligned");
  const uint32_t *alignment = call.algorithm.alignments;
  for (const void *address : {a_at, b_at, c_at, const_cast<const void *>(d_at)})
    if (!is_aligned(address, *alignment++))
      return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "a matrix is less aligned than was promised");
  if (d_at == a_at || d_at == b_at)
    return refuse(CUBLAS_STATUS_INVALID_VALUE, "only C may be overwritten");
  return enqueue(stream, call) ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}
