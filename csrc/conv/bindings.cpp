#include "common/binding.h"
#include "conv/conv.h"

fastdenoise::Family fastdenoise::describe_family() {
  return {{
      describe_kernel<conv::convolve>("convolve"),
      describe_kernel<conv::compute_glu_gradient>("compute_glu_gradient"),
      describe_kernel<conv::compute_parameter_gradients>("compute_parameter_gradients"),
      describe_kernel<conv::downsample>("downsample"),
      describe_kernel<conv::upsample>("upsample"),
      describe_kernel<conv::compute_resampling_gradients>("compute_resampling_gradients"),
  }};
}
