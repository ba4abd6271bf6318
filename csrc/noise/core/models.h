// The noise models: what each does with one element and its random numbers, forward and backward.
#pragma once

#include <limits>

#include "noise/core/poisson.h"
#include "noise/job.h"

namespace fastdenoise::noise {

// The random numbers that a model can ask for.
enum Need { kNormal = 1, kCount = 2, kMainWord = 4, kQuantizationWord = 8, kRowNormal = 16, kColorWord = 32 };

template <class L>
struct Element {
  RealOf<L> x, levels[kMaxLevels];
  RealOf<L> normal, row_normal;
  RealOf<L> rate, count;  // poisson_rate(x, levels[0]) and a draw at that rate
  WordOf<L> main_word, extra_word;
};

template <class L>
struct Sample {
  RealOf<L> value;
  MaskOf<L> valid;
  RealOf<L> slopes[kMaxOutputs];  // of the value in x and in the first two levels
};

template <class L>
FD_CORE MaskOf<L> is_within(RealOf<L> value, ScalarOf<L> low, ScalarOf<L> high) {
  return (value >= low) & (value <= high);
}

template <class L>
FD_CORE MaskOf<L> is_level(RealOf<L> value) {
  return is_within<L>(value, 0, std::numeric_limits<ScalarOf<L>>::max());
}

template <class L>
FD_CORE RealOf<L> with_shot_noise(const Element<L>& e) {
  return e.rate > 0 ? e.levels[0] * e.count : e.x;
}

struct Gaussian {
  static constexpr int kLevels = 1, kSlopes = 2, kNeeds = kNormal;

  template <class L>
  static FD_CORE Sample<L> sample(const Element<L>& e) {
    return {e.x + e.levels[0] * e.normal, is_level<L>(e.levels[0]), {L::fill(1), e.normal}};
  }
};

// Both forms have the slopes of x + sqrt(variance) * z, with the standardized noise z held fixed.
template <bool Exact>
struct ShotAndRead {
  static constexpr int kLevels = 2, kSlopes = 3, kNeeds = kNormal | (Exact ? kCount : 0);

  template <class L>
  static FD_CORE Sample<L> sample(const Element<L>& e) {
    const auto shot = e.levels[0], read_var = e.levels[1], zero = L::fill(0);
    const auto signal = at_least<L>(e.x, 0);
    const auto variance = shot * signal + read_var;
    const auto center = Exact ? with_shot_noise(e) : e.x;
    const auto gaussian = L::sqrt(Exact ? read_var : variance) * e.normal;
    const auto noise = Exact ? center - e.x + gaussian : gaussian;
    const auto slope = variance > 0 ? L::divide(noise, 2 * variance) : zero;
    return {center + gaussian,
            is_level<L>(shot) & is_level<L>(read_var),
            {1 + (e.x > 0 ? slope * shot : zero), slope * signal, slope}};
  }
};

struct Sensor {
  static constexpr int kLevels = 5, kSlopes = 1, kNeeds = kCount | kMainWord | kQuantizationWord | kRowNormal;

  template <class L>
  static FD_CORE Sample<L> sample(const Element<L>& e) {
    const auto& [shot, read_scale, shape, row_sigma, step] = e.levels;
    const auto noise = read_scale * tukey_lambda<L>(e.main_word, shape) + row_sigma * e.row_normal +
                       step * (uniform<L>(e.extra_word) - ScalarOf<L>(0.5));
    const auto valid = is_level<L>(shot) & is_level<L>(read_scale) & is_within<L>(shape, -1, 1) &
                       is_level<L>(row_sigma) & is_level<L>(step);
    return {with_shot_noise(e) + noise, valid, {L::fill(1)}};
  }
};

// Replaces whole pixels, with a random color or with black.
template <bool Colored>
struct Replacement {
  static constexpr int kLevels = 1, kSlopes = 1, kNeeds = kMainWord | (Colored ? kColorWord : 0);

  template <class L>
  static FD_CORE Sample<L> sample(const Element<L>& e) {
    const auto kept = uniform<L>(e.main_word) > e.levels[0];
    const auto color = Colored ? uniform<L>(e.extra_word) : L::fill(0);
    return {kept ? e.x : color, is_within<L>(e.levels[0], 0, 1), {kept ? L::fill(1) : L::fill(0)}};
  }
};

template <class L>
FD_CORE RealOf<L> not_a_number() {
  return L::fill(std::numeric_limits<ScalarOf<L>>::quiet_NaN());
}

template <class L>
FD_CORE RealOf<L> forward_value(const Sample<L>& sample) {
  return sample.valid ? sample.value : not_a_number<L>();
}

// NaN stays NaN.
template <class L>
FD_CORE RealOf<L> clip(RealOf<L> value, ScalarOf<L> low, ScalarOf<L> high) {
  const auto raised = value < low ? L::fill(low) : value;
  return raised > high ? L::fill(high) : raised;
}

// Exactly zero where the element was clipped or replaced, and NaN where its value is.
template <class L>
FD_CORE RealOf<L> backward_value(const Sample<L>& sample, int output, RealOf<L> grad, ScalarOf<L> low,
                                 ScalarOf<L> high) {
  const auto slope = sample.slopes[output];
  const auto gradient = (is_within<L>(sample.value, low, high) & (slope != 0)) ? grad * slope : L::fill(0);
  return (sample.valid & (sample.value == sample.value)) ? gradient : not_a_number<L>();
}

// Calls body.template operator()<Model>().
template <class Body>
void dispatch_model(int64_t code, Body&& body) {
  switch (code) {
    case kGaussian: return body.template operator()<Gaussian>();
    case kHeteroscedastic: return body.template operator()<ShotAndRead<false>>();
    case kPoissonGaussian: return body.template operator()<ShotAndRead<true>>();
    case kSensor: return body.template operator()<Sensor>();
    case kBernoulli: return body.template operator()<Replacement<false>>();
    case kImpulse: return body.template operator()<Replacement<true>>();
  }
  throw std::invalid_argument("unknown noise model");
}

}  // namespace fastdenoise::noise
