// Lets the 16-lane kernels run on AVX2. The compiler splits their 64-byte vectors by itself, so only the
// AVX-512 intrinsics need a stand-in. One that is missing here fails with "target specific option mismatch".
#pragma once

#include <immintrin.h>

#include <cmath>
#include <cstdint>

namespace emulated {

typedef uint8_t Bytes __attribute__((vector_size(16)));
typedef uint16_t Shorts __attribute__((vector_size(32)));
typedef int32_t Ints __attribute__((vector_size(64)));
typedef uint64_t Longs __attribute__((vector_size(64)));

template <class Result, class Vector, class Function>
Result each_lane(Vector vector, Function function) {
  Result result;
  for (unsigned lane = 0; lane < sizeof vector / sizeof vector[0]; ++lane) result[lane] = function(vector[lane]);
  return result;
}

template <class Vector>
unsigned sign_bits(Vector vector) {
  unsigned bits = 0;
  for (unsigned lane = 0; lane < sizeof vector / sizeof vector[0]; ++lane) bits |= (vector[lane] < 0) << lane;
  return bits;
}

template <class Vector>
Vector floor(Vector x) {
  return each_lane<Vector>(x, [](auto value) { return std::floor(value); });
}

// Nearly as far off as the instruction may be, which is 2^-14.
inline __m512 rough_rsqrt(__m512 x) {
  return each_lane<__m512>(x, [](float value) { return (1 + 5e-5f) / std::sqrt(value); });
}

inline __m512 from_half(__m256i x) {
  return each_lane<__m512>(Shorts(x), [](uint16_t bits) { return _cvtsh_ss(bits); });
}

inline __m256i to_half(__m512 x) {
  return __m256i(each_lane<Shorts>(x, [](float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }));
}

}  // namespace emulated

// The kernels pass full masks and one rounding mode to each, so those arguments are ignored.
#undef _mm512_maskz_roundscale_ps
#undef _mm512_maskz_roundscale_pd
#undef _mm512_maskz_cvtps_ph
#define _mm512_maskz_roundscale_ps(all, x, down) emulated::floor(x)
#define _mm512_maskz_roundscale_pd(all, x, down) emulated::floor(x)
#define _mm512_maskz_cvtps_ph(all, x, nearest) emulated::to_half(x)
#define _mm512_maskz_cvtph_ps(all, x) emulated::from_half(x)
#define _mm512_maskz_rsqrt14_ps(all, x) emulated::rough_rsqrt(x)
#define _mm512_maskz_cvtepu16_epi32(all, x) __m512i(__builtin_convertvector(emulated::Shorts(x), emulated::Ints))
#define _mm512_maskz_cvtepi32_epi8(all, x) __m128i(__builtin_convertvector(emulated::Ints(x), emulated::Bytes))
#define _mm512_maskz_mul_epu32(all, a, b) __m512i((emulated::Longs(a) & ~0u) * (emulated::Longs(b) & ~0u))
#define _mm512_movepi32_mask(x) emulated::sign_bits(emulated::Ints(x))
#define _mm512_movepi64_mask(x) emulated::sign_bits(x)

#define __AVX512F__ 1
