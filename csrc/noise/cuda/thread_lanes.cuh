// The sampling core's lanes in CUDA: one number in each thread.
#pragma once

#include <cmath>

#include "noise/core/poisson.h"

namespace fastdenoise::noise {

template <class S>
struct PreciseLanes {
  using Scalar = S;
  using Real = S;
  using Word = uint32_t;
  using Wide = uint32_t;

  static FD_CORE S fill(S value) { return value; }
  static FD_CORE S to_real(Word word) { return S(int32_t(word)); }
  static FD_CORE S divide(S a, S b) { return a / b; }
  static FD_CORE S sqrt(S x) { return std::sqrt(x); }
  static FD_CORE S log(S x) { return std::log(x); }
  static FD_CORE S exp(S x) { return std::exp(x); }
  static FD_CORE S floor(S x) { return std::floor(x); }
  static FD_CORE S reciprocal(int n) { return 1 / S(n); }
  static FD_CORE bool any(bool mask) { return mask; }

  static FD_CORE Product<Wide> multiply(Wide word, uint32_t factor) {
#if defined(__CUDA_ARCH__)
    return {__umulhi(word, factor), word * factor};
#else
    return {Wide(uint64_t{word} * factor >> 32), word * factor};
#endif
  }
};

template <class S>
struct ThreadLanes : PreciseLanes<S> {};

struct Reciprocals {
  float values[kMaxInvertedCount + 1] = {};

  constexpr Reciprocals() {
    for (int n = 1; n <= kMaxInvertedCount; ++n) values[n] = 1.0f / n;
  }
};

static __constant__ const Reciprocals kReciprocals;

#if defined(__CUDA_ARCH__)
// The special function unit is within a few ulp, or within 4e-7 where a logarithm or a sine is near 0.
template <>
struct ThreadLanes<float> : PreciseLanes<float> {
  static FD_CORE float divide(float a, float b) { return __fdividef(a, b); }
  static FD_CORE float exp(float x) { return __expf(x); }
  static FD_CORE float sine(float x) { return __sinf(x); }
  static FD_CORE float cosine(float x) { return __cosf(x); }
  static FD_CORE float reciprocal(int n) { return kReciprocals.values[n]; }

  // The core takes no logarithm of a subnormal number.
  static FD_CORE float log(float x) {
    asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x * 0.693147180559945f;
  }

  static FD_CORE float sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
};
#endif

}  // namespace fastdenoise::noise
