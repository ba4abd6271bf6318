// The part of the CUDA runtime that nvcc's host code calls, on the simulated driver. It is linked into each module with
// hidden visibility, so that the runtime that torch has loaded does not take its place.
#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "../driver.h"

namespace {

constexpr int kSuccess = 0, kInvalidDevice = 101;

struct dim3 {
  unsigned x, y, z;
};

struct FatBinary {
  std::string ptx;
  LoadedModule* module = nullptr;
};

struct DeviceFunction {
  FatBinary* binary;
  const char* name;
};

thread_local struct {
  dim3 grid_size, block_size;
  size_t shared_bytes;
  void* stream;
} call_configuration;
thread_local int last_error = kSuccess;

// By the address of the host stub. Static constructors fill it, so it is constructed on first use.
std::map<const void*, DeviceFunction>& get_device_functions() {
  static std::map<const void*, DeviceFunction> functions;
  return functions;
}

int record_status(int status) { return status == kSuccess ? status : last_error = status; }

int load_kernel(const void* host_stub, Kernel** kernel) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  const auto [binary, name] = get_device_functions().at(host_stub);
  if (!binary->module)
    if (const int status = cuModuleLoadData(&binary->module, binary->ptx.c_str())) return record_status(status);
  return record_status(cuModuleGetFunction(kernel, binary->module, name));
}

}  // namespace

extern "C" {

// The binary must hold one uncompressed PTX image.
FatBinary* __cudaRegisterFatBinary(const void* pointer) {
  struct Header {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t image_size;
  };
  struct Wrapper {
    int magic, version;
    const Header* header;
  };
  const Header* header = static_cast<const Wrapper*>(pointer)->header;
  std::string_view image(reinterpret_cast<const char*>(header) + header->header_size, header->image_size);
  image.remove_prefix(std::min(image.find(".version"), image.size()));
  return new FatBinary{std::string(image.substr(0, image.find('\0')))};
}

void __cudaRegisterFunction(FatBinary* binary, const void* host_stub, const char* name) {
  get_device_functions()[host_stub] = {binary, name};
}

// Device variables take their initial values from the PTX, and modules stay loaded until the process exits.
void __cudaRegisterVar() {}
void __cudaRegisterFatBinaryEnd(FatBinary*) {}
void __cudaUnregisterFatBinary(FatBinary*) {}
char __cudaInitModule(FatBinary*) { return 1; }

unsigned __cudaPushCallConfiguration(dim3 grid_size, dim3 block_size, size_t shared_bytes, void* stream) {
  return call_configuration = {grid_size, block_size, shared_bytes, stream}, kSuccess;
}

int __cudaPopCallConfiguration(dim3* grid_size, dim3* block_size, size_t* shared_bytes, void** stream) {
  *grid_size = call_configuration.grid_size, *block_size = call_configuration.block_size;
  *shared_bytes = call_configuration.shared_bytes, *stream = call_configuration.stream;
  return kSuccess;
}

int cudaLaunchKernel(const void* host_stub, dim3 grid, dim3 block, void** parameters, size_t shared_bytes,
                     void* stream) {
  Kernel* kernel;
  if (const int status = load_kernel(host_stub, &kernel)) return status;
  void* context;
  cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context);
  return record_status(cuLaunchKernel(kernel, grid.x, grid.y, grid.z, block.x, block.y, block.z, shared_bytes, stream,
                                      parameters, nullptr));
}

// CUDA 13 launches through a handle, which here is the host stub.
int __cudaGetKernel(const void** handle, const void* host_stub) { return *handle = host_stub, kSuccess; }
int __cudaLaunchKernel(const void* handle, dim3 grid, dim3 block, void** parameters, size_t shared_bytes,
                       void* stream) {
  return cudaLaunchKernel(handle, grid, block, parameters, shared_bytes, stream);
}

// Reports whether the kernel loads, and leaves `attributes` unwritten.
int cudaFuncGetAttributes(void* /*attributes*/, const void* host_stub) {
  Kernel* kernel;
  return load_kernel(host_stub, &kernel);
}

int cudaGetDevice(int* device) { return *device = 0, kSuccess; }
int cudaSetDevice(int device) { return record_status(device == 0 ? kSuccess : kInvalidDevice); }
int cudaGetLastError() { return std::exchange(last_error, kSuccess); }

const char* cudaGetErrorString(int status) {
  const char* text = "invalid device ordinal";
  if (status != kInvalidDevice) cuGetErrorString(status, &text);
  return text;
}

}  // extern "C"
