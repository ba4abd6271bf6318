#include "common/binding.h"
#include "copy/densify.h"

fastdenoise::Family fastdenoise::describe_family() { return {{describe_kernel<densify>("densify")}}; }
