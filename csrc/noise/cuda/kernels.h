// The CUDA kernels that Python sees.
#pragma once

#include <cstdint>
#include <string>

#include "noise/job.h"

namespace fastdenoise::noise {

struct DeviceArguments {
  Job job;
  int device;
  uintptr_t stream;
  int64_t max_offset;  // a job with larger offsets, or more than 32-bit ones, runs as several kernels
  FD_NAMED_FIELDS(job, device, stream, max_offset)
};
void sample_on_device(const DeviceArguments& arguments);

// Empty if the driver and the current device can run the kernels.
std::string get_unavailability_reason();

}  // namespace fastdenoise::noise
