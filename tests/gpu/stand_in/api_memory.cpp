// Allocations, copies and fills. Each waits no more than the driver's manual promises.
#include <cstring>

#include "allocations.h"
#include "streams.h"

namespace {

// One end of a copy.
struct Place {
  uint64_t address;
  bool is_pageable;

  // It is found again when the work runs, in case it was freed before then.
  char *storage(size_t bytes, CUresult code = CUDA_ERROR_ILLEGAL_ADDRESS) const {
    return is_pageable ? (char *)address : storage_of(address, bytes, code);
  }
  bool is_on_device() const {
    const Allocation *found = allocation_at(address);
    return found && found->kind == Allocation::Device;
  }
};

Place on_device(CUdeviceptr address) { return {address, false}; }

Place anywhere(CUdeviceptr address) { return {address, !allocation_at(address)}; }

Place on_host(const void *pointer) {
  Place place = anywhere(CUdeviceptr(pointer));
  if (!pointer || place.is_on_device())
    fail(CUDA_ERROR_INVALID_VALUE, "%p is not on the host", pointer);
  return place;
}

void queue_copy(Place to, Place from, size_t bytes, Stream &stream) {
  count("copies");
  if (!bytes) return;
  to.storage(bytes, CUDA_ERROR_INVALID_VALUE);
  const char *source = from.storage(bytes, CUDA_ERROR_INVALID_VALUE);
  // Pageable memory is staged before the call returns, but a graph reads it at each launch.
  std::shared_ptr<std::string> staged;
  if (from.is_pageable && !stream.capture) staged = std::make_shared<std::string>(source, bytes);
  stream.submit({CU_GRAPH_NODE_TYPE_MEMCPY, [=] {
                   memmove(to.storage(bytes), staged ? staged->data() : from.storage(bytes), bytes);
                 }});
}

// A copy within the device may return at once, and one from pageable memory before it arrives.
void copy_on_legacy_stream(Place to, Place from, size_t bytes) {
  auto stream = stream_of(nullptr);
  bool is_staged = from.is_pageable && to.is_on_device();
  if (is_staged) stream->synchronise();
  queue_copy(to, from, bytes, *stream);
  if (!is_staged && !(to.is_on_device() && from.is_on_device())) stream->synchronise();
}

template <class T> void queue_fill(CUdeviceptr address, T value, size_t length, CUstream handle) {
  auto stream = stream_of(handle);
  if (!length) return;
  if (address % sizeof(T)) fail(CUDA_ERROR_INVALID_VALUE, "%#llx is misaligned", address);
  on_device(address).storage(length * sizeof(T), CUDA_ERROR_INVALID_VALUE);
  stream->submit({CU_GRAPH_NODE_TYPE_MEMSET, [=] {
                    std::fill_n((T *)on_device(address).storage(length * sizeof(T)), length, value);
                  }});
}

uint64_t allocate_here(Allocation::Kind kind, size_t bytes) {
  forbid_as_unsafe_in_capture();
  return allocate(kind, bytes, current_context()).address;
}

void release_when_idle(uint64_t address, Allocation::Kind kind) {
  CUcontext context = current_context();
  if (!address) return;
  forbid_as_unsafe_in_capture();
  count("synchronisations");
  const Allocation *found = allocation_at(address);
  finish_streams_of(found ? found->context : context);
  release(address, kind);
  raise_deferred_fault();
}

}  // namespace

CUresult cuMemAlloc(CUdeviceptr *address, size_t bytes) {
  return call(__func__, [&] { *address = allocate_here(Allocation::Device, bytes); });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call(__func__, [&] { release_when_idle(address, Allocation::Device); });
}

CUresult cuMemAllocHost(void **pointer, size_t bytes) {
  return call(__func__, [&] { *pointer = (void *)allocate_here(Allocation::PinnedHost, bytes); });
}

