// Switchable normalization on the CPU. fastdenoise/norm validates everything that these trust.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "common/dtype.h"
#include "common/fields.h"

namespace fastdenoise::norm {

enum Mixture { kInstanceLayerBatch, kInstanceLayer, kLayerBatch };
constexpr std::array<std::string_view, 3> get_enum_names(Mixture) {
  return {"instance_layer_batch", "instance_layer", "layer_batch"};
}

enum Activation { kIdentity, kRelu, kLeakyRelu, kSilu, kGelu, kRelu6, kHardswish };
constexpr std::array<std::string_view, 7> get_enum_names(Activation) {
  return {"None", "relu", "leaky_relu", "silu", "gelu", "relu6", "hardswish"};
}

// What both directions take.
struct Problem {
  int64_t batch_size, channel_count, plane_size, group_count, correction;
  bool is_channels_last, uses_batch_statistics;
  Dtype dtype, parameter_dtype;
  Mixture mixture;
  Activation activation;
  double negative_slope;
  FD_NAMED_FIELDS(batch_size, channel_count, plane_size, group_count, correction, is_channels_last,
                  uses_batch_statistics, dtype, parameter_dtype, mixture, activation, negative_slope)
};

// `Coefficients` in fastdenoise/norm/constants.py.
struct Coefficients {
  double eps, running_weight, batch_weight, squared_mean_weight;
  double layer_within, layer_between, batch_within, batch_between;
  FD_NAMED_FIELDS(eps, running_weight, batch_weight, squared_mean_weight, layer_within, layer_between, batch_within,
                  batch_between)
};

// A synchronized layer runs the reducing and the applying stage apart, with its collective between them.
struct ForwardArguments {
  Problem problem;
  Coefficients coefficients;
  const void *input, *weight, *bias, *mean_weight, *var_weight, *residual;
  void *running_mean, *running_var, *output, *statistics;
  bool reduces, applies;
  int thread_count;
  FD_NAMED_FIELDS(problem, coefficients, input, weight, bias, mean_weight, var_weight, residual, running_mean,
                  running_var, output, statistics, reduces, applies, thread_count)
};

// `activation_source` and `grad_residual` are null unless there are both a residual and an activation.
struct BackwardArguments {
  Problem problem;
  const void *grad_output, *input, *weight, *bias, *activation_source;
  void *statistics, *totals;  // of one size
  void *grad_input, *grad_weight, *grad_bias, *grad_mean_weight, *grad_var_weight, *grad_residual;
  bool reduces, applies;
  int thread_count;
  FD_NAMED_FIELDS(problem, grad_output, input, weight, bias, activation_source, statistics, totals, grad_input,
                  grad_weight, grad_bias, grad_mean_weight, grad_var_weight, grad_residual, reduces, applies,
                  thread_count)
};

void run_forward(const ForwardArguments& arguments);
void run_backward(const BackwardArguments& arguments);

}  // namespace fastdenoise::norm
