// mov, selp and cvta.
#include "lanewise.h"

static void pack(Warp &warp, const Instruction &instruction, Mask mask) {
  int count = instruction.mode.count, bits = instruction.mode.type.bits / count;
  for (int lane : LanesOf{mask}) {
    uint64_t whole = 0;
    for (int part = 0; part < count; ++part)
      whole |= (warp.get(instruction.operands[1 + part], lane) & ((1ul << bits) - 1))
               << part * bits;
    warp.set(instruction.operands[0], lane, whole);
  }
}

static void unpack(Warp &warp, const Instruction &instruction, Mask mask) {
  int count = instruction.mode.count, bits = instruction.mode.type.bits / count;
  for (int lane : LanesOf{mask}) {
    uint64_t whole = warp.get(instruction.operands[count], lane);
    for (int part = 0; part < count; ++part)
      warp.set(instruction.operands[part], lane, whole >> part * bits & ((1ul << bits) - 1));
  }
}

static bool emit_offset_copy(Decoding &d, uint64_t offset) {
  Handler add = for_width(d.instruction.mode.type, []<class T>(T) {
    return lanewise<T, T, T>([](T a, T b) { return a + b; });
  });
  return d.emit(add, {d.operand(0), d.operand(1), d.constant(d.syntax(1).offset + offset)});
}

bool decode_moves(Decoding &d) {
  Mode &mode = d.instruction.mode;
  if (d.name == "mov") {
    size_t results = d.syntax(0).words.size(), sources = d.syntax(1).words.size();
    mode.count = std::max(results, sources);
    return mode.count > 1 ? d.emit(results > 1 ? unpack : pack) : emit_offset_copy(d, 0);
  }
  if (d.name == "selp")
    return d.emit(for_width(mode.type, []<class T>(T) {
      return lanewise<T, T, T, uint32_t>([](T a, T b, uint32_t c) { return c & 1 ? a : b; });
    }));
  if (d.name == "cvta") {
    int space = d.take_one_of({"global", "const", "shared", "local", "param"});
    uint64_t window = space < 2 ? 0 : Variable::GENERIC_WINDOW;
    return space >= 0 && emit_offset_copy(d, d.take("to") ? -window : window);
  }
  return false;
}
