// PTX as it is written, before any name is resolved.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

struct Type {
  enum Kind : uint8_t { Bits, Unsigned, Signed, Float, BrainFloat, TensorFloat, Predicate };
  Kind kind = Bits;
  uint8_t bits = 0;
  uint8_t count = 1;  // Two for f16x2 and bf16x2.

  static std::optional<Type> named(std::string_view name);
  bool is_float() const { return kind == Float || kind == BrainFloat || kind == TensorFloat; }
  bool is_signed() const { return kind == Signed; }
  unsigned bytes() const { return bits * count / 8; }
};

struct Declaration {
  std::string space, name;
  Type type;
  uint32_t alignment = 0, bytes = 0;
  uint32_t numbered = 0;  // `%r<5>` declares five registers.
  bool is_unsized = false;
  std::vector<char> initial;
};

struct OperandSyntax {
  std::vector<std::string> words;  // Several for `{a, b}`, `(a, b)` and `a|b`.
  int64_t offset = 0;
  bool is_negated = false;
};

struct Statement {
  enum Kind { Instruction, Label, Variable, Scope };
  Kind kind = Instruction;
  int line = 0;
  std::string word, guard;
  bool is_guard_negated = false;
  std::vector<OperandSyntax> operands;
  Declaration declared;
  std::vector<Statement> body;
};

struct FunctionSyntax {
  std::string name;
  bool is_kernel = false;
  std::vector<Declaration> results, parameters;
  uint32_t max_threads = 1024;
  std::vector<Statement> body;
};

struct ModuleSyntax {
  int architecture = 0;
  std::vector<Declaration> variables;
  std::vector<FunctionSyntax> functions;
};

ModuleSyntax parse_ptx(std::string_view text);

// The bits of an integer, or of a float that is written in hexadecimal.
std::optional<uint64_t> literal_bits(const std::string &word);
