// What the stand-ins for cuDNN and cuBLASLt share: queued work, and elements in device memory.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>

#include "hooks.h"

// The tests read these. Each library has its own.
extern "C" {
std::atomic<long> standInHandles, standInDescriptors, standInLayersRun;
}

namespace {

// Returns a status, after saying why. pytest shows that with a failure.
template <class Status>
Status refuse(Status status, const char *reason) {
  std::fprintf(stderr, "The stand-in library refuses: %s\n", reason);
  return status;
}

CUcontext current_context() {
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
  return context;
}

// A handle serves only the context that it was created in.
struct TiedToContext {
  CUcontext context = current_context();

  bool is_usable() const { return context && context == current_context(); }
};

bool is_aligned(const void *address, uint64_t bytes) { return uintptr_t(address) % bytes == 0; }

bool enqueue(CUstream stream, std::function<void()> work) {
  using Work = std::function<void()>;
  auto run = [](void *data) { (*static_cast<Work *>(data))(); };
  auto release = [](void *data) { delete static_cast<Work *>(data); };
  return standInEnqueueOwned(stream, run, new Work(work), release) == CUDA_SUCCESS;
}

// Fails the next synchronisation unless the whole workspace is there, and scribbles on its ends.
void use_workspace(void *address, size_t bytes) {
  if (auto *start = static_cast<char *>(standInMemory(CUdeviceptr(address), bytes))) {
    size_t end = std::min<size_t>(bytes, 4096);
    std::memset(start, 0xff, end), std::memset(start + bytes - end, 0xff, end);
  }
}

// Rounds to so many bits after the point, to even.
float with_fraction_bits(float x, int bits) {
  uint32_t code = std::bit_cast<uint32_t>(x), dropped = 23 - bits;
  if (x != x || !dropped) return x;
  code += (1u << (dropped - 1)) - 1 + (code >> dropped & 1);
  return std::bit_cast<float>(code >> dropped << dropped);
}

enum class Element { float32, float16, bfloat16 };

// So many elements of device memory. It is false, and the run will fail, if they are not all there.
class Elements {
 public:
  Elements(const void *address, Element type, size_t count)
      : type_(type),
        data_(standInMemory(CUdeviceptr(address), count * (type == Element::float32 ? 4 : 2))) {}

  explicit operator bool() const { return data_; }

  float operator[](size_t at) const {
    if (type_ == Element::float32) return static_cast<float *>(data_)[at];
    if (type_ == Element::float16) return static_cast<_Float16 *>(data_)[at];
    return std::bit_cast<float>(uint32_t(static_cast<uint16_t *>(data_)[at]) << 16);
  }

  void store(size_t at, float x) const {
    if (type_ == Element::float32)
      static_cast<float *>(data_)[at] = x;
    else if (type_ == Element::float16)
      static_cast<_Float16 *>(data_)[at] = x;
    else
      static_cast<uint16_t *>(data_)[at] = std::bit_cast<uint32_t>(with_fraction_bits(x, 7)) >> 16;
  }

 private:
  Element type_;
  void *data_;
};

}  // namespace
