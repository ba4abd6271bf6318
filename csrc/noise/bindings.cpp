#include "common/binding.h"
#include "noise/kernels.h"

fastdenoise::Family fastdenoise::describe_family() { return {{describe_kernel<noise::sample>("sample")}}; }
