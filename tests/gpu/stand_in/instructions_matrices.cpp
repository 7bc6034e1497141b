// mma and ldmatrix, as the PTX manual lays out their fragments.
//
// The manual's groupID is lane / 4, and its threadID_in_group is lane % 4.
#include "lanewise.h"
#include "narrow_floats.h"

namespace {

struct Float16 {
  using Sum = float;
  static constexpr int PER_REGISTER = 2;
  static float value(uint32_t bits, Type) { return from_float16(bits); }
};

struct BFloat16 {
  using Sum = float;
  static constexpr int PER_REGISTER = 2;
  static float value(uint32_t bits, Type) { return from_bfloat16(bits); }
};

struct TensorFloat32 {
  using Sum = float;
  static constexpr int PER_REGISTER = 1;
  static float value(uint32_t bits, Type) { return from_bits<float>(bits & ~0x1fffu); }
};

struct Byte {
  using Sum = int32_t;
  static constexpr int PER_REGISTER = 4;
  static int32_t value(uint32_t bits, Type type) { return extended(bits, type); }
};

// The operands are four registers of D, four of A, two of B and four of C.
template <class Element> void multiply(Warp &warp, const Instruction &instruction, Mask) {
  using Sum = Element::Sum;
  constexpr int PER = Element::PER_REGISTER, DEPTH = 8 * PER;
  const Operand *d = instruction.operands, *a = d + 4, *b = a + 4, *c = b + 2;
  Sum left[16][DEPTH], right[DEPTH][8], sums[16][8];
  for (int lane = 0; lane < LANES; ++lane) {
    int group = lane / 4, in_group = lane % 4;
    for (int element = 0; element < PER; ++element) {
      int k = in_group * PER + element, shift = element * 32 / PER;
      for (int j = 0; j < 4; ++j)
        left[group + j % 2 * 8][k + j / 2 * DEPTH / 2] =
            Element::value(warp.lanes(a[j])[lane] >> shift, instruction.mode.type);
      for (int j = 0; j < 2; ++j)
        right[k + j * DEPTH / 2][group] =
            Element::value(warp.lanes(b[j])[lane] >> shift, instruction.mode.source);
    }
    for (int j = 0; j < 4; ++j)
      sums[group + j / 2 * 8][in_group * 2 + j % 2] = from_bits<Sum>(warp.lanes(c[j])[lane]);
  }
  for (int k = 0; k < DEPTH; ++k)
    for (int row = 0; row < 16; ++row)
      for (int column = 0; column < 8; ++column)
        sums[row][column] += left[row][k] * right[k][column];
  for (int lane = 0; lane < LANES; ++lane)
    for (int j = 0; j < 4; ++j)
      warp.lanes(d[j])[lane] = to_bits(sums[lane / 4 + j / 2 * 8][lane % 4 * 2 + j % 2]);
}

bool decode_multiply(Decoding &d) {
  if (d.types.size() != 4 || !d.take("row") || !d.take("col")) return false;
  Type sum = d.types[0], a = d.types[1];
  d.instruction.mode.type = a, d.instruction.mode.source = d.types[2];
  if (sum.bits != 32 || d.types[3].bits != 32 || d.types[2].bits != a.bits) return false;
  if (a.bits == 8) return d.take("m16n8k32") && d.emit(multiply<Byte>);
  if (a.kind == Type::TensorFloat) return d.take("m16n8k8") && d.emit(multiply<TensorFloat32>);
  return a.bits == 16 && d.take("m16n8k16") &&
         d.emit(a.kind == Type::Float ? multiply<Float16> : multiply<BFloat16>);
}

// Lane 8m + r gives the address of row r of matrix m.
void load_matrices(Warp &warp, const Instruction &instruction, Mask) {
  const Mode mode = instruction.mode;
  uint16_t rows[LANES][8];
  for (int lane = 0; lane < 8 * mode.count; ++lane) {
    uint64_t address = warp.get(instruction.operands[0], lane) + instruction.offset;
    memcpy(rows[lane], warp.locate_read(lane, mode.space, address, 16, Access::Read), 16);
    // Several lanes receive the row, so not even the lane that names it may skip the barrier.
    warp.locate_read(lane ^ 1, mode.space, address, 16, Access::Read);
  }
  for (int matrix = 0; matrix < mode.count; ++matrix)
    for (int lane = 0; lane < LANES; ++lane) {
      auto element = [&](int along) -> uint32_t {
        return mode.variant ? rows[8 * matrix + along][lane / 4]
                            : rows[8 * matrix + lane / 4][along];
      };
      warp.lanes(instruction.operands[1 + matrix])[lane] =
          element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
}

bool decode_load(Decoding &d) {
  Instruction &made = d.instruction;
  int doublings = d.take_one_of({"x1", "x2", "x4"});
  if (doublings < 0 || !d.take("m8n8") || made.mode.type.bits != 16) return false;
  made.mode.count = 1 << doublings, made.mode.variant = d.take("trans");
  if (d.take_one_of({"shared", "shared::cta"}) >= 0) made.mode.space = Space::Shared;
  made.run = load_matrices, made.operands[0] = d.operand(1), made.offset = d.syntax(1).offset;
  for (int matrix = 0; matrix < made.mode.count; ++matrix)
    made.operands[1 + matrix] = d.operand(0, matrix);
  return d.emit(made);
}

}  // namespace

bool decode_matrices(Decoding &d) {
  if ((d.name != "mma" && d.name != "ldmatrix") || !d.take("sync") || !d.take("aligned"))
    return false;
  d.instruction.flow = Flow::WholeWarp;
  return d.name == "mma" ? decode_multiply(d) : decode_load(d);
}
