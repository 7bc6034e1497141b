// Makes a handler from a function of one lane's values.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>
#include <utility>

#include "decoding.h"
#include "execution.h"

template <class T> inline T from_bits(uint64_t bits) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<float>(uint32_t(bits));
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<double>(bits);
  else return T(bits);
}

template <class T> inline uint64_t to_bits(T value) {
  if constexpr (std::is_same_v<T, float>) return std::bit_cast<uint32_t>(value);
  else if constexpr (std::is_same_v<T, double>) return std::bit_cast<uint64_t>(value);
  else return uint64_t(value);
}

// Keeps a type's own bits, and extends them as its sign says.
inline uint64_t extended(uint64_t bits, Type type) {
  int spare = 64 - type.bits * type.count;
  return type.is_signed() ? uint64_t(int64_t(bits << spare) >> spare) : bits << spare >> spare;
}

inline void store_lanes(uint32_t *__restrict to, const uint32_t *__restrict from, Mask mask) {
  if (mask == ALL_LANES) memcpy(to, from, sizeof(Slot));
  else
    for (int lane = 0; lane < LANES; ++lane) {
      uint32_t chosen = -(mask >> lane & 1);
      to[lane] = (from[lane] & chosen) | (to[lane] & ~chosen);
    }
}

template <class T> inline T lane_value(const Slot *slot, int lane) {
  if constexpr (sizeof(T) == 8)
    return from_bits<T>(slot[0].lanes[lane] | uint64_t(slot[1].lanes[lane]) << 32);
  else return from_bits<T>(slot[0].lanes[lane]);
}

template <class Function, class Result, class... Sources, size_t... positions>
inline void run_lanes(Warp &warp, const Instruction &instruction, Mask mask,
                      std::index_sequence<positions...>) {
  const Slot *sources[] = {&warp.slots[instruction.operands[1 + positions].slot]...};
  const Mode mode = instruction.mode;
  Slot low, high;
  for (int lane = 0; lane < LANES; ++lane) {
    Result result;
    if constexpr (std::is_invocable_v<Function, Sources...>)
      result = Function{}(lane_value<Sources>(sources[positions], lane)...);
    else result = Function{}(mode, lane_value<Sources>(sources[positions], lane)...);
    low.lanes[lane] = to_bits(result);
    if constexpr (sizeof(Result) == 8) high.lanes[lane] = to_bits(result) >> 32;
  }
  Slot *destination = &warp.slots[instruction.operands[0].slot];
  store_lanes(destination[0].lanes, low.lanes, mask);
  if constexpr (sizeof(Result) == 8)
    if (instruction.operands[0].is_wide) store_lanes(destination[1].lanes, high.lanes, mask);
}

// Inactive lanes are computed too, so that the loop is vectorised, and so the function must not
// trap. It may take the `Mode` first.
template <class Result, class... Sources, class Function> Handler lanewise(Function) {
  return [](Warp &warp, const Instruction &instruction, Mask mask) {
    run_lanes<Function, Result, Sources...>(warp, instruction, mask,
                                            std::index_sequence_for<Sources...>{});
  };
}

// Calls `make` with a value of the C++ type. A float's bits count as unsigned.
template <class Make> Handler for_integer(Type type, Make make) {
  switch (type.bits * type.count) {
    case 16: return type.is_signed() ? make(int16_t()) : make(uint16_t());
    case 32: return type.is_signed() ? make(int32_t()) : make(uint32_t());
    case 64: return type.is_signed() ? make(int64_t()) : make(uint64_t());
  }
  return nullptr;
}

// For operations whose low bits depend on neither the sign nor the upper bits.
template <class Make> Handler for_width(Type type, Make make) {
  return type.bits == 64 ? make(uint64_t()) : make(uint32_t());
}
