// Barriers, shuffles and votes. By the time that a handler runs, all its lanes have arrived.
#include "lanewise.h"

namespace {

void synchronise_warp(Warp &warp, const Instruction &instruction, Mask mask) {
  while (mask) {
    Mask members = warp.get(instruction.members, std::countr_zero(mask));
    warp.block.ordering.synchronise_lanes(warp.index, members);
    mask &= ~members;
  }
}

enum Shuffle { UP, DOWN, BUTTERFLY, INDEX };

// It moves registers, and orders no memory.
void shuffle(Warp &warp, const Instruction &instruction, Mask mask) {
  Slot values = warp.slots[instruction.operands[2].slot];
  for (int lane : LanesOf{mask}) {
    int b = warp.get(instruction.operands[3], lane) & 31,
        c = warp.get(instruction.operands[4], lane);
    int segment = c >> 8 & 31, first = lane & segment, bound = first | (c & 31 & ~segment);
    int sources[] = {lane - b, lane + b, lane ^ b, first | (b & ~segment)};
    int source = sources[instruction.mode.variant];
    bool is_in_range = instruction.mode.variant == UP ? source >= bound : source <= bound;
    if (!is_in_range) source = lane;
    bool is_defined = (warp.get(instruction.members, lane) & mask) >> source & 1;
    warp.set(instruction.operands[0], lane, is_defined ? values.lanes[source] : ~0u);
    warp.set(instruction.operands[1], lane, is_in_range);
  }
}

void vote(Warp &warp, const Instruction &instruction, Mask mask) {
  Mask ayes = warp.true_lanes(instruction.operands[1]) ^ -Mask(instruction.mode.count);
  for (int lane : LanesOf{mask}) {
    Mask members = warp.get(instruction.members, lane) & mask, ballot = ayes & members;
    uint32_t results[] = {ballot == members, ballot != 0, ballot == members || !ballot, ballot};
    warp.set(instruction.operands[0], lane, results[instruction.mode.variant]);
  }
}

bool decode_barrier(Decoding &d) {
  if (d.take("warp")) {
    d.instruction.flow = Flow::Members, d.instruction.members = d.operand(0);
    return d.take("sync") && d.emit(synchronise_warp);
  }
  d.take("cta"), d.take("aligned");
  d.instruction.flow = Flow::Barrier;
  // A second operand would make it a barrier for some of the warps.
  return d.take("sync") && d.operand_count() == 1 && d.emit(d.instruction);
}

}  // namespace

bool decode_collectives(Decoding &d) {
  if (d.name == "bar" || d.name == "barrier") return decode_barrier(d);
  if (d.name == "activemask")
    return d.emit([](Warp &warp, const Instruction &instruction, Mask mask) {
      for (int lane : LanesOf{mask}) warp.set(instruction.operands[0], lane, mask);
    });
  if ((d.name != "shfl" && d.name != "vote") || !d.take("sync")) return false;
  int variant = d.name == "shfl" ? d.take_one_of({"up", "down", "bfly", "idx"})
                                 : d.take_one_of({"all", "any", "uni", "ballot"});
  if (variant < 0) return false;
  d.instruction.flow = Flow::Members, d.instruction.members = d.operand(d.operand_count() - 1);
  d.instruction.mode.variant = variant;
  if (d.name == "vote") {
    d.instruction.mode.count = d.syntax(1).is_negated;
    return d.emit(vote, {d.operand(0), d.operand(1)});
  }
  Operand is_in_range = d.syntax(0).words.size() > 1 ? d.operand(0, 1) : Operand{DISCARDED};
  return d.emit(shuffle, {d.operand(0), is_in_range, d.operand(1), d.operand(2), d.operand(3)});
}
