#include "allocations.h"

#include <sys/mman.h>

#include <cstring>
#include <map>

// Never destroyed, since finalisers may free memory while the process exits.
static auto &allocations = *new std::map<uint64_t, Allocation>;
static size_t bytes_in_use;

// Addresses are never used again, so that a use after a free is always seen.
static uint64_t reserve_addresses(size_t bytes) {
  constexpr size_t gap = 1 << 20, promised_alignment = 256;
  void *start = mmap(nullptr, bytes + 2 * gap, PROT_NONE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) fail(CUDA_ERROR_OUT_OF_MEMORY, "no addresses are left");
  return uint64_t(start) + gap + promised_alignment;
}

const Allocation &allocate(Allocation::Kind kind, size_t bytes, CUcontext context) {
  if (!bytes) fail(CUDA_ERROR_INVALID_VALUE, "an allocation cannot be empty");
  bool is_device = kind == Allocation::Device;
  void *storage;
  if (bytes > DEVICE_BYTES - is_device * bytes_in_use || posix_memalign(&storage, 256, bytes))
    fail(CUDA_ERROR_OUT_OF_MEMORY, "there is no room for %zu bytes", bytes);
  memset(storage, POISON, bytes);
  uint64_t address = is_device ? reserve_addresses(bytes) : uint64_t(storage);
  bytes_in_use += is_device * bytes;
  return allocations[address] = {kind, address, bytes, (char *)storage, context};
}

void register_host_memory(void *start, size_t bytes, CUcontext context) {
  uint64_t address = uint64_t(start);
  if (!start || !bytes) fail(CUDA_ERROR_INVALID_VALUE, "the range is empty");
  auto next = allocations.lower_bound(address);
  if (allocation_at(address) || (next != allocations.end() && next->first < address + bytes))
    fail(CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "the range overlaps one that is registered");
  allocations[address] = {Allocation::RegisteredHost, address, bytes, (char *)start, context};
}

void release(uint64_t address, Allocation::Kind kind) {
  auto found = allocations.find(address);
  bool is_registered = kind == Allocation::RegisteredHost;
  if (found == allocations.end() || found->second.kind != kind)
    fail(is_registered ? CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED : CUDA_ERROR_INVALID_VALUE,
         "no allocation of this kind starts at %#lx", address);
  if (kind == Allocation::Device) bytes_in_use -= found->second.bytes;
  if (!is_registered) free(found->second.storage);
  allocations.erase(found);
}

void release_all_of(CUcontext context) {
  for (auto [address, allocation] : std::map(allocations))
    if (allocation.context == context) release(address, allocation.kind);
}

size_t device_bytes_in_use() { return bytes_in_use; }

const Allocation *allocation_at(uint64_t address) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  const Allocation &before = std::prev(after)->second;
  return before.holds(address, 1) ? &before : nullptr;
}

const Allocation &allocation_holding(uint64_t address, size_t bytes, CUresult code) {
  const Allocation *found = allocation_at(address);
  if (found && found->holds(address, bytes)) return *found;
  constexpr uint64_t near = 1 << 19;
  auto nearest = allocations.upper_bound(address + near);
  if (!found && nearest != allocations.begin()) found = &std::prev(nearest)->second;
  if (found && address < found->address + found->bytes + near)
    fail(code, "out of range in global memory: %zu bytes at offset %ld of an allocation of %zu",
         bytes, int64_t(address - found->address), found->bytes);
  fail(code, "out of range in global memory: %zu bytes at %#lx, which is not allocated", bytes,
       address);
}

char *storage_of(uint64_t address, size_t bytes, CUresult code) {
  const Allocation &found = allocation_holding(address, bytes, code);
  return found.storage + (address - found.address);
}
