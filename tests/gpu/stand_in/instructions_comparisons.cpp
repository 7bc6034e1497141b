// setp, set and testp. A predicate is the lowest bit of its lane.
#include <cmath>

#include "lanewise.h"
#include "narrow_floats.h"

namespace {

enum Relation { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

// Gives the relations for which the comparison holds, or -1.
int take_relations(Decoding &d) {
  // Each is at the position that its relations add up to, less one.
  int found = d.take_one_of({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ", "leu",
                             "gtu", "neu", "geu"});
  if (found >= 0) return found + 1;
  static const int relations[] = {-1, LESS, LESS | EQUAL, GREATER, GREATER | EQUAL};
  return relations[d.take_one_of({"lo", "ls", "hi", "hs"}) + 1];
}

template <class T> uint32_t holds(Mode mode, T a, T b) {
  int relation = (a < b) * LESS | (a == b) * EQUAL | (a > b) * GREATER;
  return ((relation | (relation == 0) * UNORDERED) & mode.variant) != 0;
}

Handler comparison(Mode mode) {
  auto direct = []<class T>(T) {
    return lanewise<uint32_t, T, T>([](Mode mode, T a, T b) { return holds(mode, a, b); });
  };
  Type type = mode.source;
  if (!type.is_float()) return for_integer(type, direct);
  if (type.count > 1) return nullptr;
  if (type.bits == 64) return direct(double());
  if (type.bits == 32 && !mode.flushes) return direct(float());
  return lanewise<uint32_t, uint32_t, uint32_t>([](Mode mode, uint32_t a, uint32_t b) {
    auto value = [&](uint32_t bits) {
      double exact = float_value(bits, mode.source);
      double least = mode.source.bits == 16 ? 0x1p-14 : 0x1p-126;
      return mode.flushes && std::fabs(exact) < least ? 0 : exact;
    };
    return holds(mode, value(a), value(b));
  });
}

bool decode_class_test(Decoding &d) {
  int test = d.take_one_of({"finite", "infinite", "number", "notanumber", "normal", "subnormal"});
  d.instruction.mode.variant = test;
  auto make = []<class T>(T) {
    return lanewise<uint32_t, T>([](Mode mode, T a) {
      bool answers[] = {std::isfinite(a),
                        std::isinf(a),
                        !std::isnan(a),
                        std::isnan(a),
                        std::isnormal(a) || a == 0,
                        std::fpclassify(a) == FP_SUBNORMAL};
      return answers[mode.variant];
    });
  };
  return test >= 0 && d.emit(d.instruction.mode.type.bits == 64 ? make(double()) : make(float()));
}

}  // namespace

bool decode_comparisons(Decoding &d) {
  if (d.name == "testp") return decode_class_test(d);
  if (d.name != "setp" && d.name != "set") return false;
  Mode &mode = d.instruction.mode;
  int relations = take_relations(d);
  if (relations < 0 || d.syntax(0).words.size() > 1) return false;
  mode.variant = relations, mode.flushes = d.take("ftz");
  if (d.name == "setp") return d.emit(comparison(mode));
  Operand answer = d.temporary();
  uint32_t truth = mode.type.is_float() ? float_bits(1, mode.type, Rounding::Nearest) : ~0u;
  return d.emit(comparison(mode), {answer, d.operand(1), d.operand(2)}) &&
         d.emit(
             lanewise<uint32_t, uint32_t, uint32_t>([](uint32_t a, uint32_t b) { return a * b; }),
             {d.operand(0), answer, d.constant(truth)});
}
