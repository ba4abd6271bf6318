// The sampling core's lanes on a CPU: one SIMD vector.
#pragma once

#include "common/simd_math.h"
#include "noise/core/lanes.h"

namespace fastdenoise::noise {

template <class S>
struct SimdLanes {
  static constexpr int kWidth = simd::kLanes<S>;
  using Scalar = S;
  using Real = simd::Vec<S>;
  using Word = simd::Vec<uint32_t, kWidth>;
  using Wide = simd::Vec<uint64_t>;

  static FD_INLINE Real fill(S value) { return simd::broadcast(value); }
  static FD_INLINE Real divide(Real a, Real b) { return a / b; }
  static FD_INLINE S reciprocal(int n) { return S(1) / S(n); }
  static FD_INLINE Real sqrt(Real x) { return simd::sqrt(x); }
  static FD_INLINE Real log(Real x) { return simd::log(x); }
  static FD_INLINE Real exp(Real x) { return simd::exp(x); }

  static FD_INLINE Real to_real(Word word) {
    return __builtin_convertvector(simd::Vec<int32_t, kWidth>(word), Real);
  }

  static FD_INLINE Real floor(Real x) {
#if defined(__AVX512F__)
    if constexpr (sizeof(S) == 4) return _mm512_maskz_roundscale_ps(0xffff, x, _MM_FROUND_FLOOR);
    else return _mm512_maskz_roundscale_pd(0xff, x, _MM_FROUND_FLOOR);
#elif defined(__AVX2__)
    if constexpr (sizeof(S) == 4) return _mm256_floor_ps(x);
    else return _mm256_floor_pd(x);
#else
    constexpr S whole_from = S(uint64_t{1} << (std::numeric_limits<S>::digits - 1));
    const Real rounder = x < 0 ? fill(-whole_from) : fill(whole_from);
    const Real nearest = ((x < whole_from) & (x > -whole_from)) ? x + rounder - rounder : x;
    return nearest > x ? nearest - 1 : nearest;
#endif
  }

  static FD_INLINE Product<Wide> multiply(Wide words, uint32_t factor) {
    const Wide product = multiply_low_halves(words, Wide{} + factor);
    return {product >> 32, product};
  }

  static FD_INLINE Wide multiply_low_halves(Wide words, Wide factors) {
#if defined(__AVX512F__)
    return Wide(_mm512_maskz_mul_epu32(0xff, __m512i(words), __m512i(factors)));
#elif defined(__AVX2__)
    return Wide(_mm256_mul_epu32(__m256i(words), __m256i(factors)));
#elif defined(__SSE2__)
    return Wide(_mm_mul_epu32(__m128i(words), __m128i(factors)));
#else
    return (words & 0xffffffffu) * factors;
#endif
  }

  // One bit for each lane.
  static FD_INLINE unsigned bits(simd::Mask<S> mask) {
#if defined(__AVX512F__)
    return sizeof(S) == 4 ? _mm512_movepi32_mask(__m512i(mask)) : _mm512_movepi64_mask(__m512i(mask));
#elif defined(__AVX2__)
    return sizeof(S) == 4 ? _mm256_movemask_ps(__m256(mask)) : _mm256_movemask_pd(__m256d(mask));
#elif defined(__SSE2__)
    return sizeof(S) == 4 ? _mm_movemask_ps(__m128(mask)) : _mm_movemask_pd(__m128d(mask));
#else
    unsigned found = 0;
    for (int lane = 0; lane < kWidth; ++lane) found |= unsigned(mask[lane] & 1) << lane;
    return found;
#endif
  }

  static FD_INLINE bool any(simd::Mask<S> mask) { return bits(mask) != 0; }

  static FD_INLINE Word load_words(const uint32_t* source) {
    Word words;
    std::memcpy(&words, source, sizeof words);
    return words;
  }
};

// Writes a[0], b[0], a[1], b[1], ...
template <class V>
FD_INLINE void store_interleaved(void* target, V a, V b) {
  constexpr int lanes = sizeof(V) / sizeof(a[0]);
  [&]<int... I>(std::integer_sequence<int, I...>) FD_INLINE_LAMBDA {
    const V low = __builtin_shufflevector(a, b, (I / 2 + I % 2 * lanes)...);
    const V high = __builtin_shufflevector(a, b, (I / 2 + I % 2 * lanes + lanes / 2)...);
    std::memcpy(target, &low, sizeof(V));
    std::memcpy(static_cast<char*>(target) + sizeof(V), &high, sizeof(V));
  }(std::make_integer_sequence<int, lanes>{});
}

}  // namespace fastdenoise::noise
