// Turns a thread's address into storage, with every check.
#include "execution.h"

namespace {

const char *name_of(Space space) {
  static const char *const names[] = {"generic", "global", "shared", "local", "parameter"};
  return names[int(space)];
}

void switch_allocation(Block &block, uint64_t address, unsigned bytes) {
  const Allocation &found = allocation_holding(address, bytes, CUDA_ERROR_ILLEGAL_ADDRESS);
  if (found.kind == Allocation::Device && found.context != block.context)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "%#lx belongs to another context", address);
  // Registered memory may start anywhere, and the shadow needs aligned offsets.
  size_t padding = found.address % 256;
  auto shadow =
      block.global_shadows.try_emplace(&found, block.ordering, padding + found.bytes, false);
  block.recent_global = {found.address, found.bytes, found.storage, &shadow.first->second, padding};
}

}  // namespace

void check_alignment(Space space, uint64_t address, unsigned bytes) {
  if (address & (bytes - 1))
    fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned in %s memory: %u bytes at %#lx",
         name_of(space), bytes, address);
}

char *Warp::locate(int lane, Space space, uint64_t address, unsigned bytes, Access access) {
  current_lane = lane;
  if (space == Space::Global || (space == Space::Generic && address < Variable::GENERIC_WINDOW)) {
    check_alignment(Space::Global, address, bytes);
    const Region &region = block.recent_global;
    if (address < region.address || address - region.address + bytes > region.bytes)
      switch_allocation(block, address, bytes);
    uint64_t offset = address - region.address;
    region.shadow->visit(region.shadow_offset + offset, bytes, access, thread(lane), current->line);
    return region.storage + offset;
  }

  uint32_t near_address = address, number = near_address >> Variable::SPACING_BITS;
  const auto &variables = block.kernel.variables;
  if (number >= variables.size() || (space != Space::Generic && variables[number].space != space))
    fail(CUDA_ERROR_ILLEGAL_ADDRESS, "out of range in %s memory: no variable is near %#lx",
         name_of(space), address);
  const Variable &variable = variables[number];
  int64_t offset = int64_t(near_address) - variable.address;
  uint32_t size = variable.is_dynamic ? block.grid.dynamic_bytes : variable.bytes;
  if (offset < 0 || offset + bytes > size)
    fail(CUDA_ERROR_ILLEGAL_ADDRESS,
         "out of range in %s memory: %u bytes at offset %ld of %s, which has %u",
         name_of(variable.space), bytes, offset, variable.name.c_str(), size);
  check_alignment(variable.space, near_address, bytes);
  // A variable may be misaligned for this access in storage, although its address is not.
  if (variable.space == Space::Shared) {
    size_t start = variable.is_dynamic ? block.dynamic_offset : variable.offset;
    block.recent_shared = {variable.address, size, &block.shared[start], &block.shared_shadow,
                           start};
    offset += start;
    if (offset & (bytes - 1))
      fail(CUDA_ERROR_MISALIGNED_ADDRESS,
           "misaligned in shared memory: %s is not declared with an alignment of %u",
           variable.name.c_str(), bytes);
    block.shared_shadow.visit(offset, bytes, access, thread(lane), current->line);
    return &block.shared[offset];
  }
  offset += variable.offset;
  if (variable.is_per_thread) return &block.local[thread(lane) * block.kernel.local_bytes + offset];
  if (access != Access::Read) fail(CUDA_ERROR_ILLEGAL_ADDRESS, "it writes a kernel's parameter");
  return const_cast<char *>(&block.grid.parameters[offset]);
}
