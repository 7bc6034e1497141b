// Enough of libcuda to check our calls through the real bindings. A "cubin" here is the path of a
// library that was built with stand_in_kernel.h. It says nothing of how a GPU behaves.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

using Entry = void (*)(unsigned blocks, unsigned x, unsigned y, void **arguments);
enum { OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, NOT_FOUND = 500 };
static char primary;
static thread_local std::vector<void *> contexts;
static int foreign() { return contexts.empty() || contexts.back() != &primary ? INVALID_CONTEXT : 0; }
static int copy(void *to, const void *from, size_t size) {
  if (foreign()) return INVALID_CONTEXT;
  memcpy(to, from, size);
  return 0;
}

extern "C" {
int starts;
int cuInit(unsigned) { return ++starts, 0; }
int cuDeviceGet(int *device, int) { return *device = 0; }
int cuDeviceGetName(char *name, int, int) { return !strcpy(name, "Stand-in"); }
int cuDeviceGetAttribute(int *value, int which, int) {
  *value = which == 1 ? 1024 : which == 8 ? 49152 : which == 75 ? 9 : 0;
  return 0;
}
int cuDevicePrimaryCtxRetain(void **context, int) { return !(*context = &primary); }
int cuCtxPushCurrent(void *context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent(void **context) {
  if (contexts.empty()) return INVALID_CONTEXT;
  return *context = contexts.back(), contexts.pop_back(), 0;
}
int cuModuleLoadData(void **module, const char *path) {
  return foreign() ?: !(*module = dlopen(path, RTLD_NOW));
}
int cuModuleUnload(void *module) { return foreign() ? abort(), 1 : dlclose(module); }
int cuModuleGetFunction(void **function, void *module, const char *name) {
  return (*function = dlsym(module, (std::string(name) + "_grid").c_str())) ? 0 : NOT_FOUND;
}
int cuMemAlloc(void **at, size_t size) {
  if (foreign()) return INVALID_CONTEXT;
  return size >> 32 || posix_memalign(at, 256, size) ? OUT_OF_MEMORY : 0;
}
int cuMemFree(void *at) { return foreign() ? abort(), 1 : (free(at), 0); }
int cuMemsetD8(void *at, unsigned char value, size_t size) {
  return foreign() ?: !memset(at, value, size);
}
int cuMemcpyHtoD(void *to, void *from, size_t size) { return copy(to, from, size); }
int cuMemcpyDtoH(void *to, void *from, size_t size) { return copy(to, from, size); }
int cuMemcpyDtoD(void *to, void *from, size_t size) { return copy(to, from, size); }
int cuLaunchKernel(Entry entry, unsigned blocks, unsigned rows, unsigned layers, unsigned x,
                   unsigned y, unsigned z, unsigned shared, void *, void **arguments, void **) {
  if (foreign() || !blocks || rows != 1 || layers != 1 || z != 1 || shared) return 1;
  return entry(blocks, x, y, arguments), 0;
}
int cuStreamSynchronize(void *) { return foreign(); }
int cuEventCreate(void **event, unsigned) { return foreign() ?: !(*event = event); }
int cuEventRecord(void *, void *) { return foreign(); }
int cuEventDestroy(void *) { return 0; }
int cuEventElapsedTime(float *milliseconds, void *, void *) { return *milliseconds = 0.25f, 0; }
int cuGetProcAddress_v2(const char *name, void **function, int, unsigned long, int *) {
  static void *self = dlopen("libcuda.so.1", RTLD_NOW);
  return *function = dlsym(self, name), 0;
}
}
