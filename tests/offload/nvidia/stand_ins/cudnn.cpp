// Stands in for cuDNN's forward convolution and ReLU. Its best engines are all unfit in some way.
#include <cmath>

#include "cudnn_convolution.h"

struct cudnnContext : TiedToContext {
  cudaStream_t stream = nullptr;
};

struct cudnnActivationStruct {
  cudnnActivationMode_t mode;
  cudnnNanPropagation_t nan;
  double limit;
};

struct cudnnTensorStruct {
  cudnnDataType_t type;
  size_t count;
};

namespace {

struct Engine {
  cudnnBackendHeurMode_t heuristic;
  std::vector<cudnnBackendNumericalNote_t> notes;
  int bits;  // Of a factor, after the point. Too few show that the engine was chosen.
  int64_t workspace = 0;
  bool has_plan = true;
};

constexpr auto kTensorCore = CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
const std::vector<Engine> kEngines = {
    {CUDNN_HEUR_MODE_A, {kTensorCore, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS}, 2},
    {CUDNN_HEUR_MODE_A, {CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION}, 2},
    {CUDNN_HEUR_MODE_A, {CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC}, 2},
    {CUDNN_HEUR_MODE_A, {CUDNN_NUMERICAL_NOTE_FFT}, 2},
    {CUDNN_HEUR_MODE_A, {CUDNN_NUMERICAL_NOTE_WINOGRAD, CUDNN_NUMERICAL_NOTE_WINOGRAD_TILE_4x4}, 2},
    {CUDNN_HEUR_MODE_A, {}, 23, int64_t(1) << 36},
    {CUDNN_HEUR_MODE_A, {}, 23, 0, false},
    {CUDNN_HEUR_MODE_A, {kTensorCore}, 10, 1 << 20},
    {CUDNN_HEUR_MODE_FALLBACK, {CUDNN_NUMERICAL_NOTE_STRICT_NAN_PROP}, 23},
};

Descriptor *own(cudnnBackendDescriptor_t handle) { return static_cast<Descriptor *>(handle); }

template <class T>
cudnnStatus_t create(T **handle, T value = {}) {
  ++standInDescriptors, *handle = new T(value);
  return CUDNN_STATUS_SUCCESS;
}

template <class T>
cudnnStatus_t destroy(T *handle) {
  --standInDescriptors, delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t queued(cudnnHandle_t handle, std::function<void()> work) {
  if (!handle->is_usable()) return refuse(CUDNN_STATUS_NOT_INITIALIZED, "it is in another context");
  return enqueue(handle->stream, work) ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}

// Fills descriptors that the caller has created.
cudnnStatus_t give_engines(const Descriptor &heuristic, int64_t most, int64_t *count,
                           cudnnBackendDescriptor_t *into) {
  const Descriptor &graph = heuristic.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  *count = 0;
  if (auto *reason = Convolution(graph).unsupported) return refuse(CUDNN_STATUS_SUCCESS, reason);
  if (std::getenv("STAND_IN_HAS_NO_KERNELS")) return CUDNN_STATUS_SUCCESS;
  for (size_t number = 0; number < kEngines.size() && *count < most; ++number) {
    if (kEngines[number].heuristic != heuristic.one(CUDNN_ATTR_ENGINEHEUR_MODE)) continue;
    Descriptor *configuration = own(into[(*count)++]);
    if (!configuration || configuration->kind != CUDNN_BACKEND_ENGINECFG_DESCRIPTOR)
      return refuse(CUDNN_STATUS_BAD_PARAM, "the results need engine configurations");
    configuration->engine = number, configuration->is_final = true;
    configuration->parts[CUDNN_ATTR_ENGINE_OPERATION_GRAPH] = {graph};
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  if (!current_context()) return refuse(CUDNN_STATUS_NOT_INITIALIZED, "no context is current");
  ++standInHandles, *handle = new cudnnContext;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnDestroy(cudnnHandle_t handle) {
  if (!handle->is_usable()) return refuse(CUDNN_STATUS_NOT_INITIALIZED, "it is in another context");
  --standInHandles, delete handle;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t kind,
                                           cudnnBackendDescriptor_t *handle) {
  if (!kRules.count(kind)) return refuse(CUDNN_STATUS_NOT_SUPPORTED, "the kind is unknown");
  return create(reinterpret_cast<Descriptor **>(handle), Descriptor{kind});
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t handle) {
  return destroy(own(handle));
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void *values) {
  Descriptor *d = own(handle);
  if (!d || d->is_final) return refuse(CUDNN_STATUS_NOT_INITIALIZED, "it cannot be changed");
  auto fits = [&](const AttributeRule &rule) { return rule.name == name && rule.type == type; };
  if (std::ranges::none_of(kRules.at(d->kind), fits) || count < 1)
    return refuse(CUDNN_STATUS_BAD_PARAM, "the descriptor has no such attribute of that type");
  if (type != kLink) {
    d->values[name].assign(static_cast<const char *>(values), count * size_of(type));
    return CUDNN_STATUS_SUCCESS;
  }
  for (int64_t n = 0; n < count; ++n) {
    Descriptor *part = static_cast<Descriptor *const *>(values)[n];
    if (!part->is_final) return refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "a part is unfinished");
    d->parts[name].push_back(*part);
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t handle) {
  Descriptor &d = *own(handle);
  for (const AttributeRule &rule : kRules.at(d.kind))
    if (rule.is_required && !d.has(rule.name))
      return refuse(CUDNN_STATUS_BAD_PARAM, "a required attribute is missing");
  if (d.kind == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)
    if (auto *fault = Convolution(d).fault) return refuse(CUDNN_STATUS_BAD_PARAM, fault);
  if (d.kind == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    d.engine = d.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG).engine;
    if (!kEngines[d.engine].has_plan) return CUDNN_STATUS_NOT_SUPPORTED;
  }
  d.is_final = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const handle,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t most,
                                       int64_t *count, void *values) {
  const Descriptor &d = *own(handle);
  auto *descriptors = static_cast<cudnnBackendDescriptor_t *>(values);
  auto asks = [&](auto kind, auto attribute, auto of_type) {
    return d.is_final && d.kind == kind && name == attribute && type == of_type && most > 0;
  };
  *count = 1;
  if (asks(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_RESULTS, kLink))
    return give_engines(d, most, count, descriptors);
  if (asks(CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, CUDNN_ATTR_ENGINECFG_ENGINE, kLink)) {
    own(*descriptors)->engine = d.engine, own(*descriptors)->is_final = true;
  } else if (asks(CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                  CUDNN_TYPE_NUMERICAL_NOTE)) {
    const auto &notes = kEngines[d.engine].notes;
    *count = std::min<int64_t>(most, notes.size());
    std::copy_n(notes.begin(), *count, static_cast<cudnnBackendNumericalNote_t *>(values));
  } else if (asks(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE,
                  CUDNN_TYPE_INT64)) {
    *static_cast<int64_t *>(values) = kEngines[d.engine].workspace;
  } else {
    return refuse(CUDNN_STATUS_BAD_PARAM, "the descriptor has no such attribute to read");
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle,
                                  cudnnBackendDescriptor_t pack_handle) {
  const Descriptor &plan = *own(plan_handle), &pack = *own(pack_handle);
  if (!plan.is_final || !pack.is_final)
    return refuse(CUDNN_STATUS_BAD_PARAM_NOT_FINALIZED, "the plan or the pack is unfinished");
  const Descriptor &configuration = plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
  Convolution convolution(configuration.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH));
  auto ids = pack.all(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  auto addresses = pack.all<void *>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS);
  for (Tensor &tensor : convolution.tensors) {
    if (std::ranges::count(ids, tensor.id) != 1 || ids.size() != addresses.size())
      return refuse(CUDNN_STATUS_BAD_PARAM, "a tensor does not have one address");
    tensor.address = addresses[std::ranges::find(ids, tensor.id) - ids.begin()];
    if (!is_aligned(tensor.address, tensor.alignment))
      return refuse(CUDNN_STATUS_BAD_PARAM_MISALIGNED_POINTER, "a tensor is not aligned");
  }
  void *workspace = pack.one<void *>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE);
  return queued(handle, [convolution, workspace, engine = kEngines[plan.engine]] {
    ++standInLayersRun;
    if (engine.workspace) use_workspace(workspace, engine.workspace);
    convolution.compute(engine.bits);
  });
}

cudnnStatus_t cudnnCreateActivationDescriptor(cudnnActivationDescriptor_t *d) { return create(d); }
cudnnStatus_t cudnnDestroyActivationDescriptor(cudnnActivationDescriptor_t d) { return destroy(d); }
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t *d) { return create(d); }
cudnnStatus_t cudnnDestroyTensorDescriptor(cudnnTensorDescriptor_t d) { return destroy(d); }

cudnnStatus_t cudnnSetActivationDescriptor(cudnnActivationDescriptor_t d, cudnnActivationMode_t mode,
                                           cudnnNanPropagation_t nan, double limit) {
  if (mode != CUDNN_ACTIVATION_RELU && mode != CUDNN_ACTIVATION_CLIPPED_RELU)
    return refuse(CUDNN_STATUS_NOT_SUPPORTED, "only ReLU is stood in for");
  *d = {mode, nan, limit};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t d, cudnnTensorFormat_t,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  if (std::min({n, c, h, w}) < 1) return refuse(CUDNN_STATUS_BAD_PARAM, "a size is not positive");
  *d = {type, size_t(n) * c * h * w};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnActivationForward(cudnnHandle_t handle, cudnnActivationDescriptor_t activation,
                                     const void *alpha, const cudnnTensorDescriptor_t x_shape,
                                     const void *x_at, const void *beta,
                                     const cudnnTensorDescriptor_t y_shape, void *y_at) {
  if (x_shape->type != y_shape->type || x_shape->count != y_shape->count)
    return refuse(CUDNN_STATUS_BAD_PARAM, "the tensors differ");
  float a = *static_cast<const float *>(alpha), b = *static_cast<const float *>(beta);
  return queued(handle, [=, f = *activation, shape = *x_shape] {
    Element type = element_of(shape.type);
    Elements x(x_at, type, shape.count), y(y_at, type, shape.count);
    for (size_t at = 0; x && y && at < shape.count; ++at) {
      float value = std::fmax(x[at], 0);
      if (f.mode == CUDNN_ACTIVATION_CLIPPED_RELU) value = std::fmin(value, f.limit);
      if (f.nan == CUDNN_PROPAGATE_NAN && std::isnan(x[at])) value = NAN;
      y.store(at, a * value + (b ? b * y[at] : 0));
    }
  });
}
