// Float arithmetic. Approximate instructions give the rounded true value, which a GPU may not.
#include <cmath>

#include "lanewise.h"
#include "narrow_floats.h"

namespace {

template <class T> T least_of(T a, T b) {
  return a != a ? b : b != b ? a : a < b || (a == b && std::signbit(a)) ? a : b;
}

template <class T> Handler arithmetic(Decoding &d) {
  auto name = d.name;
  if (name == "add") return lanewise<T, T, T>([](T a, T b) { return a + b; });
  if (name == "sub") return lanewise<T, T, T>([](T a, T b) { return a - b; });
  if (name == "mul") return lanewise<T, T, T>([](T a, T b) { return a * b; });
  if (name == "div") return lanewise<T, T, T>([](T a, T b) { return a / b; });
  if (name == "fma" || name == "mad")
    return lanewise<T, T, T, T>([](T a, T b, T c) { return std::fma(a, b, c); });
  if (name == "neg") return lanewise<T, T>([](T a) { return -a; });
  if (name == "abs") return lanewise<T, T>([](T a) { return std::fabs(a); });
  if (name == "copysign") return lanewise<T, T, T>([](T a, T b) { return std::copysign(b, a); });
  if (name == "min" || name == "max") {
    d.instruction.mode.variant = d.take("NaN");
    if (d.operand_count() != 3) return nullptr;
    if (name == "min")
      return lanewise<T, T, T>([](Mode mode, T a, T b) {
        return mode.variant && (a != a || b != b) ? T(NAN) : least_of(a, b);
      });
    return lanewise<T, T, T>([](Mode mode, T a, T b) {
      return mode.variant && (a != a || b != b) ? T(NAN) : -least_of(-a, -b);
    });
  }
  if (name == "rcp") return lanewise<T, T>([](T a) { return 1 / a; });
  if (name == "sqrt") return lanewise<T, T>([](T a) { return std::sqrt(a); });
  if (name == "rsqrt") return lanewise<T, T>([](T a) { return 1 / std::sqrt(double(a)); });
  if (name == "ex2") return lanewise<T, T>([](T a) { return std::exp2(a); });
  if (name == "lg2") return lanewise<T, T>([](T a) { return std::log2(a); });
  if (name == "sin") return lanewise<T, T>([](T a) { return std::sin(a); });
  if (name == "cos") return lanewise<T, T>([](T a) { return std::cos(a); });
  if (name == "tanh") return lanewise<T, T>([](T a) { return std::tanh(a); });
  return nullptr;
}

template <class T> Handler flush() {
  return lanewise<T, T>([](T a) {
    return std::fabs(a) < std::numeric_limits<T>::min() ? std::copysign(T(0), a) : a;
  });
}

template <class T> Handler saturate() {
  return lanewise<T, T>([](T a) { return a > 0 ? std::min(a, T(1)) : T(0); });
}

// .ftz and .sat become instructions of their own, around the plain one.
template <class T> bool emit_arithmetic(Decoding &d) {
  Handler handler = arithmetic<T>(d);
  if (!handler) return false;
  d.take_one_of({"approx", "full"});
  d.instruction.mode.rounding = Rounding(std::max(0, d.take_one_of({"rn", "rz", "rm", "rp"})));
  Instruction made = d.with_operands();
  made.inner = handler;
  made.run = made.mode.rounding == Rounding::Nearest ? handler : run_rounded;
  bool flushes = d.take("ftz");
  for (size_t position = 1; flushes && position < d.operand_count(); ++position)
    d.emit(flush<T>(), {made.operands[position] = d.temporary(), d.operand(position)});
  d.emit(made);
  if (flushes) d.emit(flush<T>(), {made.operands[0], made.operands[0]});
  if (d.take("sat")) d.emit(saturate<T>(), {made.operands[0], made.operands[0]});
  return true;
}

// Each half is widened, computed in float64 and rounded.
bool emit_narrow_arithmetic(Decoding &d) {
  Handler handler = arithmetic<double>(d);
  if (!handler) return false;
  d.take_one_of({"rn", "approx"});
  Mode &mode = d.instruction.mode;
  Operand halves[] = {d.temporary(), d.constant(0)};
  if (mode.type.count > 1) halves[1] = d.temporary();
  for (mode.count = 0; mode.count < mode.type.count; ++mode.count) {
    Instruction made = d.with_operands();
    made.run = handler, made.operands[0] = halves[mode.count];
    Handler widen = lanewise<double, uint32_t>(
        [](Mode mode, uint32_t bits) { return float_value(bits >> 16 * mode.count, mode.type); });
    for (size_t position = 1; position < d.operand_count(); ++position)
      d.emit(widen, {made.operands[position] = d.temporary(), d.operand(position)});
    d.emit(made);
  }
  Handler narrow = lanewise<uint32_t, double, double>([](Mode mode, double low, double high) {
    return float_bits(low, mode.type, mode.rounding) |
           float_bits(high, mode.type, mode.rounding) << 16;
  });
  return d.emit(narrow, {d.operand(0), halves[0], halves[1]});
}

}  // namespace

bool decode_floats(Decoding &d) {
  Type type = d.instruction.mode.type;
  if (d.types.size() != 1 || !type.is_float()) return false;
  if (type.bits == 16) return emit_narrow_arithmetic(d);
  return type.bits == 64 ? emit_arithmetic<double>(d) : emit_arithmetic<float>(d);
}
