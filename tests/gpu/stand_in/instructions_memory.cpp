// Loads, stores, atomics and cp.async. The first operand of each is its address.
#include "lanewise.h"
#include "narrow_floats.h"

namespace {

template <class T, int COUNT> void load(Warp &warp, const Instruction &instruction, Mask mask) {
  const Mode mode = instruction.mode;
  bool is_common = mode.space == Space::Global || mode.space == Space::Shared;
  uint64_t previous = 0;
  const char *from = nullptr;
  int repeats = 0;
  T values[LANES][COUNT] = {};
  for (int lane : LanesOf{mask}) {
    uint64_t address = warp.get(instruction.operands[0], lane) + instruction.offset;
    // Two readers of one address are all that the search for races keeps.
    repeats = from && address == previous ? repeats + 1 : 0;
    if (repeats < 2 || !is_common)
      from = warp.locate_read(lane, mode.space, address, sizeof values[0], Access(mode.variant));
    previous = address;
    memcpy(values[lane], from, sizeof values[0]);
  }
  for (int element = 0; element < COUNT; ++element) {
    Operand to = instruction.operands[1 + element];
    for (int half = 0; half <= to.is_wide; ++half) {
      Slot words;
      for (int lane = 0; lane < LANES; ++lane)
        words.lanes[lane] = half ? uint64_t(values[lane][element]) >> 32 : values[lane][element];
      store_lanes(warp.slots[to.slot + half].lanes, words.lanes, mask);
    }
  }
}

template <class T> Handler load_of(int count) {
  return count == 1 ? load<T, 1> : count == 2 ? load<T, 2> : load<T, 4>;
}

template <class T> void store(Warp &warp, const Instruction &instruction, Mask mask) {
  const Mode mode = instruction.mode;
  for (int lane : LanesOf{mask}) {
    uint64_t address = warp.get(instruction.operands[0], lane) + instruction.offset;
    T *to = (T *)warp.locate(lane, mode.space, address, sizeof(T) * mode.count, Access::Write);
    for (int element = 0; element < mode.count; ++element)
      to[element] = warp.get(instruction.operands[1 + element], lane);
  }
}

template <class T> Handler transfer_of(bool is_load, Mode mode) {
  if (!is_load) return store<T>;
  return (mode.type.is_signed() ? load_of<std::make_signed_t<T>> : load_of<T>)(mode.count);
}

Handler transfer(bool is_load, Mode mode) {
  switch (mode.type.bytes()) {
    case 1: return transfer_of<uint8_t>(is_load, mode);
    case 2: return transfer_of<uint16_t>(is_load, mode);
    case 4: return transfer_of<uint32_t>(is_load, mode);
    case 8: return transfer_of<uint64_t>(is_load, mode);
  }
  return nullptr;
}

enum Atomic { ADD, MIN, MAX, AND, OR, XOR, EXCHANGE, COMPARE_AND_SWAP, INCREMENT, DECREMENT };

uint64_t updated(Mode mode, uint64_t old, uint64_t b, uint64_t c) {
  Type type = mode.type;
  bool is_less = type.is_signed() ? int64_t(old) < int64_t(b) : old < b;
  switch (mode.variant) {
    case ADD:
      if (!type.is_float()) return old + b;
      return float_bits(float_value(old, type) + float_value(b, type), type, Rounding::Nearest);
    case MIN: return is_less ? old : b;
    case MAX: return is_less ? b : old;
    case AND: return old & b;
    case OR: return old | b;
    case XOR: return old ^ b;
    case EXCHANGE: return b;
    case COMPARE_AND_SWAP: return old == b ? c : old;
    case INCREMENT: return old >= b ? 0 : old + 1;
    default: return old == 0 || old > b ? b : old - 1;
  }
}

void update_atomically(Warp &warp, const Instruction &instruction, Mask mask) {
  const Mode mode = instruction.mode;
  for (int lane : LanesOf{mask}) {
    auto value = [&](int position) { return warp.get(instruction.operands[position], lane); };
    char *place = warp.locate(lane, mode.space, value(0) + instruction.offset, mode.type.bytes(),
                              Access::Atomic);
    uint64_t old = 0;
    memcpy(&old, place, mode.type.bytes());
    uint64_t result = updated(mode, extended(old, mode.type), extended(value(2), mode.type),
                              extended(value(3), mode.type));
    memcpy(place, &result, mode.type.bytes());
    warp.set(instruction.operands[1], lane, old);
  }
}

// The bytes arrive at once, but any access to them before the wait is reported.
void start_copy(Warp &warp, const Instruction &instruction, Mask mask) {
  unsigned bytes = instruction.mode.count;
  for (int lane : LanesOf{mask}) {
    auto value = [&](int position) { return warp.get(instruction.operands[position], lane); };
    char *to = warp.locate(lane, Space::Shared, value(0) + instruction.offset, bytes,
                           Access::CopyStart);
    uint64_t source = value(1) + value(2);
    uint32_t taken = value(3);
    if (taken > bytes) fail(CUDA_ERROR_LAUNCH_FAILED, "its src-size is %u of %u", taken, bytes);
    if (taken && source % bytes)
      fail(CUDA_ERROR_MISALIGNED_ADDRESS, "misaligned in global memory: %u bytes at %#lx", bytes,
           source);
    memset(to, 0, bytes);
    for (unsigned done = 0, piece; done < taken; done += piece) {
      piece = std::bit_floor(taken - done);
      auto from = warp.locate_read(lane, Space::Global, source + done, piece, Access::Read);
      memcpy(to + done, from, piece);
    }
    warp.copies.push_back({uint32_t(to - warp.block.shared.data()), warp.committed_groups[lane],
                           uint8_t(bytes), uint8_t(lane)});
  }
}

void commit_copies(Warp &warp, const Instruction &, Mask mask) {
  for (int lane : LanesOf{mask}) ++warp.committed_groups[lane];
}

void wait_for_copies(Warp &warp, const Instruction &instruction, Mask mask) {
  uint32_t may_remain = warp.get(instruction.operands[0], 0);
  std::erase_if(warp.copies, [&](const Warp::PendingCopy &copy) {
    if (!(mask >> copy.lane & 1) || warp.committed_groups[copy.lane] - copy.group <= may_remain)
      return false;
    warp.block.shared_shadow.visit(copy.offset, copy.bytes, Access::CopyEnd,
                                   warp.thread(copy.lane), instruction.line);
    return true;
  });
}

Space take_space(Decoding &d) {
  static const Space spaces[] = {Space::Generic, Space::Global, Space::Global,   Space::Shared,
                                 Space::Shared,  Space::Local,  Space::Parameter};
  return spaces[d.take_one_of({"global", "const", "shared", "shared::cta", "local", "param"}) + 1];
}

void take_cache_hints(Decoding &d) {
  d.take_one_of({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.take_one_of({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  d.take_one_of({"L2::64B", "L2::128B", "L2::256B"});
}

// NVRTC widens three neighbouring loads to four, even past the end of an array, and never uses the
// extra element. Only those that are used are checked, apart from the alignment of the whole.
bool emit_used_elements(Decoding &d, const Instruction &whole) {
  Instruction check = whole;
  check.run = [](Warp &warp, const Instruction &instruction, Mask mask) {
    const Mode mode = instruction.mode;
    for (int lane : LanesOf{mask}) {
      warp.current_lane = lane;
      check_alignment(mode.space, warp.get(instruction.operands[0], lane) + instruction.offset,
                      mode.type.bytes() * mode.count);
    }
  };
  d.emit(check);
  for (int element = 0; element < whole.mode.count; ++element) {
    Instruction one = whole;
    one.mode.count = 1, one.operands[1] = whole.operands[1 + element];
    one.run = transfer(true, one.mode);
    one.offset += element * whole.mode.type.bytes();
    if (d.is_named_elsewhere(d.syntax(0).words[element])) d.emit(one);
  }
  return true;
}

bool decode_transfer(Decoding &d) {
  Instruction &made = d.instruction;
  bool is_load = d.name != "st";
  made.mode.space = take_space(d);
  made.mode.count = 1 << (d.take_one_of({"v2", "v4"}) + 1);
  made.mode.variant = uint8_t(d.take("nc") ? Access::ReadOnlyRead : Access::Read);
  take_cache_hints(d), d.take("volatile");
  made.operands[0] = d.operand(is_load), made.offset = d.syntax(is_load).offset;
  for (int element = 0; element < made.mode.count; ++element)
    made.operands[1 + element] = d.operand(!is_load, element);
  made.run = transfer(is_load, made.mode);
  if (!made.run) return false;
  auto is_used = [&](auto &word) { return d.is_named_elsewhere(word); };
  if (is_load && made.mode.count > 1 && !std::ranges::all_of(d.syntax(0).words, is_used))
    return emit_used_elements(d, made);
  return d.emit(made);
}

bool decode_atomic(Decoding &d) {
  Mode &mode = d.instruction.mode;
  int operation =
      d.take_one_of({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  if (operation < 0 || mode.type.count > 1) return false;
  d.take("relaxed"), d.take("noftz"), d.take_one_of({"cta", "gpu", "sys"});
  mode.space = take_space(d), mode.variant = operation;
  size_t address = d.name == "atom";
  d.instruction.offset = d.syntax(address).offset;
  return d.emit(update_atomically,
                {d.operand(address), address ? d.operand(0) : Operand{DISCARDED, true},
                 d.operand(address + 1), d.operand(d.operand_count() - 1)});
}

bool decode_asynchronous_copy(Decoding &d) {
  if (d.take("commit_group")) return d.emit(commit_copies);
  if (d.take("wait_group")) return d.emit(wait_for_copies);
  if (d.take("wait_all")) return d.emit(commit_copies) && d.emit(wait_for_copies, {d.constant(0)});
  if (!d.take("global") || take_space(d) != Space::Shared) return false;
  take_cache_hints(d);
  // A predicate there would be ignore-src, which is not src-size.
  if (d.operand_count() > 3 && d.operand(3).is_predicate) return false;
  d.instruction.mode.count = literal_bits(d.syntax(2).words[0]).value_or(0);
  d.instruction.offset = d.syntax(0).offset;
  return d.instruction.mode.count &&
         d.emit(start_copy, {d.operand(0), d.operand(1), d.constant(d.syntax(1).offset),
                             d.operand(d.operand_count() - 1)});
}

}  // namespace

bool decode_memory(Decoding &d) {
  if (d.name == "ld" || d.name == "ldu" || d.name == "st") return decode_transfer(d);
  if (d.name == "atom" || d.name == "red") return decode_atomic(d);
  return d.name == "cp" && d.take("async") && decode_asynchronous_copy(d);
}
