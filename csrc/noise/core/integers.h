// uint8 and uint16 images, whose largest value is white. The models work on values with white at 1.
#pragma once

#include "noise/core/lanes.h"

namespace fastdenoise::noise {

template <class T>
constexpr float kWhite = float(T(-1));

template <class T>
FD_CORE float dequantize(T value) {
  return float(value) * (1 / kWhite<T>);
}

// Clamped and offset, so that truncating it rounds `value` to the nearest T. NaN gives 0.
template <class T, class Real>
FD_CORE Real scale_for_truncation(Real value) {
  const Real scaled = value * kWhite<T> + 0.5f;
  const Real raised = scaled > 0 ? scaled : Real{};
  return raised < kWhite<T> ? raised : Real{} + kWhite<T>;
}

}  // namespace fastdenoise::noise
