// Prints where CuTe says that each thread's values lie: a line for each layout, thread by thread.
#include <cstdio>
#include <cute/tensor.hpp>

using namespace cute;

template <class Layout> void show(const char *name, const char *part, Layout layout) {
  printf("%s %s", name, part);
  for (int thread = 0; thread < size<0>(layout); ++thread)
    for (int value = 0; value < size<1>(layout); ++value) printf(" %d", int(layout(thread, value)));
  printf("\n");
}

template <class Operation> void show_multiply(const char *name) {
  using Traits = MMA_Traits<Operation>;
  show(name, "A", typename Traits::ALayout{});
  show(name, "B", typename Traits::BLayout{});
  show(name, "C", typename Traits::CLayout{});
}

template <class Operation> void show_load(const char *name) {
  show(name, "source", typename Copy_Traits<Operation>::SrcLayout{});
  show(name, "destination", typename Copy_Traits<Operation>::DstLayout{});
}

int main() {
  show_multiply<SM80_16x8x16_F32F16F16F32_TN>("f16.f16");
  show_multiply<SM80_16x8x16_F32BF16BF16F32_TN>("bf16.bf16");
  show_multiply<SM80_16x8x8_F32TF32TF32F32_TN>("tf32.tf32");
  show_multiply<SM80_16x8x32_S32S8S8S32_TN>("s8.s8");
  show_multiply<SM80_16x8x32_S32S8U8S32_TN>("s8.u8");
  show_multiply<SM80_16x8x32_S32U8S8S32_TN>("u8.s8");
  show_multiply<SM80_16x8x32_S32U8U8S32_TN>("u8.u8");
  show_load<SM75_U32x1_LDSM_N>("x1");
  show_load<SM75_U32x2_LDSM_N>("x2");
  show_load<SM75_U32x4_LDSM_N>("x4");
  show_load<SM75_U16x2_LDSM_T>("x1.trans");
  show_load<SM75_U16x4_LDSM_T>("x2.trans");
  show_load<SM75_U16x8_LDSM_T>("x4.trans");
}