CUresult cuMemHostAlloc(void **pointer, size_t bytes, unsigned) {
  return call(__func__, [&] { *pointer = (void *)allocate_here(Allocation::PinnedHost, bytes); });
}

CUresult cuMemFreeHost(void *pointer) {
  return call(__func__, [&] { release_when_idle(uint64_t(pointer), Allocation::PinnedHost); });
}

CUresult cuMemHostRegister(void *pointer, size_t bytes, unsigned) {
  return call(__func__, [&] {
    forbid_as_unsafe_in_capture();
    register_host_memory(pointer, bytes, current_context());
  });
}

CUresult cuMemHostUnregister(void *pointer) {
  return call(__func__, [&] { release_when_idle(uint64_t(pointer), Allocation::RegisteredHost); });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *address, void *pointer, unsigned) {
  return call(__func__, [&] {
    current_context();
    if (on_host(pointer).is_pageable) fail(CUDA_ERROR_INVALID_VALUE, "%p is not pinned", pointer);
    *address = CUdeviceptr(pointer);
  });
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
  return call(__func__, [&] {
    current_context();
    *total = DEVICE_BYTES, *free = DEVICE_BYTES - device_bytes_in_use();
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr *start, size_t *bytes, CUdeviceptr address) {
  return call(__func__, [&] {
    current_context();
    const Allocation &found = allocation_holding(address, 1, CUDA_ERROR_NOT_FOUND);
    if (start) *start = found.address;
    if (bytes) *bytes = found.bytes;
  });
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call(__func__, [&] {
    const Allocation &found = allocation_holding(address, 1, CUDA_ERROR_INVALID_VALUE);
    bool is_device = found.kind == Allocation::Device;
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)value = found.context; break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = is_device ? CU_MEMORYTYPE_DEVICE : CU_MEMORYTYPE_HOST;
        break;
      case CU_POINTER_ATTRIBUTE_HOST_POINTER: on_host((void *)address); [[fallthrough]];
      case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = address; break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED:
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = 0; break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)value = found.address; break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = found.bytes; break;
      default: fail(CUDA_ERROR_INVALID_VALUE, "the stand-in lacks the attribute %d", attribute);
    }
  });
}

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return call(__func__, [&] { copy_on_legacy_stream(anywhere(to), anywhere(from), bytes); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void *from, size_t bytes) {
  return call(__func__, [&] { copy_on_legacy_stream(on_device(to), on_host(from), bytes); });
}

CUresult cuMemcpyDtoH(void *to, CUdeviceptr from, size_t bytes) {
  return call(__func__, [&] { copy_on_legacy_stream(on_host(to), on_device(from), bytes); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t bytes) {
  return call(__func__, [&] { copy_on_legacy_stream(on_device(to), on_device(from), bytes); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return call(__func__,
              [&] { queue_copy(anywhere(to), anywhere(from), bytes, *stream_of(stream)); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t bytes, CUstream stream) {
  return call(__func__,
              [&] { queue_copy(on_device(to), on_host(from), bytes, *stream_of(stream)); });
}

CUresult cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return call(__func__,
              [&] { queue_copy(on_host(to), on_device(from), bytes, *stream_of(stream)); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream stream) {
  return call(__func__,
              [&] { queue_copy(on_device(to), on_device(from), bytes, *stream_of(stream)); });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t length) {
  return call(__func__, [&] { queue_fill(to, value, length, nullptr); });
}

CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, size_t length) {
  return call(__func__, [&] { queue_fill(to, value, length, nullptr); });
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t length) {
  return call(__func__, [&] { queue_fill(to, value, length, nullptr); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t length, CUstream stream) {
  return call(__func__, [&] { queue_fill(to, value, length, stream); });
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t length, CUstream stream) {
  return call(__func__, [&] { queue_fill(to, value, length, stream); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t length, CUstream stream) {
  return call(__func__, [&] { queue_fill(to, value, length, stream); });
}
