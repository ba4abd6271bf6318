// The CPU kernels that Python sees.
#pragma once

#include "noise/job.h"

namespace fastdenoise::noise {

struct SampleArguments {
  Job job;
  int thread_count;
  FD_NAMED_FIELDS(job, thread_count)
};
void sample(const SampleArguments& arguments);

}  // namespace fastdenoise::noise
