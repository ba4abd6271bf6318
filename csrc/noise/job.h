// What Python passes to a noise kernel.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string_view>

#include "common/dtype.h"
#include "common/fields.h"

namespace fastdenoise::noise {

constexpr int kMaxRank = 8;
constexpr int kMaxLevels = 5;
constexpr int kMaxOutputs = 3;  // backward: the gradients of x and of the first two levels

// Everything that has strides. fastdenoise/noise/layout.py says what site, line and column are.
enum Operand { kX, kFirstLevel, kGrad = kFirstLevel + kMaxLevels, kOutput, kSite, kLine, kColumn, kOperands };
constexpr int kInputs = kOutput;

constexpr int kDtypeBytes[] = {4, 8, 2, 2, 1, 1, 2};

enum ModelCode { kGaussian, kHeteroscedastic, kPoissonGaussian, kSensor, kBernoulli, kImpulse };
constexpr std::array<std::string_view, 6> get_enum_names(ModelCode) {
  return {"gaussian", "heteroscedastic", "poisson_gaussian", "sensor", "bernoulli", "impulse"};
}

struct Job {
  ModelCode model;
  bool backward;
  int64_t draws, elements, grad_draw_stride;
  int64_t rank, row_length;
  int64_t sizes[kMaxRank];
  int64_t strides[kMaxRank][kOperands];
  int64_t steps[kOperands];  // from one element of a row to the next
  Dtype input_dtypes[kInputs], output_dtypes[kMaxOutputs];
  const uint64_t* key_pointer;  // if null, the key is `key`
  uint64_t key;
  std::array<const void*, kInputs> inputs;  // null for a level that is a number
  std::array<void*, kMaxOutputs> outputs;   // null for a gradient that is not needed
  std::array<double, kMaxLevels> numbers;   // of the levels
  double low, high;                         // the bounds of clipping
  FD_NAMED_FIELDS(model, backward, draws, elements, grad_draw_stride, rank, row_length, sizes, strides, steps,
                  input_dtypes, output_dtypes, key_pointer, key, inputs, outputs, numbers, low, high)

  bool clips() const { return std::isfinite(low) || std::isfinite(high); }
};

// Calls body.template operator()<Scalar, Backward>(), with the type that arithmetic is done in.
template <class Body>
void dispatch_pass(const Job& job, Body&& body) {
  if (job.input_dtypes[kX] == kFloat64) {
    job.backward ? body.template operator()<double, true>() : body.template operator()<double, false>();
  } else {
    job.backward ? body.template operator()<float, true>() : body.template operator()<float, false>();
  }
}

}  // namespace fastdenoise::noise
