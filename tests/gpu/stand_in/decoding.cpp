// Resolves names, lays out variables, inlines calls and hands each instruction to its family.
#include "decoding.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "faults.h"

class KernelBuilder {
 public:
  Kernel kernel;
  std::unordered_map<std::string_view, int> mentions;  // In the function that is being decoded.

  KernelBuilder(const ModuleSyntax &module, const FunctionSyntax &function,
                const std::map<std::string, uint64_t> &globals)
      : module(module), globals(globals) {
    kernel.name = function.name, kernel.max_threads = function.max_threads;
    kernel.parameter_count = function.parameters.size();
    Names parameters;
    for (auto &declared : function.parameters)
      parameters[declared.name] = add_variable(declared, Space::Parameter, false);
    add_function(function, parameters);
    kernel.code.push_back({.flow = Flow::Exit});
    for (auto &instruction : kernel.code)
      if (instruction.flow == Flow::Branch) instruction.target = label_places[instruction.target];
  }

  Operand new_register(Type type = {Type::Bits, 64}) {
    Operand made{kernel.slots, type.bits == 64, type.kind == Type::Predicate};
    kernel.slots += 1 + made.is_wide;
    return made;
  }

  Operand constant(uint64_t bits) {
    auto [place, is_new] = kernel.constants.try_emplace(bits);
    if (is_new) place->second = new_register();
    return place->second;
  }

  Operand resolve(const std::string &word) {
    if (auto bits = literal_bits(word)) return constant(*bits);
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); ++scope)
      if (auto found = scope->find(word); found != scope->end()) return found->second;
    if (auto found = module_names.find(word); found != module_names.end()) return found->second;
    if (auto found = globals.find(word); found != globals.end()) return constant(found->second);
    // A module's shared array takes room only in the kernels that use it.
    for (auto &declared : module.variables)
      if (declared.name == word)
        return module_names[word] = add_variable(declared, Space::Shared, false);
    refuse("name " + word);
  }

  [[noreturn]] void refuse(const std::string &what) {
    fail(CUDA_ERROR_INVALID_PTX, "%s, PTX line %d: the stand-in does not know the %s",
         kernel.name.c_str(), line, what.c_str());
  }

 private:
  using Names = std::unordered_map<std::string, Operand>;  // A label's slot is its number.

  const ModuleSyntax &module;
  const std::map<std::string, uint64_t> &globals;
  Names module_names = special_names();
  std::vector<Names> scopes;
  std::vector<uint32_t> label_places;
  std::vector<const FunctionSyntax *> callers;
  uint32_t return_label = 0;
  int line = 0;

  static Names special_names() {
    Names names{{"%laneid", {LANE_ID}}, {"%dynamic_smem_size", {DYNAMIC_BYTES}},
                {"_", {DISCARDED, true}}};
    for (uint32_t axis = 0; axis < 3; ++axis) {
      std::string suffix{'.', "xyz"[axis]};
      names["%tid" + suffix] = {THREAD_ID + axis}, names["%ntid" + suffix] = {THREADS + axis};
      names["%ctaid" + suffix] = {BLOCK_ID + axis}, names["%nctaid" + suffix] = {BLOCKS + axis};
    }
    return names;
  }

  uint32_t new_label() {
    label_places.push_back(0);
    return label_places.size() - 1;
  }

  Operand add_variable(const Declaration &declared, Space space, bool is_per_thread) {
    constexpr uint32_t spacing = 1 << Variable::SPACING_BITS;
    if (kernel.variables.size() >= UINT32_MAX / spacing || declared.bytes >= spacing / 2)
      refuse("way to make room for " + declared.name);
    uint32_t &used = is_per_thread            ? kernel.local_bytes
                     : space == Space::Shared ? kernel.shared_bytes
                                              : kernel.parameter_bytes;
    used = (used + declared.alignment - 1) / declared.alignment * declared.alignment;
    // It is aligned no better than it asked to be.
    uint32_t address = kernel.variables.size() * spacing + spacing / 2 + declared.alignment;
    if (declared.is_unsized)
      for (auto &other : kernel.variables)
        if (other.is_dynamic) return constant(other.address);
    kernel.variables.push_back(
        {declared.name, space, is_per_thread, declared.is_unsized, address, declared.bytes, used});
    used += declared.bytes;
    return constant(address);
  }

  void declare(const Declaration &declared) {
    Names &names = scopes.back();
    if (declared.space == "reg") {
      if (!declared.numbered) names[declared.name] = new_register(declared.type);
      for (uint32_t number = 0; number < declared.numbered; ++number)
        names[declared.name + std::to_string(number)] = new_register(declared.type);
    } else if (declared.space == "shared")
      names[declared.name] = add_variable(declared, Space::Shared, false);
    else if (declared.space == "local")
      names[declared.name] = add_variable(declared, Space::Local, true);
    else if (declared.space == "param")
      names[declared.name] = add_variable(declared, Space::Parameter, true);
    else refuse("directive ." + declared.space);
  }

  void count_mentions(const std::vector<Statement> &body) {
    for (auto &statement : body) {
      count_mentions(statement.body);
      for (auto &operand : statement.operands)
        for (auto &word : operand.words) ++mentions[word];
    }
  }

  void add_function(const FunctionSyntax &function, const Names &parameters) {
    if (std::ranges::count(callers, &function)) refuse("recursive function " + function.name);
    callers.push_back(&function);
    uint32_t outer_return = return_label;
    return_label = new_label();
    auto outer_mentions = std::exchange(mentions, {});
    count_mentions(function.body);
    scopes.push_back(parameters);
    add_scope(function.body);
    scopes.pop_back();
    mentions = std::move(outer_mentions);
    label_places[return_label] = kernel.code.size();
    return_label = outer_return;
    callers.pop_back();
  }

  void add_scope(const std::vector<Statement> &body) {
    scopes.emplace_back();
    for (auto &statement : body)
      if (statement.kind == Statement::Label) scopes.back()[statement.word] = {new_label()};
    for (auto &statement : body) {
      line = statement.line;
      switch (statement.kind) {
        case Statement::Label:
          label_places[resolve(statement.word).slot] = kernel.code.size();
          break;
        case Statement::Variable: declare(statement.declared); break;
        case Statement::Scope: add_scope(statement.body); break;
        case Statement::Instruction: add_instruction(statement); break;
      }
    }
    scopes.pop_back();
  }

  void add_instruction(const Statement &statement) {
    kernel.opcodes[line] = statement.word;
    Decoding decoding(*this, statement);
    bool is_known = decode_control(decoding);
    for (auto family : {decode_memory, decode_moves, decode_comparisons, decode_conversions,
                        decode_collectives, decode_matrices, decode_floats, decode_bits,
                        decode_integers})
      is_known = is_known || family(decoding);
    if (!is_known || !decoding.is_understood()) refuse("instruction " + statement.word);
  }

  bool decode_control(Decoding &d) {
    if (d.name == "trap")
      return d.emit([](Warp &, const Instruction &, Mask) {
        fail(CUDA_ERROR_LAUNCH_FAILED, "it trapped");
      });
    if (d.name != "bra" && d.name != "ret" && d.name != "exit" && d.name != "call") return false;
    d.take("uni");
    if (d.name == "call") return inline_call(d);
    bool exits = d.name == "exit" || (d.name == "ret" && callers.size() == 1);
    d.instruction.flow = exits ? Flow::Exit : Flow::Branch;
    d.instruction.target = d.name == "bra" ? d.operand(0).slot : return_label;
    return d.emit(d.instruction);
  }

  // The callee's parameters become other names for the caller's.
  bool inline_call(Decoding &d) {
    if (d.instruction.has_guard) return false;
    for (size_t position = 0; position < std::min<size_t>(2, d.operand_count()); ++position)
      for (auto &callee : module.functions) {
        if (d.syntax(position).words != std::vector{callee.name}) continue;
        Names names;
        for (size_t j = 0; j < callee.results.size(); ++j)
          names[callee.results[j].name] = d.operand(0, j);
        for (size_t j = 0; j < callee.parameters.size(); ++j)
          names[callee.parameters[j].name] = d.operand(position + 1, j);
        add_function(callee, names);
        return true;
      }
    refuse("function that is called");
  }
};

