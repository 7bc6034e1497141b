// The one GPU, and its contexts.
#include <cstring>
#include <set>
#include <vector>

#include "allocations.h"
#include "streams.h"

namespace {

auto &contexts = *new std::set<CUcontext>;
const CUcontext primary = CUcontext(0x100);
int primary_holders;
thread_local std::vector<CUcontext> context_stack;

void check_device(CUdevice device) {
  if (device) fail(CUDA_ERROR_INVALID_DEVICE, "there is no device %d", device);
}

int attribute_value(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return device_architecture() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return device_architecture() % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return DEFAULT_SHARED_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return opt_in_shared_bytes();
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
    default: fail(CUDA_ERROR_INVALID_VALUE, "the stand-in lacks the attribute %d", attribute);
  }
}

void destroy(CUcontext context) {
  finish_streams_of(context);
  release_all_of(context);
  contexts.erase(context);
}

}  // namespace

int device_architecture() {
  const char *named = getenv("CUDA_STAND_IN_ARCH");
  return named && !strncmp(named, "sm_", 3) ? atoi(named + 3) : 90;
}

int opt_in_shared_bytes() {
  int architecture = device_architecture();
  if (architecture < 80) return 64 << 10;
  if (architecture == 80 || architecture == 87) return 163 << 10;
  return (architecture >= 90 && architecture < 120 ? 227 : 99) << 10;
}

void check_context(CUcontext context) {
  if (!contexts.contains(context))
    fail(CUDA_ERROR_INVALID_CONTEXT, "%p is not a live context", (void *)context);
}

CUcontext current_context() {
  if (context_stack.empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
  check_context(context_stack.back());
  return context_stack.back();
}

CUresult cuDeviceGetCount(int *count) {
  return call(__func__, [&] { *count = 1; });
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  return call(__func__, [&] { check_device(ordinal), *device = 0; });
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  return call(__func__, [&] { check_device(device), snprintf(name, length, "Stand-in"); });
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  return call(__func__, [&] { check_device(device), *value = attribute_value(attribute); });
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  return call(__func__, [&] { check_device(device), *bytes = DEVICE_BYTES; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  return call(__func__, [&] {
    check_device(device);
    ++primary_holders;
    contexts.insert(*context = primary);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call(__func__, [&] {
    check_device(device), check_context(primary);
    if (!--primary_holders) destroy(primary);
  });
}

CUresult cuCtxCreate(CUcontext *context, CUctxCreateParams *, unsigned, CUdevice device) {
  return call(__func__, [&] {
    check_device(device);
    contexts.insert(*context = CUcontext(unused_handle()));
    context_stack.push_back(*context);
  });
}

CUresult cuCtxDestroy(CUcontext context) {
  return call(__func__, [&] {
    check_context(context);
    if (context == primary) fail(CUDA_ERROR_INVALID_CONTEXT, "the primary context is released");
    destroy(context);
    if (!context_stack.empty() && context_stack.back() == context) context_stack.pop_back();
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call(__func__, [&] { check_context(context), context_stack.push_back(context); });
}

CUresult cuCtxPopCurrent(CUcontext *context) {
  return call(__func__, [&] {
    if (context_stack.empty()) fail(CUDA_ERROR_INVALID_CONTEXT, "this thread has no context");
    if (context) *context = context_stack.back();
    context_stack.pop_back();
  });
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  return call(__func__, [&] { *context = context_stack.empty() ? nullptr : context_stack.back(); });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return call(__func__, [&] {
    if (context) check_context(context);
    if (!context_stack.empty()) context_stack.pop_back();
    if (context) context_stack.push_back(context);
  });
}

CUresult cuCtxGetDevice(CUdevice *device) {
  return call(__func__, [&] { current_context(), *device = 0; });
}

CUresult cuCtxSynchronize() {
  return call(__func__, [&] { synchronise_context(current_context()); });
}
