// A kernel once it is decoded, with its calls inlined.
#pragma once

#include <map>

#include "ptx_syntax.h"

constexpr int LANES = 32;
using Mask = uint32_t;
constexpr Mask ALL_LANES = ~0u;

// A place in a warp's registers. A wide one has its upper half in the next slot.
struct Operand {
  uint32_t slot : 30 = 0;
  uint32_t is_wide : 1 = 0;
  uint32_t is_predicate : 1 = 0;
};

enum class Space : uint8_t { Generic, Global, Shared, Local, Parameter };
enum class Rounding : uint8_t { Nearest, Zero, Down, Up, NearestAway };

// What the modifiers say. Each family of instructions reads the fields that it set.
struct Mode {
  Type type, source;
  Space space = Space::Generic;
  Rounding rounding = Rounding::Nearest;
  uint8_t variant = 0, count = 0;
  bool flushes = false, saturates = false;
};

enum class Flow : uint8_t {
  Next,
  Branch,
  Exit,
  Members,    // Waits for the lanes that `members` names.
  WholeWarp,  // Waits for all of the warp.
  Barrier,    // Waits for all of the block.
};

struct Warp;
struct Instruction;
using Handler = void (*)(Warp &, const Instruction &, Mask);

struct Instruction {
  Handler run = nullptr;
  Handler inner = nullptr;  // What `run` wraps, if anything.
  Flow flow = Flow::Next;
  bool has_guard = false, is_guard_negated = false;
  Mode mode;
  Operand guard, members;
  uint32_t target = 0, line = 0;
  int32_t offset = 0;
  Operand operands[14];
};

// Shared, local and parameter variables lie far apart, so that no overrun reaches a neighbour.
struct Variable {
  static constexpr int SPACING_BITS = 20;
  static constexpr uint64_t GENERIC_WINDOW = 0xffff0000'00000000;

  std::string name;
  Space space;
  bool is_per_thread, is_dynamic;
  uint32_t address, bytes;
  uint32_t offset;  // In the storage of its block, thread or launch.
};

// The first slots hold these.
enum Special { THREAD_ID = 0, THREADS = 3, BLOCK_ID = 6, BLOCKS = 9, LANE_ID = 12, DYNAMIC_BYTES,
               CARRY, DISCARDED, FIRST_FREE_SLOT = DISCARDED + 2 };

struct Kernel {
  std::string name;
  std::vector<Instruction> code;
  std::vector<Variable> variables;  // The parameters come first.
  std::map<uint64_t, Operand> constants;
  uint32_t slots = FIRST_FREE_SLOT, max_threads = 0;
  uint32_t parameter_count = 0, parameter_bytes = 0, shared_bytes = 0, local_bytes = 0;
  std::map<uint32_t, std::string> opcodes;  // By line, for messages.
};

// `globals` has the device addresses of the module's .global and .const variables.
Kernel decode_kernel(const ModuleSyntax &, const FunctionSyntax &,
                     const std::map<std::string, uint64_t> &globals);
