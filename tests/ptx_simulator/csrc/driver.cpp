// The part of the CUDA driver API that launches a kernel, on host memory. Built as libcuda.so.1.
#include "driver.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "allocations.h"
#include "decoder.h"
#include "launch.h"

struct LoadedModule {
  Module source;
  std::map<std::string, std::unique_ptr<Kernel>> kernels;
};

namespace {

constexpr int kSuccess = 0, kInvalidValue = 1, kInvalidContext = 201, kInvalidPtx = 218, kLaunchFailed = 719;

char primary_context;
std::map<std::string, int> hardware_register_counts;
thread_local std::vector<void*> context_stack;
thread_local char error_message[1024];

int report_error(int status, const std::string& message) {
  std::snprintf(error_message, sizeof error_message, "%s", message.c_str());
  return status;
}

int report_missing_context() { return report_error(kInvalidContext, "this thread has no current context"); }

template <class Body>
int catch_errors(int status, const std::string& prefix, Body body) {
  try {
    return body(), kSuccess;
  } catch (const std::exception& error) {
    return report_error(status, prefix + error.what());
  }
}

// Null if the variable is unset or empty.
const char* get_setting(const char* name) {
  const char* value = std::getenv(name);
  return value && *value ? value : nullptr;
}

std::vector<uint8_t> pack_parameters(const Kernel& kernel, void** parameters, void** extra) {
  std::vector<uint8_t> bytes(kernel.parameter_bytes);
  if (parameters) {
    for (const Parameter& parameter : kernel.parameters)
      std::memcpy(&bytes[parameter.offset], *parameters++, parameter.size);
    return bytes;
  }
  constexpr uintptr_t kBufferPointer = 1, kBufferSize = 2;
  const uint8_t* buffer = nullptr;
  size_t size = 0;
  for (; extra && *extra; extra += 2) {
    if (uintptr_t(*extra) == kBufferPointer) buffer = static_cast<uint8_t*>(extra[1]);
    if (uintptr_t(*extra) == kBufferSize) size = *static_cast<size_t*>(extra[1]);
  }
  if (size != bytes.size())
    throw std::runtime_error("expected " + std::to_string(bytes.size()) + " bytes of parameters, got " +
                             std::to_string(size));
  return {buffer, buffer + size};
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// For the profile of a module with several kernels, whose PTX has no "//registers" comment.
void set_hardware_register_count(const char* kernel_name, int count) { hardware_register_counts[kernel_name] = count; }

int cuLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* /*stream*/, void** parameters,
                   void** extra) {
  if (context_stack.empty()) return report_missing_context();
  if (get_setting("GPU_SIMULATOR_SKIP_KERNELS")) return kSuccess;
  return catch_errors(kLaunchFailed, kernel->name + ": ", [&] {
    const char* profile_path = get_setting("GPU_SIMULATOR_PROFILE");
    Launch launch{.kernel = kernel,
                  .parameters = pack_parameters(*kernel, parameters, extra),
                  .is_profiling = profile_path != nullptr};
    launch.collect_allocations();
    run_grid(launch, {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes);
    if (profile_path)
      launch.profile.write_launch(profile_path, launch, {grid_x, grid_y, grid_z}, block_x * block_y * block_z);
  });
}

// The launch attributes that follow these fields are ignored.
struct LaunchConfig {
  Dim3 grid_size, block_size;
  unsigned shared_bytes;
  void* stream;
};
int cuLaunchKernelEx(const LaunchConfig* config, Kernel* kernel, void** parameters, void** extra) {
  const auto &grid = config->grid_size, &block = config->block_size;
  return cuLaunchKernel(kernel, grid[0], grid[1], grid[2], block[0], block[1], block[2], config->shared_bytes,
                        config->stream, parameters, extra);
}

int cuMemsetD32Async(uint64_t address, uint32_t value, size_t count, void* /*stream*/) {
  if (context_stack.empty()) return report_missing_context();
  if (get_setting("GPU_SIMULATOR_SKIP_KERNELS")) return kSuccess;
  return catch_errors(kInvalidValue, "cuMemsetD32Async: ", [&] {
    uint64_t begin, end;
    if (address % 4) throw std::runtime_error("misaligned address");
    if (!find_allocation(address, &begin, &end) || count > (end - address) / 4)
      throw std::runtime_error("out-of-bounds range");
    std::fill_n(reinterpret_cast<uint32_t*>(address), count, value);
    if (const char* profile_path = get_setting("GPU_SIMULATOR_PROFILE")) Profile::write_memset(profile_path, 4 * count);
  });
}

int cuModuleLoadData(LoadedModule** module, const char* ptx) {
  return catch_errors(kInvalidPtx, "", [&] { *module = new LoadedModule{parse_module(ptx)}; });
}

int cuModuleGetFunction(Kernel** function, LoadedModule* module, const char* name) {
  return catch_errors(kInvalidPtx, "", [&] {
    auto& kernel = module->kernels[name];
    if (!kernel) kernel = decode_kernel(module->source, name);
    if (hardware_register_counts.contains(name)) kernel->hardware_register_count = hardware_register_counts[name];
    *function = kernel.get();
  });
}

int cuModuleUnload(LoadedModule* module) { return delete module, kSuccess; }

int cuFuncGetParamInfo(Kernel* kernel, size_t index, size_t* offset, size_t* size) {
  if (index >= kernel->parameters.size()) return report_error(kInvalidValue, "parameter index out of range");
  *offset = kernel->parameters[index].offset;
  if (size) *size = kernel->parameters[index].size;
  return kSuccess;
}

int cuCtxGetCurrent(void** context) {
  return *context = context_stack.empty() ? nullptr : context_stack.back(), kSuccess;
}

int cuCtxPushCurrent_v2(void* context) {
  if (context != &primary_context) return report_error(kInvalidContext, "not the primary context");
  return context_stack.push_back(context), kSuccess;
}

int cuCtxPopCurrent_v2(void** context) {
  if (context_stack.empty()) return report_missing_context();
  if (context) *context = context_stack.back();
  return context_stack.pop_back(), kSuccess;
}

// Replaces the top of the stack. A null context only pops it.
int cuCtxSetCurrent(void* context) {
  if (!context_stack.empty()) context_stack.pop_back();
  return context ? cuCtxPushCurrent_v2(context) : kSuccess;
}

int cuDevicePrimaryCtxRetain(void** context, int device) {
  if (device != 0) return report_error(kInvalidValue, "device must be 0, got " + std::to_string(device));
  return *context = &primary_context, kSuccess;
}

// The keys are values of CUdevice_attribute.
int cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  static const std::map<int, int> kAttributes = {{10, 32},      {12, 65536},  {13, 1750000},  {16, 132},
                                                 {36, 2619000}, {37, 5120},   {38, 50 << 20}, {75, 9},
                                                 {76, 0},       {81, 233472}, {97, 232448}};
  if (!kAttributes.contains(attribute))
    return report_error(kInvalidValue, "device attribute " + std::to_string(attribute) + " is not simulated");
  return *value = kAttributes.at(attribute), kSuccess;
}

int cuFuncGetAttribute(int* value, int attribute, Kernel* kernel) {
  return *value = attribute == 0 ? 1024 : attribute == 4 ? kernel->hardware_register_count : 0, kSuccess;
}
int cuFuncSetAttribute(Kernel*, int, int) { return kSuccess; }
int cuFuncSetCacheConfig(Kernel*, int) { return kSuccess; }
int cuInit(unsigned) { return kSuccess; }
int cuDeviceGetCount(int* count) { return *count = 1, kSuccess; }
int cuDeviceGet(int* device, int) { return *device = 0, kSuccess; }
int cuDevicePrimaryCtxRelease_v2(int) { return kSuccess; }
int cuCtxGetDevice(int* device) { return *device = 0, kSuccess; }
int cuCtxGetLimit(size_t* value, int) { return *value = 0, kSuccess; }
int cuCtxSetLimit(int, size_t) { return kSuccess; }
int cuStreamIsCapturing(void*, int* status) { return *status = 0, kSuccess; }
int cuGetErrorString(int, const char** text) { return *text = error_message, kSuccess; }
int cuPointerGetAttribute(uint64_t* value, int, uint64_t pointer) { return *value = pointer, kSuccess; }
int cuPointerGetAttributes(unsigned, int*, void**, uint64_t) {
  return report_error(kInvalidValue, "cuPointerGetAttributes is not simulated");
}
// Version 0 keeps torch's CUDA runtime from taking this library for a real driver.
int cuDriverGetVersion(int* version) { return *version = 0, kSuccess; }

}  // extern "C"
#pragma GCC visibility pop
