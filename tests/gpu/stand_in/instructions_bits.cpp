// Logic, shifts and bit fields.
#include "lanewise.h"

namespace {

using Word = uint32_t;

uint64_t low_bits(unsigned count) { return count >= 64 ? ~0ul : (1ul << count) - 1; }

uint64_t extract_field(Type type, uint64_t a, uint8_t start, uint8_t length) {
  if (!length) return 0;
  a = extended(a, type);
  uint64_t shifted = type.is_signed() ? int64_t(a) >> std::min<int>(start, 63)
                     : start < 64     ? a >> start
                                      : 0;
  return extended(shifted, {type.kind, std::min<uint8_t>(length, 64)});
}

Word permute_bytes(Word a, Word b, Word selectors) {
  uint64_t bytes = uint64_t(b) << 32 | a;
  Word result = 0;
  for (int place = 0; place < 4; ++place, selectors >>= 4) {
    int8_t byte = bytes >> (selectors & 7) * 8;
    result |= Word(uint8_t(selectors & 8 ? byte >> 7 : byte)) << place * 8;
  }
  return result;
}

Word look_up(Word a, Word b, Word c, Word table) {
  Word result = 0;
  for (int row = 0; row < 8; ++row)
    if (table >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  return result;
}

enum FunnelVariant { LEFT = 1, CLAMPS = 2 };

Word funnel_shift(Mode mode, Word low, Word high, Word count) {
  uint64_t both = uint64_t(high) << 32 | low;
  count = mode.variant & CLAMPS ? std::min(count, 32u) : count & 31;
  return mode.variant & LEFT ? both << count >> 32 : both >> count;
}

template <class T> Handler of_either_width(Decoding &d) {
  constexpr Word bits = 8 * sizeof(T);
  if (d.name == "and") return lanewise<T, T, T>([](T a, T b) { return a & b; });
  if (d.name == "or") return lanewise<T, T, T>([](T a, T b) { return a | b; });
  if (d.name == "xor") return lanewise<T, T, T>([](T a, T b) { return a ^ b; });
  if (d.name == "not") return lanewise<T, T>([](T a) { return ~a; });
  if (d.name == "shl")
    return lanewise<T, T, Word>([](T a, Word count) { return count < bits ? a << count : 0; });
  if (d.name == "popc") return lanewise<Word, T>([](T a) { return std::popcount(a); });
  if (d.name == "clz") return lanewise<Word, T>([](T a) { return std::countl_zero(a); });
  if (d.name == "brev")
    return lanewise<T, T>([](T a) {
      T reversed = 0;
      for (Word bit = 0; bit < bits; ++bit) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  if (d.name == "bfind") {
    d.instruction.mode.variant = d.take("shiftamt");
    return lanewise<Word, T>([](Mode mode, T a) {
      Word zeros = std::countl_zero(mode.type.is_signed() && a >> (bits - 1) ? ~a : a);
      return zeros == bits ? ~0u : mode.variant ? zeros : bits - 1 - zeros;
    });
  }
  if (d.name == "bfe")
    return lanewise<T, T, Word, Word>([](Mode mode, T a, Word start, Word length) {
      return extract_field(mode.type, a, start, length);
    });
  if (d.name == "bfi")
    return lanewise<T, T, T, uint8_t, uint8_t>([](T a, T b, uint8_t start, uint8_t length) {
      T field = start < bits ? low_bits(length) << start : 0;
      return (b & ~field) | (a << start % bits & field);
    });
  return nullptr;
}

}  // namespace

bool decode_bits(Decoding &d) {
  Mode &mode = d.instruction.mode;
  if (d.name == "shr")
    return d.emit(for_integer(mode.type, []<class T>(T) {
      return lanewise<T, T, Word>([](T a, Word count) {
        constexpr Word last = 8 * sizeof(T) - 1;
        return count > last && !std::is_signed_v<T> ? 0 : a >> std::min(count, last);
      });
    }));
  if (d.name == "prmt")
    return d.emit(lanewise<Word, Word, Word, Word>(
        [](Word a, Word b, Word c) { return permute_bytes(a, b, c); }));
  if (d.name == "lop3")
    return d.emit(lanewise<Word, Word, Word, Word, Word>(
        [](Word a, Word b, Word c, Word table) { return look_up(a, b, c, table); }));
  if (d.name == "shf") {
    mode.variant = (d.take_one_of({"r", "l"}) == 1) * LEFT |
                   (d.take_one_of({"wrap", "clamp"}) == 1) * CLAMPS;
    return d.emit(lanewise<Word, Word, Word, Word>(
        [](Mode mode, Word a, Word b, Word c) { return funnel_shift(mode, a, b, c); }));
  }
  Handler handler = mode.type.bits == 64 ? of_either_width<uint64_t>(d) : of_either_width<Word>(d);
  return handler && d.emit(handler);
}
