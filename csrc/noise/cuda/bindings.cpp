#include "common/binding.h"
#include "noise/cuda/kernels.h"

fastdenoise::Family fastdenoise::describe_family() {
  return {{describe_kernel<noise::sample_on_device>("sample_on_device")}, noise::get_unavailability_reason};
}
