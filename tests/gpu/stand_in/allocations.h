// The memory that a GPU can reach.
#pragma once

#include <cstdint>

#include "faults.h"

constexpr int POISON = 0xff;  // NaN in every float type.
constexpr size_t DEVICE_BYTES = size_t(16) << 30;

struct Allocation {
  enum Kind { Device, PinnedHost, RegisteredHost };
  Kind kind;
  uint64_t address;
  size_t bytes;
  char *storage;  // Apart from `address` for device memory, where the host would get SIGSEGV.
  CUcontext context;

  bool holds(uint64_t start, size_t count) const {
    return start - address <= bytes && count <= bytes - (start - address);
  }
};

const Allocation &allocate(Allocation::Kind, size_t bytes, CUcontext);
void register_host_memory(void *start, size_t bytes, CUcontext);
void release(uint64_t address, Allocation::Kind);
void release_all_of(CUcontext);
size_t device_bytes_in_use();

// Gives null if no allocation has this byte.
const Allocation *allocation_at(uint64_t address);

// Fails with `code` unless one allocation holds the whole range.
const Allocation &allocation_holding(uint64_t address, size_t bytes, CUresult code);
char *storage_of(uint64_t address, size_t bytes, CUresult code);
