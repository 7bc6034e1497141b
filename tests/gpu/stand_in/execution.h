// The state of a running kernel.
#pragma once

#include <array>
#include <bit>

#include "allocations.h"
#include "kernel.h"
#include "races.h"

struct Grid {
  std::array<uint32_t, 3> blocks, threads;
  uint32_t dynamic_bytes;
  std::vector<char> parameters;
};

// Runs every block, or throws a `Fault` that says where it stopped.
void run_grid(const Kernel &, const Grid &, CUcontext);

// A global allocation or a shared array.
struct Region {
  uint64_t address = 0, bytes = 0;
  char *storage = nullptr;
  Shadow *shadow = nullptr;
  size_t shadow_offset = 0;
};

// The memory that the running block sees.
struct Block {
  Block(const Kernel &kernel, const Grid &grid, CUcontext context)
      : kernel(kernel), grid(grid), context(context),
        dynamic_offset((kernel.shared_bytes + 15) / 16 * 16),
        shared(dynamic_offset + grid.dynamic_bytes), shared_shadow(ordering, shared.size(), true) {}

  const Kernel &kernel;
  const Grid &grid;
  CUcontext context;
  Ordering ordering;
  uint32_t dynamic_offset;
  std::vector<char> shared, local;
  Shadow shared_shadow;
  std::map<const Allocation *, Shadow> global_shadows;
  Region recent_global, recent_shared;
};

struct alignas(64) Slot {
  uint32_t lanes[LANES];
};

struct Warp {
  // Lanes that are at one instruction.
  struct Path {
    uint32_t place;
    Mask lanes;
    bool is_waiting = false;
  };
  struct PendingCopy {
    uint32_t offset, group;
    uint8_t bytes, lane;
  };

  Block &block;
  unsigned index;
  Mask existing;
  std::vector<Slot> slots;
  std::vector<Path> paths;
  std::vector<PendingCopy> copies;
  uint32_t committed_groups[LANES] = {};
  // Where a fault would be reported.
  const Instruction *current = nullptr;
  int current_lane = 0;

  unsigned thread(int lane) const { return index * LANES + lane; }
  uint32_t *lanes(Operand operand) { return slots[operand.slot].lanes; }

  uint64_t get(Operand operand, int lane) const {
    const Slot *slot = &slots[operand.slot];
    return slot[0].lanes[lane] | (operand.is_wide ? uint64_t(slot[1].lanes[lane]) << 32 : 0);
  }

  void set(Operand operand, int lane, uint64_t bits) {
    Slot *slot = &slots[operand.slot];
    slot[0].lanes[lane] = bits;
    if (operand.is_wide) slot[1].lanes[lane] = bits >> 32;
  }

  Mask true_lanes(Operand predicate) {
    const uint32_t *values = lanes(predicate);
    Mask mask = 0;
    for (int lane = 0; lane < LANES; ++lane) mask |= (values[lane] & 1) << lane;
    return mask;
  }

  // Checks the range, the alignment and for races, and gives the storage.
  char *locate(int lane, Space, uint64_t address, unsigned bytes, Access);

  // The same for a read, but quicker when it is near the last one.
  const char *locate_read(int lane, Space space, uint64_t address, unsigned bytes, Access access) {
    if (space == Space::Global || space == Space::Shared) {
      const Region &region = space == Space::Global ? block.recent_global : block.recent_shared;
      uint64_t offset = (space == Space::Global ? address : uint32_t(address)) - region.address;
      size_t shadow_offset = region.shadow_offset + offset;
      if (offset < region.bytes && offset + bytes <= region.bytes &&
          !((address | shadow_offset) & (bytes - 1)) &&
          region.shadow->visit_settled(shadow_offset, bytes, access, thread(lane), current->line))
        return region.storage + offset;
    }
    return locate(lane, space, address, bytes, access);
  }
};

void check_alignment(Space, uint64_t address, unsigned bytes);

// For `for (int lane : LanesOf{mask})`.
struct LanesOf {
  Mask rest;
  LanesOf begin() const { return *this; }
  LanesOf end() const { return {0}; }
  bool operator!=(LanesOf other) const { return rest != other.rest; }
  void operator++() { rest &= rest - 1; }
  int operator*() const { return std::countr_zero(rest); }
};
