// A U-Net's convolutions, on dense channels-last float32 images. fastdenoise/conv validates everything that these
// trust, and passes no empty tensor.
#pragma once

#include <cstdint>

#include "common/fields.h"

namespace fastdenoise::conv {

// 3x3, with weight[out * out_stride + in * in_stride + (3 * row + column) * tap_stride].
struct ConvolutionShape {
  int64_t batch_size, height, width, in_channels, out_channels, out_stride, in_stride, tap_stride;
  FD_NAMED_FIELDS(batch_size, height, width, in_channels, out_channels, out_stride, in_stride, tap_stride)
};

// `input` reads as zero where `gate` is at most zero. `gate`, `bias` and `residual` may be null.
// With `glu`, `output` has half of the channels, a multiple of 16: the first half times the sigmoid of the second.
// That sigmoid goes to `sigmoid`, unless it is null.
struct ConvolutionArguments {
  ConvolutionShape shape;
  const float *input, *gate, *weight, *bias, *residual;
  float *output, *sigmoid;
  bool relu, glu;
  int thread_count;
  FD_NAMED_FIELDS(shape, input, gate, weight, bias, residual, output, sigmoid, relu, glu, thread_count)
};
void convolve(const ConvolutionArguments& arguments);

// `grad_hidden` is the gradient before the gated linear unit, with twice `channel_count` channels.
struct GluGradientArguments {
  int64_t pixel_count, channel_count;
  const float *grad_output, *output, *sigmoid;
  float* grad_hidden;
  int thread_count;
  FD_NAMED_FIELDS(pixel_count, channel_count, grad_output, output, sigmoid, grad_hidden, thread_count)
};
void compute_glu_gradient(const GluGradientArguments& arguments);

// `grad_output` reads as zero where `gate` is at most zero. `gate` and `grad_bias` may be null.
struct ParameterGradientArguments {
  ConvolutionShape shape;
  const float *input, *grad_output, *gate;
  float *grad_weight, *grad_bias;
  int thread_count;
  FD_NAMED_FIELDS(shape, input, grad_output, gate, grad_weight, grad_bias, thread_count)
};
void compute_parameter_gradients(const ParameterGradientArguments& arguments);

// 2x2 with stride 2, with weight[coarse * coarse_stride + fine * fine_stride + (2 * row + column) * tap_stride].
// `pixel_count` and `width` are those of the coarse images.
struct ResamplingShape {
  int64_t pixel_count, width, coarse_channels, fine_channels, coarse_stride, fine_stride, tap_stride;
  FD_NAMED_FIELDS(pixel_count, width, coarse_channels, fine_channels, coarse_stride, fine_stride, tap_stride)
};

// `addend` may be null. It is the bias of `downsample`, and the skip connection of `upsample`.
struct ResamplingArguments {
  ResamplingShape shape;
  const float *input, *weight, *addend;
  float* output;
  int thread_count;
  FD_NAMED_FIELDS(shape, input, weight, addend, output, thread_count)
};
void downsample(const ResamplingArguments& arguments);
void upsample(const ResamplingArguments& arguments);

// One of `coarse` and `fine` is the input, and the other the output's gradient. `grad_bias`, which may be null, is
// the sum of `coarse`.
struct ResamplingGradientArguments {
  ResamplingShape shape;
  const float *coarse, *fine;
  float *grad_weight, *grad_bias;
  int thread_count;
  FD_NAMED_FIELDS(shape, coarse, fine, grad_weight, grad_bias, thread_count)
};
void compute_resampling_gradients(const ResamplingGradientArguments& arguments);

}  // namespace fastdenoise::conv
