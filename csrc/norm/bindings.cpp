#include "common/binding.h"
#include "norm/norm.h"

fastdenoise::Family fastdenoise::describe_family() {
  return {{
      describe_kernel<norm::run_forward>("run_forward"),
      describe_kernel<norm::run_backward>("run_backward"),
  }};
}
