typedef signed char i8; typedef long long i64; typedef unsigned long long u64;
// Asking for one block on a processor stops the assembler from spilling to fit more.
#define TK_KERNEL(x, y) extern "C" __global__ void __launch_bounds__((x) * (y), 1)
#define TK_GLOBAL
#define TK_SHARED __shared__ __align__(16)
#define TK_PARAMETER(name) char *name##_buffer
#define TK_ADDRESS(name) name##_buffer
#define TK_RESTRICT __restrict__
#define TK_BLOCK blockIdx.x
#define TK_THREAD_X threadIdx.x
#define TK_THREAD_Y threadIdx.y
#define TK_BARRIER() __syncthreads()
#define TK_SHUFFLE(x, distance) __shfl_xor_sync(0xffffffff, x, distance)
#define TK_CLAIM(word, value) atomicCAS(word, 0, value)
#define TK_AS_FLOAT(bits) __uint_as_float((u32)(bits))
#define TK_AS_DOUBLE(bits) __longlong_as_double((i64)(bits))
#define TK_FLOAT_BITS(x) __float_as_uint(x)
#define TK_DOUBLE_BITS(x) __double_as_longlong(x)
#define TK_INLINE static __device__ __forceinline__

template <class T, int N> struct alignas(N * sizeof(T)) tk_vector { T lanes[N]; };
#define TK_VECTOR(type, count) tk_vector<type, count>
#define TK_LANE(vector, number, digit) vector.lanes[number]
#define TK_LOAD(type, count, at) (*(const tk_vector<type, count> *)(at))
#define TK_BRACED(...) {{__VA_ARGS__}}
#define TK_STORE(type, count, at, lanes) *(tk_vector<type, count> *)(at) = TK_BRACED lanes

extern __shared__ __align__(16) char tk_dynamic_shared[];
TK_INLINE u32 tk_shared_address(const void *at) { return (u32)__cvta_generic_to_shared(at); }

TK_INLINE float tk_from_float16(u16 x) { float y; asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x)); return y; }
TK_INLINE u16 tk_to_float16(float x) { u16 y; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
TK_INLINE float tk_from_bfloat16(u16 x) { return __uint_as_float((u32)x << 16); }
TK_INLINE float tk_exp2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
#define decay(x) tk_exp2((x) * 1.44269504f)

#if __CUDA_ARCH__ >= 800
TK_INLINE u16 tk_to_bfloat16(float x) { u16 y; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y) : "f"(x)); return y; }
TK_INLINE u32 tk_tf32(float x) { u32 y; asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(y) : "f"(x)); return y; }

// Only a copy of 16 bytes can pass the first-level cache by.
template <int BYTES> TK_INLINE void tk_copy(void *to, const void *from) {
  const u32 shared = tk_shared_address(to);
  const u64 global = __cvta_generic_to_global(from);
  if (BYTES == 16) asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared), "l"(global) : "memory");
  else asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" :: "r"(shared), "l"(global), "n"(BYTES) : "memory");
}
#define TK_COMMIT_COPIES() asm volatile("cp.async.commit_group;" ::: "memory")
#define TK_AWAIT_COPIES(pending) asm volatile("cp.async.wait_group %0;" :: "n"(pending) : "memory")
#else
#define TK_COMMIT_COPIES()
#define TK_AWAIT_COPIES(pending)
#endif

// A fragment's elements, to and from its registers. Where one undoes the other, no code is left.
TK_INLINE u32 tk_word(u16 a, u16 b) { return a | (u32)b << 16; }
TK_INLINE u32 tk_word(u8 a, u8 b, u8 c, u8 d) { return a | (u32)b << 8 | (u32)c << 16 | (u32)d << 24; }
TK_INLINE void tk_parts(u32 word, float &a) { a = __uint_as_float(word); }
TK_INLINE void tk_parts(u32 word, u16 &a, u16 &b) { a = word; b = word >> 16; }
template <class T> TK_INLINE void tk_parts(u32 word, T &a, T &b, T &c, T &d) {
  a = word; b = word >> 8; c = word >> 16; d = word >> 24;
}
