// Finds data races, by remembering who last read and wrote each byte, and when.
//
// Time moves on whenever a launch or a block starts, and whenever threads synchronise. Blocks run
// one after another, so the time of an access also tells which block made it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

enum class Access : uint8_t {
  Read,
  ReadOnlyRead,  // ld.global.nc
  Write,
  Atomic,
  CopyStart,  // The destination of cp.async, until its wait.
  CopyEnd,
};

// Stands for all accesses that nothing orders among themselves. Two threads are enough, since no
// later thread can be both of them.
struct Visit {
  uint32_t time = 0;
  uint32_t line : 28 = 0;
  Access access : 4 = Access::Read;
  uint16_t thread = 0, other_thread = 0;
};

// Which earlier accesses the threads of the running block may rely on.
class Ordering {
 public:
  void start_launch();
  void start_block(unsigned warps);
  void pass_barrier() { barrier = ++now; }
  void synchronise_lanes(unsigned warp, uint32_t lanes);

  // Only for a time in the running block.
  bool precedes(uint32_t time, unsigned earlier, unsigned thread) const {
    if (time < barrier || earlier == thread) return true;
    if (earlier / 32 != thread / 32) return false;
    const WarpTimes &warp = warps[thread / 32];
    return time < warp.whole ||
           (time < warp.latest_part && time < warp.pairs[thread % 32][earlier % 32]);
  }

  size_t block_at(uint32_t time) const;

  uint32_t now = 0, launch = 0, block = 0, barrier = 0;

 private:
  struct WarpTimes {
    uint32_t whole, latest_part;
    uint32_t pairs[32][32];
  };
  std::vector<WarpTimes> warps;
  std::vector<uint32_t> block_starts;
};

// The history of one allocation, or of a block's shared memory, during one launch.
class Shadow {
 public:
  Shadow(const Ordering &ordering, size_t bytes, bool is_shared)
      : ordering(ordering), is_shared(is_shared), pages(bytes / PAGE_BYTES + 1) {}

  // `offset` is a multiple of `bytes`, which is a power of two. Throws a `Fault` at a race.
  void visit(size_t offset, unsigned bytes, Access access, unsigned thread, unsigned line);

  // Does the same for a read of what was last written long ago, which is most of all accesses.
  // After false, the read is still to be visited.
  bool visit_settled(size_t offset, unsigned bytes, Access access, unsigned thread, unsigned line) {
    Page &page = pages[offset / PAGE_BYTES];
    uint32_t settled = is_shared ? ordering.barrier : ordering.launch;
    Cell *cell = page.cells.data() + (offset % PAGE_BYTES >> page.cell_shift);
    Cell *end = cell + (bytes >> page.cell_shift);
    if (cell == end) return false;
    for (; cell < end; ++cell) {
      Visit &read = cell->read;
      if (cell->write.time >= settled || cell->write.access == Access::CopyStart) return false;
      if (read.time < settled)
        read = Visit{ordering.now, line, access, uint16_t(thread), uint16_t(thread)};
      else if (read.time < ordering.block) continue;
      else if (read.time < ordering.barrier || (read.thread ^ read.other_thread) < 32)
        join(read, access, thread, line);
    }
    return true;
  }

 private:
  static constexpr size_t PAGE_BYTES = 2048;
  struct Cell {
    Visit write, read;
  };
  // Its cells are as large as the smallest access to it, which keeps vector accesses cheap.
  struct Page {
    unsigned cell_shift = 8;
    std::vector<Cell> cells;
  };

  const Ordering &ordering;
  bool is_shared;
  std::vector<Page> pages;

  static void refine(Page &, unsigned cell_shift);
  bool is_ordered(const Visit &, unsigned thread) const;
  void join(Visit &, Access, unsigned thread, unsigned line) const;
  [[noreturn]] void report(const Visit &, Access, unsigned thread) const;
};
