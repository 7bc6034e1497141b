// Integer arithmetic. The library is built with -fwrapv.
#include "lanewise.h"

namespace {

template <class T>
using Doubled = std::conditional_t<
    sizeof(T) == 8, std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>,
    std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;

enum CarryVariant { TAKES_CARRY = 1, GIVES_CARRY = 2, SUBTRACTS = 4 };

void add_with_carry(Warp &warp, const Instruction &instruction, Mask mask) {
  int variant = instruction.mode.variant;
  Type type{Type::Unsigned, instruction.mode.type.bits};
  for (int lane : LanesOf{mask}) {
    uint32_t &carry = warp.slots[CARRY].lanes[lane];
    unsigned __int128 a = extended(warp.get(instruction.operands[1], lane), type),
                      b = extended(warp.get(instruction.operands[2], lane), type);
    if (variant & TAKES_CARRY) b += carry;
    unsigned __int128 sum = variant & SUBTRACTS ? a - b : a + b;
    warp.set(instruction.operands[0], lane, sum);
    if (variant & GIVES_CARRY) carry = sum >> type.bits & 1;
  }
}

Handler sum(Type type) {
  return for_width(type,
                   []<class T>(T) { return lanewise<T, T, T>([](T a, T b) { return a + b; }); });
}

Handler product(Decoding &d, Type type, bool is_wide) {
  if (is_wide && type.bits < 64)
    return for_integer(type, []<class T>(T) {
      return lanewise<uint64_t, T, T>([](T a, T b) { return Doubled<T>(a) * b; });
    });
  if (d.take("hi"))
    return for_integer(type, []<class T>(T) {
      return lanewise<T, T, T>([](T a, T b) { return Doubled<T>(a) * b >> 8 * sizeof(T); });
    });
  if (!d.take("lo")) return nullptr;
  return for_width(type,
                   []<class T>(T) { return lanewise<T, T, T>([](T a, T b) { return a * b; }); });
}

bool decode_sums_and_products(Decoding &d) {
  Mode &mode = d.instruction.mode;
  bool takes_carry = d.name.ends_with('c'), subtracts = d.name.starts_with("sub");
  bool is_wide = d.take("wide");
  mode.variant = takes_carry * TAKES_CARRY | d.take("cc") * GIVES_CARRY;
  bool has_carry = mode.variant;
  mode.variant |= subtracts * SUBTRACTS;
  if (d.name == "mul") return d.emit(product(d, mode.type, is_wide));
  if (d.name.starts_with("mad")) {
    Operand multiplied = d.temporary();
    Type summed{mode.type.kind, uint8_t(mode.type.bits << is_wide)};
    return d.emit(product(d, mode.type, is_wide), {multiplied, d.operand(1), d.operand(2)}) &&
           d.emit(has_carry ? add_with_carry : sum(summed),
                  {d.operand(0), multiplied, d.operand(3)});
  }
  if (has_carry) return d.emit(add_with_carry);
  if (!subtracts) return d.emit(sum(mode.type));
  return d.emit(for_width(mode.type, []<class T>(T) {
    return lanewise<T, T, T>([](T a, T b) { return a - b; });
  }));
}

uint32_t dot_of_bytes(Mode mode, uint32_t a, uint32_t b, uint32_t sum) {
  for (int shift = 0; shift < 32; shift += 8)
    sum += extended(a >> shift, {mode.type.kind, 8}) * extended(b >> shift, {mode.source.kind, 8});
  return sum;
}

// The variant is the bit of `b` at which its two bytes start.
uint32_t dot_of_halves(Mode mode, uint32_t a, uint32_t b, uint32_t sum) {
  for (int half = 0; half < 2; ++half)
    sum += extended(a >> 16 * half, {mode.type.kind, 16}) *
           extended(b >> (mode.variant + 8 * half), {mode.source.kind, 8});
  return sum;
}

}  // namespace

bool decode_integers(Decoding &d) {
  Type type = d.instruction.mode.type;
  if (d.types.empty() || type.is_float()) return false;
  for (auto name : {"add", "addc", "sub", "subc", "mul", "mad", "madc"})
    if (d.name == name) return decode_sums_and_products(d);
  if (d.name == "dp4a")
    return d.emit(lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
        [](Mode mode, uint32_t a, uint32_t b, uint32_t c) { return dot_of_bytes(mode, a, b, c); }));
  if (d.name == "dp2a") {
    d.instruction.mode.variant = d.take("lo") ? 0 : 16 * d.take("hi");
    return d.emit(lanewise<uint32_t, uint32_t, uint32_t, uint32_t>(
        [](Mode mode, uint32_t a, uint32_t b, uint32_t c) { return dot_of_halves(mode, a, b, c); }));
  }
  return d.emit(for_integer(type, [&]<class T>(T) -> Handler {
    if (d.name == "neg") return lanewise<T, T>([](T a) { return -a; });
    if (d.name == "abs") return lanewise<T, T>([](T a) { return a < 0 ? -a : a; });
    if (d.name == "min") return lanewise<T, T, T>([](T a, T b) { return a < b ? a : b; });
    if (d.name == "max") return lanewise<T, T, T>([](T a, T b) { return a > b ? a : b; });
    // The manual leaves a division by zero unspecified.
    if (d.name == "div")
      return lanewise<T, T, T>([](T a, T b) -> T {
        return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(-a) : T(a / b);
      });
    if (d.name == "rem")
      return lanewise<T, T, T>([](T a, T b) -> T {
        return b == 0 ? T(-1) : std::is_signed_v<T> && b == T(-1) ? T(0) : T(a % b);
      });
    return nullptr;
  }));
}
