#include "races.h"

#include <algorithm>
#include <bit>

#include "faults.h"

void Ordering::start_launch() {
  launch = ++now;
  block_starts.clear();
}

void Ordering::start_block(unsigned warp_count) {
  block = barrier = ++now;
  block_starts.push_back(now);
  warps.resize(warp_count);
}

void Ordering::synchronise_lanes(unsigned index, uint32_t lanes) {
  WarpTimes &warp = warps[index];
  ++now;
  if (lanes == ~0u) {
    warp.whole = now;
    return;
  }
  warp.latest_part = now;
  // Each lane also learns what the others had already waited for.
  for (int other = 0; other < 32; ++other) {
    uint32_t known = lanes >> other & 1 ? now : 0;
    for (int lane = 0; lane < 32; ++lane)
      if (lanes >> lane & 1) known = std::max(known, warp.pairs[lane][other]);
    for (int lane = 0; lane < 32; ++lane)
      if (lanes >> lane & 1) warp.pairs[lane][other] = known;
  }
}

size_t Ordering::block_at(uint32_t time) const {
  return std::ranges::upper_bound(block_starts, time) - block_starts.begin() - 1;
}

void Shadow::refine(Page &page, unsigned cell_shift) {
  std::vector<Cell> cells(PAGE_BYTES >> cell_shift);
  if (!page.cells.empty())
    for (size_t j = 0; j < cells.size(); ++j)
      cells[j] = page.cells[j >> (page.cell_shift - cell_shift)];
  page = {cell_shift, std::move(cells)};
}

inline bool Shadow::is_ordered(const Visit &earlier, unsigned thread) const {
  if (earlier.time < ordering.block) return is_shared || earlier.time < ordering.launch;
  return earlier.access != Access::CopyStart &&
         ordering.precedes(earlier.time, earlier.thread, thread) &&
         ordering.precedes(earlier.time, earlier.other_thread, thread);
}

// Adds an access to others of its own kind, with which it does not conflict.
void Shadow::join(Visit &earlier, Access access, unsigned thread, unsigned line) const {
  if (is_ordered(earlier, thread)) {
    earlier = Visit{ordering.now, line, access, uint16_t(thread), uint16_t(thread)};
  } else if (earlier.time >= ordering.block && earlier.thread / 32 == earlier.other_thread / 32) {
    // One from an earlier block, or a pair from two warps, conflicts with all that this would.
    if (earlier.thread != thread) earlier.other_thread = thread;
    earlier.time = ordering.now;
  }
}

void Shadow::visit(size_t offset, unsigned bytes, Access access, unsigned thread, unsigned line) {
  Page &page = pages[offset / PAGE_BYTES];
  if (bytes < 1u << page.cell_shift) refine(page, std::countr_zero(bytes));
  Cell *cell = &page.cells[offset % PAGE_BYTES >> page.cell_shift];
  for (Cell *end = cell + (bytes >> page.cell_shift); cell < end; ++cell) {
    if (access == Access::Read || access == Access::ReadOnlyRead) {
      bool is_stale = access == Access::ReadOnlyRead && cell->write.time >= ordering.launch;
      if (is_stale || !is_ordered(cell->write, thread)) report(cell->write, access, thread);
      join(cell->read, access, thread, line);
      continue;
    }
    if (access != Access::CopyEnd) {
      if (!is_ordered(cell->read, thread)) report(cell->read, access, thread);
      if (access == Access::Atomic && cell->write.access == Access::Atomic) {
        join(cell->write, access, thread, line);
        continue;
      }
      if (!is_ordered(cell->write, thread)) report(cell->write, access, thread);
      // Later atomics conflict with the write that this one replaces, as they do with a read.
      if (access == Access::Atomic && cell->write.time > cell->read.time) cell->read = cell->write;
    }
    cell->write = Visit{ordering.now, line, access, uint16_t(thread), uint16_t(thread)};
  }
}

void Shadow::report(const Visit &earlier, Access access, unsigned thread) const {
  static const char *const nouns[] = {"read",   "read-only load", "write",
                                      "atomic", "cp.async",       "wait for cp.async"};
  bool is_first_fine = earlier.time >= ordering.block && earlier.access != Access::CopyStart &&
                       ordering.precedes(earlier.time, earlier.thread, thread);
  const char *reason = earlier.access == Access::CopyStart ? "which has not been waited for"
                       : earlier.time < ordering.block     ? "and nothing orders blocks"
                       : is_ordered(earlier, thread)       ? "and may not see it"
                                                           : "with no barrier between them";
  fail(CUDA_ERROR_LAUNCH_FAILED,
       "a race in %s memory: this %s follows the %s of block %zu, thread %d at PTX line %d, %s",
       is_shared ? "shared" : "global", nouns[int(access)], nouns[int(earlier.access)],
       ordering.block_at(earlier.time), is_first_fine ? earlier.other_thread : earlier.thread,
       int(earlier.line), reason);
}
