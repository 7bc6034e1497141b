// What the families of instructions are given, to decode one statement.
#pragma once

#include <initializer_list>

#include "kernel.h"

class KernelBuilder;

class Decoding {
 public:
  Decoding(KernelBuilder &builder, const Statement &statement);

  const Statement &statement;
  std::string_view name;
  std::vector<Type> types;
  Instruction instruction;  // Its mode starts with the first and last of `types`.

  // A modifier that nothing takes makes the instruction unknown.
  bool take(std::string_view modifier);
  // Gives the position of the one that is there, or -1.
  int take_one_of(std::initializer_list<std::string_view> modifiers);
  bool is_understood() const { return modifiers.empty(); }

  size_t operand_count() const { return statement.operands.size(); }
  const OperandSyntax &syntax(size_t position) const;
  Operand operand(size_t position, size_t word = 0);
  Operand constant(uint64_t bits);
  Operand temporary();
  bool is_named_elsewhere(const std::string &word) const;

  // Resolves every word of every operand, in order.
  Instruction with_operands();
  // These return true, so that a decoder can end with them.
  bool emit(const Instruction &);
  bool emit(Handler handler);
  bool emit(Handler handler, std::initializer_list<Operand> operands);

 private:
  KernelBuilder &builder;
  std::vector<std::string_view> modifiers;
};

// Each returns false if the instruction is not one of its own.
bool decode_moves(Decoding &);
bool decode_comparisons(Decoding &);
bool decode_integers(Decoding &);
bool decode_bits(Decoding &);
bool decode_floats(Decoding &);
bool decode_conversions(Decoding &);
bool decode_memory(Decoding &);
bool decode_collectives(Decoding &);
bool decode_matrices(Decoding &);
