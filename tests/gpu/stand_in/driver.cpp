// Starting, counting, faults, and finding functions by name.
#include "driver.h"

#include <dlfcn.h>
#include <unistd.h>

#include <cstring>
#include <mutex>
#include <optional>
#include <utility>

#include "allocations.h"
#include "hooks.h"

namespace {

struct State {
  std::recursive_mutex lock;
  std::map<std::string, long> counts;
  std::string last_fault;
  std::optional<Fault> deferred;
  pid_t started_in = 0;
} &state = *new State;

struct NamedError {
  CUresult code;
  const char *name;
};
const NamedError errors[] = {
#include "error_names.inc"  // The build lists them from cuda.h.
};

}  // namespace

void count(const std::string &name) { ++state.counts[name]; }

uintptr_t unused_handle() {
  static uintptr_t latest = 0x1000;
  return latest += 16;
}

CUresult call_before_init(const char *name, const std::function<void()> &body) {
  std::lock_guard held(state.lock);
  std::string_view versioned = name;
  count(std::string(versioned.substr(0, versioned.find("_v"))));
  try {
    body();
  } catch (const Fault &fault) {
    if (fault.code == CUDA_ERROR_NOT_READY) return fault.code;
    state.last_fault = std::string(name) + ": " + fault.message;
    // The caller sees only a code, which says too little of these.
    if (fault.code == CUDA_ERROR_INVALID_PTX || fault.code == CUDA_ERROR_INVALID_VALUE)
      fprintf(stderr, "CUDA stand-in: %s\n", state.last_fault.c_str());
    return fault.code;
  }
  return CUDA_SUCCESS;
}

CUresult call(const char *name, const std::function<void()> &body) {
  return call_before_init(name, [&] {
    if (state.started_in != getpid())
      fail(CUDA_ERROR_NOT_INITIALIZED, "cuInit has not succeeded in this process");
    body();
  });
}

void defer_fault(const Fault &fault) {
  if (state.deferred) return;
  count("faults");
  state.deferred = fault, state.last_fault = fault.message;
  fprintf(stderr, "CUDA stand-in: %s\n", fault.message.c_str());
}

void raise_deferred_fault() {
  if (!state.deferred) return;
  throw getenv("CUDA_STAND_IN_STICKY") ? *state.deferred : *std::exchange(state.deferred, {});
}

CUresult cuInit(unsigned flags) {
  return call_before_init(__func__, [&] {
    if (flags) fail(CUDA_ERROR_INVALID_VALUE, "the flags must be 0");
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible && *visible != '0')
      fail(CUDA_ERROR_NO_DEVICE, "CUDA_VISIBLE_DEVICES hides the GPU");
    if (state.started_in && state.started_in != getpid())
      fail(CUDA_ERROR_NOT_INITIALIZED, "the driver was started before a fork");
    state.started_in = getpid();
  });
}

CUresult cuDriverGetVersion(int *version) {
  return call_before_init(__func__, [&] { *version = CUDA_VERSION; });
}

CUresult cuGetErrorName(CUresult code, const char **name) {
  for (auto &error : errors)
    if (error.code == code) return *name = error.name, CUDA_SUCCESS;
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

CUresult cuGetErrorString(CUresult code, const char **text) { return cuGetErrorName(code, text); }

// Each function is here in the one version that cuda.h gives its plain name to.
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult *status) {
  static void *library = [] {
    Dl_info self;
    dladdr((void *)&unused_handle, &self);
    return dlopen(self.dli_fname, RTLD_NOW | RTLD_NOLOAD);
  }();
  static const std::map<std::string, int> first_version_with_other_parameters = {
      {"cuCtxGetDevice", 13000}, {"cuCtxSynchronize", 13000}, {"cuStreamGetCtx", 12050}};
  *function = nullptr;
  auto changed = first_version_with_other_parameters.find(name);
  if (changed == first_version_with_other_parameters.end() || version < changed->second)
    for (const char *suffix : {"_v4", "_v3", "_v2", ""})
      if (!*function) *function = dlsym(library, (std::string(name) + suffix).c_str());
  if (status)
    *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

long standInCount(const char *name) {
  std::lock_guard held(state.lock);
  return state.counts[name];
}

const char *standInLastFault() {
  std::lock_guard held(state.lock);
  thread_local std::string copy;
  return (copy = state.last_fault).c_str();
}

void standInFail(const char *message) {
  std::lock_guard held(state.lock);
  defer_fault({CUDA_ERROR_LAUNCH_FAILED, message});
}

void *standInMemory(CUdeviceptr address, size_t bytes) {
  std::lock_guard held(state.lock);
  try {
    return storage_of(address, bytes, CUDA_ERROR_ILLEGAL_ADDRESS);
  } catch (const Fault &fault) {
    return defer_fault(fault), nullptr;
  }
}

size_t standInBytesInUse() {
  std::lock_guard held(state.lock);
  return device_bytes_in_use();
}
