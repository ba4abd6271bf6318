// Elementary functions on Vec<float> and Vec<double>.
#pragma once

#include <array>
#include <cmath>
#include <limits>
#include <numbers>

#include "common/simd.h"

namespace fastdenoise::simd {

template <class V>
FD_INLINE V sqrt(V value) {
  for (int lane = 0; lane < kLanes<Element<V>>; ++lane) value[lane] = std::sqrt(value[lane]);  // vectorized
  return value;
}

// 1 / sqrt(x) within 4 ulp, without the divider, for positive normal x. Anything else may give NaN.
template <class V>
FD_INLINE V rsqrt(V x) {
#if defined(__AVX2__)
  if constexpr (sizeof(Element<V>) == 4) {
#if defined(__AVX512F__)
    const V estimate = _mm512_maskz_rsqrt14_ps(0xffff, x);
#else
    const V estimate = _mm256_rsqrt_ps(x);
#endif
    return estimate + estimate * (0.5f - (0.5f * x * estimate) * estimate);  // one step of Newton's method
  }
#endif
  return 1 / sqrt(x);
}

namespace detail {

template <class T>
struct Format {
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissaBits = std::numeric_limits<T>::digits - 1;
  static constexpr int kBias = std::numeric_limits<T>::max_exponent - 1;
  // Adding it rounds to an integer, which lands in the low bits of the mantissa.
  static constexpr T kRounder = T(1.5) * T(uint64_t{1} << kMantissaBits);
  // ln 2 in two parts, the first so short that its product with any exponent is exact.
  static constexpr T kLn2High = T(0.693359375);
  static constexpr T kLn2Low = T(-2.12194440054690582768e-4);
  using Bits = Vec<std::conditional_t<kSingle, uint32_t, uint64_t>>;
};

// Sum of coefficient(i) x^i for i below Terms.
template <int Terms, class V, class Coefficient>
FD_INLINE V series(V x, Coefficient) {
  static constexpr auto table = [] {
    std::array<Element<V>, Terms> values;
    for (int i = 0; i < Terms; ++i) values[i] = Element<V>(Coefficient{}(i));
    return values;
  }();
  V total = broadcast(table[Terms - 1]);
#pragma GCC unroll 16
  for (int i = Terms - 2; i >= 0; --i) total = total * x + table[i];
  return total;
}

}  // namespace detail

// Within 2 ulp. Gives 0 below about the smallest normal number and infinity above 2^(max exponent - 1/2).
template <class V>
FD_INLINE V exp(V x) {
  using T = Element<V>;
  using F = detail::Format<T>;
  constexpr T limit = F::kBias * std::numbers::ln2_v<T>;
  x = x < -limit ? broadcast(-limit) : x;
  x = x > limit + T(0.5) ? broadcast(limit + T(0.5)) : x;
  const V shifted = x * std::numbers::log2e_v<T> + (F::kRounder + F::kBias);
  const V exponent = shifted - (F::kRounder + F::kBias);
  const V rest = x - exponent * F::kLn2High - exponent * F::kLn2Low;
  const V power_of_two = V(typename F::Bits(shifted) << F::kMantissaBits);
  return power_of_two * detail::series<F::kSingle ? 8 : 14>(rest, [](int i) {
           double term = 1;
           while (i > 1) term /= i--;
           return term;
         });
}

// Within 2 ulp for positive normal numbers. Infinity and NaN pass through; other input is not allowed.
template <class V>
FD_INLINE V log(V x) {
  using T = Element<V>;
  using F = detail::Format<T>;
  using Bits = typename F::Bits;
  // Splits x into 2^exponent * mantissa, with the mantissa in [sqrt(1/2), sqrt(2)).
  const Bits one = Bits(broadcast(T(1)));
  const Bits biased = (Bits(x) + (one - Bits(broadcast(std::numbers::sqrt2_v<T> / 2)))) >> F::kMantissaBits;
  const V mantissa = V(Bits(x) - (biased << F::kMantissaBits) + one);
  const V exponent = V(biased + Bits(broadcast(F::kRounder))) - (F::kRounder + F::kBias);
  const V s = (mantissa - 1) / (mantissa + 1);  // log(mantissa) = 2 atanh(s)
  const V rest = s * detail::series<F::kSingle ? 5 : 11>(s * s, [](int i) { return 2.0 / (2 * i + 1); });
  const V result = exponent * F::kLn2High + (exponent * F::kLn2Low + rest);
  return x < std::numeric_limits<T>::infinity() ? result : x;
}

}  // namespace fastdenoise::simd
