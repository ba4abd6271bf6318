// Devices, streams and errors.
#include "noise/cuda/kernels.h"
#include "noise/cuda/launch.cuh"

namespace fastdenoise::noise {
namespace {

__global__ void probe_kernel() {}

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int device) : device_(device) {
    check(cudaGetDevice(&previous_));
    if (previous_ != device_) check(cudaSetDevice(device_));
  }
  ~DeviceGuard() {
    if (previous_ != device_) cudaSetDevice(previous_);
  }

 private:
  int device_, previous_ = 0;
};

}  // namespace

void sample_on_device(const DeviceArguments& arguments) {
  const DeviceGuard guard(arguments.device);
  const Job& job = arguments.job;
  for_each_piece(job, std::min(arguments.max_offset, kMaxReach), [&](const QuadJob& piece) {
    dispatch_model(job.model, [&]<class Model>() { launch<Model>(job, piece, cudaStream_t(arguments.stream)); });
  });
  check(cudaGetLastError());
}

std::string get_unavailability_reason() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe_kernel);
  cudaGetLastError();  // clears it
  return status == cudaSuccess ? "" : cudaGetErrorString(status);
}

}  // namespace fastdenoise::noise