Kernel decode_kernel(const ModuleSyntax &module, const FunctionSyntax &function,
                     const std::map<std::string, uint64_t> &globals) {
  return std::move(KernelBuilder(module, function, globals).kernel);
}

Decoding::Decoding(KernelBuilder &builder, const Statement &statement)
    : statement(statement), builder(builder) {
  std::string_view rest = statement.word;
  while (!rest.empty()) {
    std::string_view part = rest.substr(0, rest.find('.'));
    rest.remove_prefix(std::min(rest.size(), part.size() + 1));
    if (name.empty()) name = part;
    else if (auto type = Type::named(part)) types.push_back(*type);
    else modifiers.push_back(part);
  }
  if (!types.empty()) instruction.mode.type = types.front(), instruction.mode.source = types.back();
  instruction.line = statement.line;
  instruction.has_guard = !statement.guard.empty();
  instruction.is_guard_negated = statement.is_guard_negated;
  if (instruction.has_guard) instruction.guard = builder.resolve(statement.guard);
}

bool Decoding::take(std::string_view modifier) { return std::erase(modifiers, modifier); }

int Decoding::take_one_of(std::initializer_list<std::string_view> choices) {
  for (auto &choice : choices)
    if (take(choice)) return &choice - choices.begin();
  return -1;
}

const OperandSyntax &Decoding::syntax(size_t position) const {
  if (position >= operand_count()) builder.refuse("operands of " + statement.word);
  return statement.operands[position];
}

Operand Decoding::operand(size_t position, size_t word) {
  if (word >= syntax(position).words.size()) builder.refuse("operands of " + statement.word);
  return builder.resolve(syntax(position).words[word]);
}

Operand Decoding::constant(uint64_t bits) { return builder.constant(bits); }

Operand Decoding::temporary() { return builder.new_register(); }

bool Decoding::is_named_elsewhere(const std::string &word) const {
  return word != "_" && builder.mentions[word] > 1;
}

Instruction Decoding::with_operands() {
  Instruction made = instruction;
  size_t count = 0;
  for (auto &operand : statement.operands)
    for (auto &word : operand.words) {
      if (count == std::size(made.operands) || operand.offset || operand.is_negated)
        builder.refuse("operands of " + statement.word);
      made.operands[count++] = builder.resolve(word);
    }
  return made;
}

bool Decoding::emit(const Instruction &made) {
  builder.kernel.code.push_back(made);
  return true;
}

bool Decoding::emit(Handler handler) {
  Instruction made = with_operands();
  made.run = handler;
  return handler && emit(made);
}

bool Decoding::emit(Handler handler, std::initializer_list<Operand> operands) {
  Instruction made = instruction;
  made.run = handler;
  std::ranges::copy(operands, made.operands);
  return handler && emit(made);
}
