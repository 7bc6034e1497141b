// What every driver function shares. To add one, define it as cuda.h declares it, around `call`.
#pragma once

#include <functional>
#include <map>
#include <memory>

#include "faults.h"

// Counts the call, takes the driver's one lock, and turns a `Fault` into its code.
CUresult call(const char *name, const std::function<void()> &body);
CUresult call_before_init(const char *name, const std::function<void()> &body);
void count(const std::string &name);

// Keeps a fault of queued work for the next synchronisation. A GPU's context would stay broken,
// but this one goes on unless CUDA_STAND_IN_STICKY is set.
void defer_fault(const Fault &);
void raise_deferred_fault();

int device_architecture();  // 90 for sm_90.
constexpr int DEFAULT_SHARED_BYTES = 48 << 10;
int opt_in_shared_bytes();

// Fails if this thread has none.
CUcontext current_context();
void check_context(CUcontext);

uintptr_t unused_handle();

// The live objects of one kind. No handle is given out twice, so a stale one is always refused.
template <class Handle, class Object> struct Handles {
  const char *kind;
  // Never destroyed, since finalisers may call the driver while the process exits.
  std::map<Handle, std::shared_ptr<Object>> &live = *new std::map<Handle, std::shared_ptr<Object>>;

  Handle add(std::shared_ptr<Object> object) {
    return live.emplace(Handle(unused_handle()), object).first->first;
  }

  std::shared_ptr<Object> at(Handle handle) const {
    auto found = live.find(handle);
    if (found == live.end())
      fail(CUDA_ERROR_INVALID_HANDLE, "%p is not a live %s", (void *)handle, kind);
    return found->second;
  }

  void remove(Handle handle) { at(handle), live.erase(handle); }
};
