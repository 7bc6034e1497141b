#include "ptx_syntax.h"

#include <cstring>

#include "faults.h"

std::optional<Type> Type::named(std::string_view name) {
  static const std::pair<std::string_view, Type> types[] = {
      {"b8", {Bits, 8}},         {"b16", {Bits, 16}},        {"b32", {Bits, 32}},
      {"b64", {Bits, 64}},       {"u8", {Unsigned, 8}},      {"u16", {Unsigned, 16}},
      {"u32", {Unsigned, 32}},   {"u64", {Unsigned, 64}},    {"s8", {Signed, 8}},
      {"s16", {Signed, 16}},     {"s32", {Signed, 32}},      {"s64", {Signed, 64}},
      {"f16", {Float, 16}},      {"f32", {Float, 32}},       {"f64", {Float, 64}},
      {"f16x2", {Float, 16, 2}}, {"bf16", {BrainFloat, 16}}, {"bf16x2", {BrainFloat, 16, 2}},
      {"pred", {Predicate, 32}}, {"tf32", {TensorFloat, 32}}};
  for (auto &[known, type] : types)
    if (name == known) return type;
  return {};
}

std::optional<uint64_t> literal_bits(const std::string &word) {
  if (!isdigit(word[word[0] == '-'])) return {};
  bool is_float = word.size() > 2 && word[0] == '0' && strchr("fFdD", word[1]);
  char *end;
  uint64_t bits = strtoull(word.c_str() + 2 * is_float, &end, is_float ? 16 : 0);
  if (end[*end == 'U']) return {};
  return bits;
}

namespace {

class Parser {
 public:
  explicit Parser(std::string_view text) : text(text) { next(); }

  ModuleSyntax module() {
    ModuleSyntax module;
    while (!token.empty()) {
      if (take(".version") || take(".address_size")) next();
      else if (take(".target")) module.architecture = atoi(next().c_str() + strlen("sm_"));
      else if (take(".visible") || take(".extern") || take(".weak")) continue;
      else if (token == ".entry" || token == ".func") function(module);
      else if (token == ".global" || token == ".const" || token == ".shared") {
        module.variables.push_back(declaration());
        expect(";");
      } else refuse();
    }
    if (!module.architecture) fail(CUDA_ERROR_INVALID_PTX, "The PTX has no .target");
    return module;
  }

 private:
  std::string_view text, token;
  size_t position = 0;
  int line = 1;

  bool is_at(std::string_view start) { return text.substr(position).starts_with(start); }

  void skip_to(std::string_view end) {
    while (position < text.size() && !is_at(end)) line += text[position++] == '\n';
  }

  void skip_blanks() {
    while (position < text.size()) {
      if (isspace(text[position])) line += text[position++] == '\n';
      else if (is_at("//")) skip_to("\n");
      else if (is_at("/*")) skip_to("*/"), position = std::min(position + 2, text.size());
      else break;
    }
  }

  std::string next() {
    std::string taken(token);
    skip_blanks();
    size_t start = position;
    while (position < text.size()) {
      char letter = text[position];
      if (isalnum(letter) || strchr("_$%.", letter) || (letter == '-' && position == start))
        ++position;
      else if (is_at("::")) position += 2;
      else break;
    }
    position += position == start && position < text.size();
    token = text.substr(start, position - start);
    return taken;
  }

  [[noreturn]] void refuse() {
    fail(CUDA_ERROR_INVALID_PTX, "PTX line %d: the stand-in cannot read '%s'", line,
         std::string(token).c_str());
  }

  bool take(std::string_view wanted) {
    if (token.empty()) refuse();
    return token == wanted && (next(), true);
  }

  void expect(std::string_view wanted) {
    if (!take(wanted)) refuse();
  }

  uint64_t number() {
    auto bits = literal_bits(std::string(token));
    if (!bits) refuse();
    next();
    return *bits;
  }

  Declaration declaration() {
    Declaration declared;
    declared.space = next().substr(1);
    // Inline assembly often has `.reg.b32`.
    if (size_t dot = declared.space.find('.'); dot != std::string::npos) {
      declared.type = Type::named(declared.space.substr(dot + 1)).value_or(Type{});
      declared.space.resize(dot);
    }
    bool is_pointer = false;
    while (token.starts_with('.')) {
      if (take(".align")) {
        if (uint32_t alignment = number(); !is_pointer) declared.alignment = alignment;
      } else if (take(".ptr") || take(".global")) is_pointer = true;
      else if (auto type = Type::named(token.substr(1))) declared.type = *type, next();
      else refuse();
    }
    if (!declared.type.bits) refuse();
    declared.name = next();
    declared.bytes = declared.type.bytes();
    declared.alignment = std::max(declared.alignment, declared.bytes);
    if (take("<")) declared.numbered = number(), expect(">");
    while (take("[")) {
      declared.is_unsized = token == "]";
      declared.bytes *= declared.is_unsized ? 0 : number();
      expect("]");
    }
    if (take("=")) declared.initial = initial_bytes(declared.type);
    return declared;
  }

  std::vector<char> initial_bytes(Type type) {
    std::vector<char> bytes;
    bool is_list = take("{");
    do {
      uint64_t bits = number();
      bytes.insert(bytes.end(), (char *)&bits, (char *)&bits + type.bytes());
    } while (is_list && take(","));
    if (is_list) expect("}");
    return bytes;
  }

  std::vector<Declaration> parameters() {
    std::vector<Declaration> declared;
    if (take("("))
      while (!take(")")) declared.push_back(declaration()), take(",");
    return declared;
  }

  void function(ModuleSyntax &module) {
    FunctionSyntax function;
    function.is_kernel = next() == ".entry";
    function.results = parameters();
    function.name = next();
    function.parameters = parameters();
    while (!take("{")) {
      if (take(";")) return;
      if (take(".maxntid")) {
        function.max_threads = number();
        while (take(",")) function.max_threads *= number();
      } else if (take(".minnctapersm") || take(".maxnreg")) number();
      else if (!take(".noreturn")) refuse();
    }
    function.body = scope();
    module.functions.push_back(std::move(function));
  }

  std::vector<Statement> scope() {
    std::vector<Statement> body;
    while (!take("}")) {
      Statement statement;
      statement.line = line;
      if (take(";")) continue;
      if (take(".pragma")) {
        while (!take(";")) next();
        continue;
      }
      if (take("{")) {
        statement.kind = Statement::Scope, statement.body = scope();
      } else if (token.starts_with('.')) {
        statement.kind = Statement::Variable, statement.declared = declaration();
        while (take(",")) body.push_back(statement), statement.declared.name = next();
        expect(";");
      } else {
        if (take("@")) statement.is_guard_negated = take("!"), statement.guard = next();
        statement.word = next();
        if (take(":")) statement.kind = Statement::Label;
        else
          while (!take(";")) statement.operands.push_back(operand()), take(",");
      }
      body.push_back(std::move(statement));
    }
    return body;
  }

  OperandSyntax operand() {
    OperandSyntax operand;
    if (token == "{" || token == "(") {
      const char *end = next() == "{" ? "}" : ")";
      while (!take(end)) operand.words.push_back(next()), take(",");
      return operand;
    }
    bool is_address = take("[");
    operand.is_negated = take("!");
    do operand.words.push_back(next());
    while (take("|"));
    if (take("+") || token.starts_with('-')) operand.offset = number();
    if (is_address) expect("]");
    return operand;
  }
};

}  // namespace

ModuleSyntax parse_ptx(std::string_view text) { return Parser(text).module(); }
