// Modules, their functions, and launches.
#include <algorithm>
#include <cstring>

#include "execution.h"
#include "launching.h"

namespace {

struct Function {
  Kernel kernel;
  CUcontext context;
  int max_dynamic_bytes;
};

struct Module {
  CUcontext context;
  std::map<std::string, uint64_t> globals;
  std::map<std::string, CUfunction> functions;
};

Handles<CUmodule, Module> modules{"module"};
Handles<CUfunction, Function> functions{"function"};

CUmodule load(const char *image) {
  auto module = std::make_shared<Module>(Module{current_context()});
  if (!strncmp(image, "\177ELF", 4))
    fail(CUDA_ERROR_NO_BINARY_FOR_GPU, "the stand-in runs PTX, and no cubin");
  ModuleSyntax syntax = parse_ptx(image);
  if (syntax.architecture > device_architecture())
    fail(CUDA_ERROR_INVALID_PTX, "the PTX is for sm_%d", syntax.architecture);
  for (auto &declared : syntax.variables) {
    if (declared.space == "shared") continue;
    size_t bytes = std::max<size_t>(declared.bytes, declared.initial.size());
    const Allocation &made = allocate(Allocation::Device, bytes, module->context);
    std::ranges::copy(declared.initial, (char *)memset(made.storage, 0, bytes));
    module->globals[declared.name] = made.address;
  }
  for (auto &function : syntax.functions) {
    if (!function.is_kernel) continue;
    Kernel kernel = decode_kernel(syntax, function, module->globals);
    int room = DEFAULT_SHARED_BYTES - int(kernel.shared_bytes);
    if (room < 0)
      fail(CUDA_ERROR_INVALID_PTX, "%s declares too much shared memory", kernel.name.c_str());
    module->functions[function.name] = functions.add(
        std::make_shared<Function>(Function{std::move(kernel), module->context, room}));
  }
  return modules.add(module);
}

void check_limits(const Function &function, const Grid &grid) {
  const char *name = function.kernel.name.c_str();
  auto [x, y, z] = grid.threads;
  uint32_t most = std::min(function.kernel.max_threads, 1024u);
  if (!x || !y || !z || x > 1024 || y > 1024 || z > 64 || x * y * z > most)
    fail(CUDA_ERROR_INVALID_VALUE, "%s takes 1 to %u threads, and not %u x %u x %u", name, most, x,
         y, z);
  auto [wide, high, deep] = grid.blocks;
  if (!wide || !high || !deep || wide > INT32_MAX || high > 65535 || deep > 65535)
    fail(CUDA_ERROR_INVALID_VALUE, "%s cannot have %u x %u x %u blocks", name, wide, high, deep);
  if (grid.dynamic_bytes > uint32_t(function.max_dynamic_bytes))
    fail(CUDA_ERROR_INVALID_VALUE,
         "%s may have %d bytes of dynamic shared memory, and not %u, until cuFuncSetAttribute "
         "allows more",
         name, function.max_dynamic_bytes, grid.dynamic_bytes);
}

std::vector<char> parameter_bytes(const Kernel &kernel, void **pointers, void **extra) {
  std::vector<char> bytes(kernel.parameter_bytes);
  if (pointers && extra) fail(CUDA_ERROR_INVALID_VALUE, "the parameters are given twice");
  if (pointers) {
    for (size_t j = 0; j < kernel.parameter_count; ++j)
      memcpy(&bytes[kernel.variables[j].offset], pointers[j], kernel.variables[j].bytes);
    return bytes;
  }
  const char *buffer = nullptr;
  size_t size = 0;
  for (; extra && *extra != CU_LAUNCH_PARAM_END; extra += 2)
    if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = (char *)extra[1];
    else size = *(size_t *)extra[1];
  if (!bytes.empty() && (!buffer || size != bytes.size()))
    fail(CUDA_ERROR_INVALID_VALUE, "%s takes %zu bytes of parameters, and not %zu",
         kernel.name.c_str(), bytes.size(), size);
  return {buffer, buffer + bytes.size()};
}

}  // namespace

Work kernel_work(const CUDA_KERNEL_NODE_PARAMS &launch, CUcontext context) {
  auto function = functions.at(launch.func);
  if (function->context != context)
    fail(CUDA_ERROR_INVALID_HANDLE, "%s was loaded in another context",
         function->kernel.name.c_str());
  Grid grid{{launch.gridDimX, launch.gridDimY, launch.gridDimZ},
            {launch.blockDimX, launch.blockDimY, launch.blockDimZ},
            launch.sharedMemBytes,
            parameter_bytes(function->kernel, launch.kernelParams, launch.extra)};
  check_limits(*function, grid);
  // It keeps the handle, so that a graph which outlives the module fails.
  return {CU_GRAPH_NODE_TYPE_KERNEL, [handle = launch.func, grid, context] {
            count("kernels run");
            run_grid(functions.at(handle)->kernel, grid, context);
          }};
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  return call(__func__, [&] { *module = load((const char *)image); });
}

CUresult cuModuleUnload(CUmodule handle) {
  return call(__func__, [&] {
    current_context();
    auto module = modules.at(handle);
    finish_streams_of(module->context);
    for (auto &[name, function] : module->functions) functions.remove(function);
    for (auto &[name, address] : module->globals)
      if (allocation_at(address)) release(address, Allocation::Device);
    modules.remove(handle);
  });
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule handle, const char *name) {
  return call(__func__, [&] {
    auto module = modules.at(handle);
    if (!module->functions.contains(name))
      fail(CUDA_ERROR_NOT_FOUND, "no kernel is named %s", name);
    *function = module->functions[name];
  });
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
  return call(__func__, [&] {
    auto function = functions.at(handle);
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;  // Only a hint.
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES)
      fail(CUDA_ERROR_INVALID_VALUE, "the stand-in lacks the attribute %d", attribute);
    int room = opt_in_shared_bytes() - function->kernel.shared_bytes;
    if (value < 0 || value > room)
      fail(CUDA_ERROR_INVALID_VALUE,
           "%s has room for %d bytes of dynamic shared memory, and not %d",
           function->kernel.name.c_str(), room, value);
    function->max_dynamic_bytes = value;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned dynamic_bytes, CUstream handle,
                        void **parameters, void **extra) {
  return call(__func__, [&] {
    auto stream = stream_of(handle);
    if (stream->context != current_context())
      fail(CUDA_ERROR_INVALID_HANDLE, "the stream is of another context");
    stream->submit(kernel_work({function, blocks_x, blocks_y, blocks_z, threads_x, threads_y,
                                threads_z, dynamic_bytes, parameters, extra},
                               stream->context));
    count("kernel launches");
  });
}
