// What the mining kernels take. Arrays given as void* hold the accumulation type: double for double
// input, float otherwise. Python has validated every size, and none is zero.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "common/dtype.h"
#include "common/fields.h"

namespace fastdenoise::ohem {

enum class Loss { kL1, kL2, kCharbonnier, kHuber, kL0, kRelativeL2 };
constexpr std::array<std::string_view, 6> get_enum_names(Loss) {
  return {"l1", "l2", "charbonnier", "huber", "l0", "relative_l2"};
}

// Patches along one image axis.
struct AxisSpec {
  int64_t size, patch_size, stride, patch_count;
  FD_NAMED_FIELDS(size, patch_size, stride, patch_count)
};

// `data` is null for an absent operand.
template <int Rank>
struct Strided {
  void* data;
  Dtype dtype;
  std::array<int64_t, Rank> strides;
  FD_NAMED_FIELDS(data, dtype, strides)
};
using Images = Strided<5>;  // (N, C, D, H, W); a 2-D image has one slice

// One value for each patch: (image, layer, row, column).
struct PatchGrid : Strided<4> {
  template <class T>
  T* get_row(int64_t image, int64_t layer, int64_t row) const {
    return static_cast<T*>(data) + image * strides[0] + layer * strides[1] + row * strides[2];
  }
  int64_t get_column_stride() const { return strides[3]; }
};

// `mask` is bool, or holds weights.
struct PatchProblem {
  Images input, target, mask;
  int64_t image_count, channel_count;
  bool is_channels_last;
  AxisSpec depth, vertical, horizontal;
  Loss loss;
  double parameter;
  const void* tensor_parameter;  // if not null, replaces `parameter`
  FD_NAMED_FIELDS(input, target, mask, image_count, channel_count, is_channels_last, depth, vertical, horizontal,
                  loss, parameter, tensor_parameter)
};

// `counts` are the summed weights of each patch. Optional: `scores` are losses - score_offset, and `validity` is a
// second copy of the counts.
struct PatchLossArguments {
  PatchProblem problem;
  PatchGrid score_offset, losses, counts, scores, validity;
  int thread_count;
  FD_NAMED_FIELDS(problem, score_offset, losses, counts, scores, validity, thread_count)
};
void compute_patch_losses(const PatchLossArguments& arguments);

// With `kept`, `grad_output` is one value that the kept patches share equally.
// The gradients are dense, in the layout that `is_channels_last` names. Either may be null.
struct PatchGradientArguments {
  PatchProblem problem;
  PatchGrid grad_output, counts, kept;
  const void* kept_count;
  void *grad_input, *grad_target;
  int thread_count;
  FD_NAMED_FIELDS(problem, grad_output, counts, kept, kept_count, grad_input, grad_target, thread_count)
};
void compute_patch_gradients(const PatchGradientArguments& arguments);

// Zeroes `validity` for each patch that overlaps a harder survivor, at most `radii` patches away.
struct SuppressionArguments {
  Dtype dtype;
  const void* scores;
  void* validity;
  int64_t image_count;
  std::array<AxisSpec, 3> axes;
  std::array<int64_t, 3> radii;
  double iou;
  int thread_count;
  FD_NAMED_FIELDS(dtype, scores, validity, image_count, axes, radii, iou, thread_count)
};
void suppress_overlaps(const SuppressionArguments& arguments);

// Marks the hardest of each group's candidates, of those whose `validity` is not zero. That may be null.
struct SelectionArguments {
  Dtype dtype, validity_dtype;
  const void *losses, *scores, *validity;
  int64_t group_count, group_size;
  double ratio;
  int64_t min_kept;
  double threshold;
  bool* kept;
  void *mean_loss, *kept_count;
  int thread_count;
  FD_NAMED_FIELDS(dtype, validity_dtype, losses, scores, validity, group_count, group_size, ratio, min_kept, threshold,
                  kept, mean_loss, kept_count, thread_count)
};
void select_hardest(const SelectionArguments& arguments);

// The gradient of the mean of the kept losses.
struct LossGradientArguments {
  Dtype dtype;
  const bool* kept;
  const void *grad_output, *kept_count;
  void* grad_losses;
  int64_t size;
  int thread_count;
  FD_NAMED_FIELDS(dtype, kept, grad_output, kept_count, grad_losses, size, thread_count)
};
void compute_loss_gradients(const LossGradientArguments& arguments);

// Marks the first `max_kept` survivors of greedy suppression in each image. Boxes are rows of x1, y1, x2, y2.
struct RegionArguments {
  Dtype dtype;
  const void *losses, *boxes;
  const int64_t* image_indices;
  bool* kept;
  int64_t region_count, max_kept;
  double iou;
  int thread_count;
  FD_NAMED_FIELDS(dtype, losses, boxes, image_indices, kept, region_count, max_kept, iou, thread_count)
};
void select_regions(const RegionArguments& arguments);

// Crops along one axis, in the target's pixels. `scale` is the target's size over the source's.
struct CropAxis {
  AxisSpec patches;
  int64_t margin, scale, crop_size;
  FD_NAMED_FIELDS(patches, margin, scale, crop_size)
};

// One tensor, or null, and the tensor of its crops.
struct CropOperand {
  const char* images;
  char* crops;
  int64_t item_size, channel_count;
  std::array<int64_t, 5> image_strides, crop_strides;
  FD_NAMED_FIELDS(images, crops, item_size, channel_count, image_strides, crop_strides)
};

// Crops the first `crop_count` kept patches. Where fewer are kept, the spare crops are of patch 0, with an empty mask.
// The mask's crops are contiguous, and are written even if there is no mask.
struct CropArguments {
  CropOperand source, target, mask;
  int64_t image_count, crop_count;
  std::array<CropAxis, 3> axes;
  const bool* kept;
  int64_t* origins;  // for each crop its image, and its origin along the last `spatial_rank` axes
  int spatial_rank, thread_count;
  FD_NAMED_FIELDS(source, target, mask, image_count, crop_count, axes, kept, origins, spatial_rank, thread_count)
};
void extract_crops(const CropArguments& arguments);

// The logits, as rows of evenly spaced pixels. Interleaved classes have a stride of 1.
struct LogitLayout {
  int64_t group_count, row_count, row_length;
  int64_t group_stride, row_stride, pixel_stride, class_stride;
  FD_NAMED_FIELDS(group_count, row_count, row_length, group_stride, row_stride, pixel_stride, class_stride)
};

// The gradient is dense, as (images, classes, pixels); interleaved classes come as one pixel per image.
// `sums` are of exp(logit - peak), and 0 at ignored pixels.
struct PixelProblem {
  Dtype dtype;
  const void* logits;
  LogitLayout layout;
  const int64_t* labels;
  const void *weight, *weight_sum;  // the sum only with smoothing
  double label_smoothing;
  int64_t image_count, class_count, pixel_count;
  void *peaks, *sums;
  FD_NAMED_FIELDS(dtype, logits, layout, labels, weight, weight_sum, label_smoothing, image_count, class_count,
                  pixel_count, peaks, sums)
};

struct PixelLossArguments {
  PixelProblem problem;
  int64_t ignore_index;
  void* losses;
  int thread_count;
  FD_NAMED_FIELDS(problem, ignore_index, losses, thread_count)
};
// Returns false if a label is out of range.
bool compute_pixel_losses(const PixelLossArguments& arguments);

struct PixelGradientArguments {
  PixelProblem problem;
  const void *grad_output, *kept_count;
  const bool* kept;
  void* grad_logits;
  int thread_count;
  FD_NAMED_FIELDS(problem, grad_output, kept_count, kept, grad_logits, thread_count)
};
void compute_pixel_gradients(const PixelGradientArguments& arguments);

}  // namespace fastdenoise::ohem
