#include "narrow_floats.h"

#include <cfenv>
#include <cmath>

#include "lanewise.h"

double float_value(uint64_t bits, Type type) {
  if (type.bits == 64) return from_bits<double>(bits);
  if (type.bits == 32) return from_bits<float>(bits);
  return type.kind == Type::Float ? from_float16(bits) : from_bfloat16(bits);
}

double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::Zero: return std::trunc(value);
    case Rounding::Down: return std::floor(value);
    case Rounding::Up: return std::ceil(value);
    case Rounding::NearestAway: return std::round(value);
    default: return std::nearbyint(value);
  }
}

uint64_t float_bits(double value, Type type, Rounding rounding) {
  if (type.bits == 64) return to_bits(value);
  bool is_half = type.kind == Type::Float && type.bits == 16;
  int fraction_bits = type.kind == Type::BrainFloat                ? 7
                      : is_half || type.kind == Type::TensorFloat ? 10
                                                                  : 23;
  int bias = is_half ? 15 : 127, stored_bits = fraction_bits + (is_half ? 5 : 8);
  int padding = type.bits - 1 - stored_bits;
  if (std::isnan(value)) return ((1u << stored_bits) - 1) << padding;

  bool is_negative = std::signbit(value);
  uint64_t infinity = uint64_t(2 * bias + 1) << fraction_bits, magnitude = infinity;
  if (!std::isinf(value)) {
    int exponent = std::max(int(to_bits(value) >> 52 & 0x7ff) - 1023, 1 - bias);
    double step_count = value * from_bits<double>(uint64_t(1023 + fraction_bits - exponent) << 52);
    // The leading one, and any carry out of the fraction, add to the exponent's field.
    magnitude = (uint64_t(exponent + bias - 1) << fraction_bits) +
                uint64_t(std::fabs(round_to_integer(step_count, rounding)));
    bool stays_finite =
        rounding == Rounding::Zero || rounding == (is_negative ? Rounding::Up : Rounding::Down);
    magnitude = std::min(magnitude, infinity - stays_finite);
  }
  return (uint64_t(is_negative) << stored_bits | magnitude) << padding;
}

void run_rounded(Warp &warp, const Instruction &instruction, Mask mask) {
  static const int modes[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};
  fesetround(modes[int(instruction.mode.rounding)]);
  instruction.inner(warp, instruction, mask);
  fesetround(FE_TONEAREST);
}
