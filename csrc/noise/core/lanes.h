// The sampling core is written once, over a type L of "lanes": SIMD vectors on a CPU (simd_lanes.h) and
// single numbers in CUDA (cuda/thread_lanes.cuh). L provides
//   Scalar, Real   float or double, and lanes of it. Comparisons give masks for `&`, `|`, `!` and `?:`.
//   Word           as many 32-bit lanes
//   Wide           lanes of at least 32 bits, of which Philox reads the low 32
//   fill, to_real (of a Word read as signed), multiply (of Wide), reciprocal (of a small integer), any,
//   and the elementary functions; sine and cosine only if the hardware has them.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define FD_CORE __host__ __device__ __forceinline__
#else
#define FD_CORE inline __attribute__((always_inline))
#endif

#if defined(__CUDA_ARCH__)
#define FD_UNROLL _Pragma("unroll")
#define FD_UNROLL_ON_CPU _Pragma("unroll 1")
#elif defined(__CUDACC__)
#define FD_UNROLL
#define FD_UNROLL_ON_CPU
#else
#define FD_UNROLL _Pragma("GCC unroll 16")
#define FD_UNROLL_ON_CPU FD_UNROLL
#endif

namespace fastdenoise::noise {

template <class L>
using ScalarOf = typename L::Scalar;
template <class L>
using RealOf = typename L::Real;
template <class L>
using WordOf = typename L::Word;
template <class L>
using MaskOf = decltype((RealOf<L>{} < RealOf<L>{}) & (RealOf<L>{} < RealOf<L>{}));

template <class Wide>
struct Product {
  Wide high, low;
};

// The sum of Series::coefficient(i) x^i, with enough terms for the precision of L.
template <class L, class Series, int Index = 0>
FD_CORE RealOf<L> sum_series(RealOf<L> x) {
  constexpr int terms = sizeof(ScalarOf<L>) == 4 ? Series::kFloatTerms : Series::kDoubleTerms;
  constexpr auto coefficient = ScalarOf<L>(Series::coefficient(Index));
  if constexpr (Index + 1 == terms) return L::fill(coefficient);
  else return sum_series<L, Series, Index + 1>(x) * x + coefficient;
}

// NaN gives `low`.
template <class L>
FD_CORE RealOf<L> at_least(RealOf<L> x, ScalarOf<L> low) {
  return x > low ? x : L::fill(low);
}

}  // namespace fastdenoise::noise
