// Lets a C++ compiler build CUDA C. Blocks run in turn, each thread of one as a real thread.
#include <math.h>
#include <pthread.h>
#include <string.h>

#include <thread>
#include <utility>
#include <vector>

#define __global__
#define __launch_bounds__(threads, blocks)
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() pthread_barrier_wait(&barrier)
#define atomicCAS __sync_val_compare_and_swap
#define __uint_as_float(x) same_bits<float>(x)
#define __float_as_uint(x) same_bits<unsigned>(x)

struct alignas(16) float4 { float x, y, z, w; };
static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static thread_local struct { unsigned x, y; } blockIdx, threadIdx;
static pthread_barrier_t barrier;

template <class To, class From> static To same_bits(From x) {
  To result;
  memcpy(&result, &x, sizeof result);
  return result;
}

template <class... Types, size_t... N>
static void call(void (*kernel)(Types...), void **arguments, std::index_sequence<N...>) {
  kernel(*(Types *)arguments[N]...);
}

template <class... Types>
static void run(void (*kernel)(Types...), unsigned blocks, unsigned x, unsigned y, void **arguments) {
  pthread_barrier_init(&barrier, nullptr, x * y);
  std::vector<std::thread> threads;
  for (unsigned n = 0; n < x * y; n++)
    threads.emplace_back([=] {
      threadIdx = {n % x, n / x};
      for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        call(kernel, arguments, std::index_sequence_for<Types...>());
        __syncthreads();
      }
    });
  for (auto &thread : threads) thread.join();
}

#define GRID(kernel)                                                                \
  extern "C" void kernel##_grid(unsigned blocks, unsigned x, unsigned y, void **at) { \
    run(kernel, blocks, x, y, at);                                                  \
  }
