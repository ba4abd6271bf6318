// From random words to uniform, normal and Tukey-lambda numbers. Every word gives a finite result.
#pragma once

#include <bit>

#include "noise/core/lanes.h"

namespace fastdenoise::noise {

// In (0, 1], from the upper 31 bits. Only rounding reaches 1.
template <class L>
FD_CORE RealOf<L> uniform(WordOf<L> word) {
  return L::to_real(word >> 1) * ScalarOf<L>(0x1p-31) + ScalarOf<L>(0x1p-32);
}

// Flips the sign by the one bit that uniform() leaves.
template <class L>
FD_CORE RealOf<L> with_random_sign(RealOf<L> value, WordOf<L> word) {
  if constexpr (sizeof(ScalarOf<L>) == 4) return std::bit_cast<RealOf<L>>(std::bit_cast<WordOf<L>>(value) ^ word << 31);
  else return L::to_real(word << 31) < 0 ? -value : value;
}

// x^n / n! for n = First, First + Step, ...
template <int First, int Step, int FloatTerms, int DoubleTerms>
struct FactorialSeries {
  static constexpr int kFloatTerms = FloatTerms, kDoubleTerms = DoubleTerms;
  static constexpr double coefficient(int index) {
    double value = 1;
    for (int n = First + Step * index; n > 1; --n) value /= n;
    return value;
  }
};

template <class L>
struct NormalPair {
  RealOf<L> first, second;
};

// Box-Muller, in two steps that a CPU runs as separate loops.
template <class L>
FD_CORE RealOf<L> squared_radius(WordOf<L> radius_word) {
  return at_least<L>(-2 * L::log(uniform<L>(radius_word)), 0);  // a GPU's can be negative near 1
}

// The angle covers half a circle, where short series do, and the radius has a sign.
template <class L>
FD_CORE NormalPair<L> normal_pair(RealOf<L> radius_squared, WordOf<L> radius_word, WordOf<L> angle_word) {
  const auto radius = with_random_sign<L>(L::sqrt(radius_squared), radius_word);
  const auto angle = L::to_real(angle_word) * ScalarOf<L>(3.14159265358979323846 * 0x1p-32);
  if constexpr (requires { L::sine(angle); }) {
    return {radius * L::cosine(angle), radius * L::sine(angle)};
  } else {
    const auto minus_square = -angle * angle;
    return {radius * sum_series<L, FactorialSeries<0, 2, 7, 11>>(minus_square),
            radius * angle * sum_series<L, FactorialSeries<1, 2, 6, 11>>(minus_square)};
  }
}

template <class L>
FD_CORE NormalPair<L> normal_pair(WordOf<L> radius_word, WordOf<L> angle_word) {
  return normal_pair<L>(squared_radius<L>(radius_word), radius_word, angle_word);
}

// (u^shape - (1 - u)^shape) / shape, rearranged so that nothing cancels as the shape nears 0.
template <class L>
FD_CORE RealOf<L> tukey_lambda(WordOf<L> word, RealOf<L> shape) {
  using S = ScalarOf<L>;
  const auto tail = uniform<L>(word) * S(0.5);
  const auto log_rest = L::log(1 - tail);
  const auto logit = L::log(tail) - log_rest;
  const auto power = shape * logit;
  const auto expm1_over_shape = power * power < S(0.0625)
                                    ? logit * sum_series<L, FactorialSeries<1, 1, 6, 12>>(power)
                                    : L::divide(L::exp(power) - 1, shape);
  return with_random_sign<L>(L::exp(shape * log_rest) * expm1_over_shape, word);
}

}  // namespace fastdenoise::noise
