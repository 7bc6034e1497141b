// Converts float16, bfloat16 and TF32, and rounds as an instruction says.
#pragma once

#include <bit>

#include "kernel.h"

inline float from_float16(uint16_t bits) {
  uint32_t sign = uint32_t(bits & 0x8000) << 16, rest = bits & 0x7fff;
  uint32_t magnitude = rest >= 0x7c00  ? rest << 13 | 0x7f800000
                       : rest >= 0x400 ? (rest << 13) + ((127 - 15) << 23)
                                       : std::bit_cast<uint32_t>(int32_t(rest) * 0x1p-24f);
  return std::bit_cast<float>(sign | magnitude);
}

inline float from_bfloat16(uint16_t bits) { return std::bit_cast<float>(uint32_t(bits) << 16); }

// These take one element of any float type.
double float_value(uint64_t bits, Type);
uint64_t float_bits(double value, Type, Rounding);

double round_to_integer(double value, Rounding);

// Runs the instruction's inner handler with the processor in its rounding mode.
void run_rounded(Warp &, const Instruction &, Mask);
