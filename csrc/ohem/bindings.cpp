#include "common/binding.h"
#include "ohem/kernels.h"

fastdenoise::Family fastdenoise::describe_family() {
  return {{
      describe_kernel<ohem::compute_patch_losses>("compute_patch_losses"),
      describe_kernel<ohem::compute_patch_gradients>("compute_patch_gradients"),
      describe_kernel<ohem::suppress_overlaps>("suppress_overlaps"),
      describe_kernel<ohem::select_hardest>("select_hardest"),
      describe_kernel<ohem::compute_loss_gradients>("compute_loss_gradients"),
      describe_kernel<ohem::select_regions>("select_regions"),
      describe_kernel<ohem::extract_crops>("extract_crops"),
      describe_kernel<ohem::compute_pixel_losses>("compute_pixel_losses"),
      describe_kernel<ohem::compute_pixel_gradients>("compute_pixel_gradients"),
  }};
}
