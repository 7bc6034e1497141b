// cvt.
#include <cmath>

#include "lanewise.h"
#include "narrow_floats.h"

namespace {

enum Variant { TO_WHOLE_NUMBER = 1, RELU = 2 };

uint64_t clamped(__int128 value, Type type) {
  __int128 end = __int128(1) << (type.bits - type.is_signed());
  return std::clamp<__int128>(value, type.is_signed() ? -end : 0, end - 1);
}

double flushed(double value, Mode mode, Type type) {
  bool is_tiny = mode.flushes && type.bits == 32 && std::fabs(value) < 0x1p-126;
  return is_tiny ? std::copysign(0., value) : value;
}

uint64_t from_float(Mode mode, uint64_t bits) {
  double value = flushed(float_value(bits, mode.source), mode, mode.source);
  if (mode.variant & TO_WHOLE_NUMBER) value = round_to_integer(value, mode.rounding);
  if (mode.type.is_float()) {
    if (mode.saturates) value = value > 0 ? std::min(value, 1.) : 0;
    if (mode.variant & RELU && value < 0) value = 0;
    return float_bits(flushed(value, mode, mode.type), mode.type, mode.rounding);
  }
  if (!std::isnan(value)) return clamped(__int128(std::clamp(value, -0x1p65, 0x1p65)), mode.type);
  bool gives_zero = mode.source.bits < 64 && mode.type.bits < 64;
  return gives_zero ? 0 : extended(1ul << (mode.type.bits - 1), mode.type);
}

Handler from_integer(Mode mode) {
  // The source may be a narrow register, whose next slot `extended` drops.
  if (!mode.type.is_float() && !mode.saturates)
    return lanewise<uint64_t, uint64_t>(
        [](Mode mode, uint64_t a) { return extended(extended(a, mode.source), mode.type); });
  if (!mode.type.is_float())
    return lanewise<uint64_t, uint64_t>([](Mode mode, uint64_t a) {
      a = extended(a, mode.source);
      return clamped(mode.source.is_signed() ? __int128(int64_t(a)) : __int128(a), mode.type);
    });
  auto make = []<class T>(T) {
    return lanewise<T, uint64_t>([](Mode mode, uint64_t a) {
      a = extended(a, mode.source);
      return mode.source.is_signed() ? T(int64_t(a)) : T(a);
    });
  };
  return mode.type.bits == 32 ? make(float()) : make(double());
}

void convert_floats(Warp &warp, const Instruction &instruction, Mask mask) {
  for (int lane : LanesOf{mask}) {
    uint64_t bits = 0;
    for (int source = 1; source <= instruction.mode.type.count; ++source)  // The upper half first.
      bits =
          bits << 16 | from_float(instruction.mode, warp.get(instruction.operands[source], lane));
    warp.set(instruction.operands[0], lane, bits);
  }
}

}  // namespace

bool decode_conversions(Decoding &d) {
  if (d.name != "cvt" || d.types.size() != 2) return false;
  Mode &mode = d.instruction.mode;
  int whole = d.take_one_of({"rni", "rzi", "rmi", "rpi"});
  mode.rounding = Rounding(std::max({0, whole, d.take_one_of({"rn", "rz", "rm", "rp", "rna"})}));
  mode.variant = (whole >= 0) * TO_WHOLE_NUMBER | d.take("relu") * RELU;
  mode.flushes = d.take("ftz"), mode.saturates = d.take("sat");
  if (mode.source.count > 1) return false;
  if (mode.source.is_float()) return d.emit(convert_floats);
  if (!mode.type.is_float()) return d.emit(from_integer(mode));
  if (mode.saturates) return false;
  d.instruction.inner = from_integer(mode);
  Handler handler = mode.rounding == Rounding::Nearest ? d.instruction.inner : run_rounded;
  if (mode.type.bits > 16) return d.emit(handler);
  Operand widened = d.temporary();
  d.emit(handler, {widened, d.operand(1)});
  mode.source = {Type::Float, 64};
  return d.emit(convert_floats, {d.operand(0), widened});
}
