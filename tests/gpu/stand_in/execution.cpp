// Runs blocks one after another, each warp as far as the next barrier, and lanes together.
#include "execution.h"

#include <algorithm>

namespace {

void add_path(Warp &warp, Warp::Path added) {
  if (!added.lanes) return;
  auto place = std::ranges::lower_bound(warp.paths, added.place, {}, &Warp::Path::place);
  if (place != warp.paths.end() && place->place == added.place)
    *place = {added.place, place->lanes | added.lanes};
  else warp.paths.insert(place, added);
}

Mask awaited_lanes(Warp &warp, const Instruction &instruction, Mask lanes) {
  if (instruction.flow == Flow::Barrier) return warp.existing;
  if (instruction.flow == Flow::WholeWarp) return ALL_LANES;
  Mask awaited = 0;
  for (int lane : LanesOf{lanes}) {
    Mask members = warp.get(instruction.members, lane);
    warp.current_lane = lane;
    if (!(members >> lane & 1))
      fail(CUDA_ERROR_LAUNCH_FAILED, "its own lane is not in the mask %#010x", members);
    awaited |= members;
  }
  return awaited & warp.existing;
}

// Runs a path until it splits, waits, exits or may have met another.
void follow(Warp &warp, Warp::Path path, uint32_t next_path_place) {
  const Instruction *code = warp.block.kernel.code.data();
  auto [place, lanes, is_waiting] = path;
  while (place < next_path_place) {
    const Instruction &instruction = *(warp.current = &code[place]);
    Mask active = lanes;
    if (instruction.has_guard)
      active &= warp.true_lanes(instruction.guard) ^ -Mask(instruction.is_guard_negated);
    if (!active) {
      ++place;
      continue;
    }
    warp.current_lane = std::countr_zero(active);
    if (instruction.flow == Flow::Next) {
      instruction.run(warp, instruction, active);
      ++place;
      continue;
    }
    add_path(warp, {place + 1, lanes & ~active});
    if (instruction.flow == Flow::Exit) return;
    if (instruction.flow == Flow::Branch) return add_path(warp, {instruction.target, active});
    if (instruction.flow == Flow::Barrier || awaited_lanes(warp, instruction, active) & ~active)
      return add_path(warp, {place, active, true});
    instruction.run(warp, instruction, active);
    return add_path(warp, {place + 1, active});
  }
  add_path(warp, {place, lanes});
}

[[noreturn]] void report_absence(Warp &waiting, unsigned absent_thread, const Warp &absent) {
  const Warp::Path &path = waiting.paths.front();
  const auto &code = waiting.block.kernel.code;
  waiting.current = &code[path.place], waiting.current_lane = std::countr_zero(path.lanes);
  std::string fate = absent.existing >> absent_thread % LANES & 1 ? "has exited" : "does not exist";
  for (auto &other : absent.paths)
    if (other.lanes >> absent_thread % LANES & 1)
      fate = formatted("waits at PTX line %d", code[other.place].line);
  fail(CUDA_ERROR_LAUNCH_FAILED, "not all of its threads reach this instruction: thread %u %s",
       absent_thread, fate.c_str());
}

// Afterwards the warp has exited, or all of it is at one barrier. The earliest path goes first,
// which brings lanes together again where their branches meet.
void run_warp(Warp &warp) {
  while (true) {
    auto ready = std::ranges::find(warp.paths, false, &Warp::Path::is_waiting);
    if (ready == warp.paths.end()) break;
    Warp::Path path = *ready;
    auto next = warp.paths.erase(ready);
    follow(warp, path, next == warp.paths.end() ? UINT32_MAX : next->place);
  }
  if (warp.paths.empty()) return;
  const Warp::Path &path = warp.paths.front();
  const Instruction &instruction = warp.block.kernel.code[path.place];
  if (Mask absent = awaited_lanes(warp, instruction, path.lanes) & ~path.lanes)
    report_absence(warp, warp.thread(std::countr_zero(absent)), warp);
}

void fill(Warp &warp, uint32_t slot, uint32_t value) {
  std::ranges::fill(warp.slots[slot].lanes, value);
}

Warp make_warp(Block &block, unsigned index, unsigned threads) {
  Mask existing = ALL_LANES >> (LANES - std::min<unsigned>(LANES, threads - index * LANES));
  // The spare slot lets any register be read as a wide one.
  Warp warp{block, index, existing, std::vector<Slot>(block.kernel.slots + 1)};
  for (auto [bits, operand] : block.kernel.constants)
    fill(warp, operand.slot, bits), fill(warp, operand.slot + 1, bits >> 32);
  for (int axis = 0; axis < 3; ++axis) {
    fill(warp, THREADS + axis, block.grid.threads[axis]);
    fill(warp, BLOCKS + axis, block.grid.blocks[axis]);
  }
  fill(warp, DYNAMIC_BYTES, block.grid.dynamic_bytes);
  for (int lane = 0; lane < LANES; ++lane) {
    warp.slots[LANE_ID].lanes[lane] = lane;
    for (unsigned axis = 0, rest = warp.thread(lane); axis < 3; rest /= block.grid.threads[axis++])
      warp.slots[THREAD_ID + axis].lanes[lane] = rest % block.grid.threads[axis];
  }
  return warp;
}

void start_block(Block &block, std::vector<Warp> &warps, uint64_t number) {
  block.ordering.start_block(warps.size());
  std::ranges::fill(block.shared, POISON), std::ranges::fill(block.local, POISON);
  for (Warp &warp : warps) {
    warp.paths = {{0, warp.existing}};
    warp.copies.clear();
    for (uint64_t axis = 0, rest = number; axis < 3; rest /= block.grid.blocks[axis++])
      fill(warp, BLOCK_ID + axis, rest % block.grid.blocks[axis]);
  }
}

void run_block(Block &block, std::vector<Warp> &warps, Warp *&running) {
  while (true) {
    for (Warp &warp : warps) run_warp(*(running = &warp));
    auto waiting = std::ranges::find_if(warps, [](Warp &warp) { return !warp.paths.empty(); });
    if (waiting == warps.end()) return;
    uint32_t barrier = waiting->paths[0].place;
    for (Warp &warp : warps)
      if (warp.paths.empty() || warp.paths[0].place != barrier)
        report_absence(*(running = &*waiting), warp.thread(0), warp);
    for (Warp &warp : warps) warp.paths = {{barrier + 1, warp.existing}};
    block.ordering.pass_barrier();
  }
}

}  // namespace

void run_grid(const Kernel &kernel, const Grid &grid, CUcontext context) {
  unsigned threads = grid.threads[0] * grid.threads[1] * grid.threads[2];
  uint64_t blocks = uint64_t(grid.blocks[0]) * grid.blocks[1] * grid.blocks[2];
  Block block(kernel, grid, context);
  block.local.resize(size_t(threads) * kernel.local_bytes);
  block.ordering.start_launch();
  std::vector<Warp> warps;
  for (unsigned index = 0; index * LANES < threads; ++index)
    warps.push_back(make_warp(block, index, threads));
  for (uint64_t number = 0; number < blocks; ++number) {
    Warp *running = nullptr;
    try {
      start_block(block, warps, number);
      run_block(block, warps, running);
    } catch (const Fault &fault) {
      uint32_t line = running->current->line;
      fail(fault.code, "%s, block %lu, thread %u, PTX line %u (%s): %s", kernel.name.c_str(),
           number, running->thread(running->current_lane), line, kernel.opcodes.at(line).c_str(),
           fault.message.c_str());
    }
  }
}
