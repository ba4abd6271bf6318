// Vectors as wide as the instruction set that this file is compiled for. They are the compiler's own
// vector types, so operators, comparisons and `mask ? a : b` work on them.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "common/dtype.h"

#if defined(__SSE2__)
#include <immintrin.h>
#endif

#define FD_INLINE inline __attribute__((always_inline))
#define FD_INLINE_LAMBDA __attribute__((always_inline))

namespace fastdenoise::simd {

#if defined(__AVX512F__)
inline constexpr int kBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kBytes = 32;
#else
inline constexpr int kBytes = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};

template <class T>
inline constexpr int kLanes = kBytes / sizeof(T);

template <class T, int Lanes = kLanes<T>>
using Vec = typename VectorOf<T, Lanes>::type;

template <class V>
using Element = std::remove_cvref_t<decltype(std::declval<V>()[0])>;

// What a comparison of two Vec<T> gives: all ones or all zeros in each lane.
template <class T>
using Mask = decltype(Vec<T>{} < Vec<T>{});

template <class T>
FD_INLINE Vec<T> broadcast(T value) {
  return value - Vec<T>{};  // x - 0 folds away; x + 0 cannot, because of -0
}

// An integer address may lie outside the tensor, where a pointer may not.
FD_INLINE void prefetch_to_l2(uintptr_t address) { __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2); }

// True in the lanes below `count`.
template <class T>
FD_INLINE Mask<T> first_lanes(int count) {
  Mask<T> index;
  for (int lane = 0; lane < kLanes<T>; ++lane) index[lane] = lane;
  return index < static_cast<Element<Mask<T>>>(count);
}

// Folds the lanes pairwise with combine(a, b).
template <class V, class Combine>
FD_INLINE Element<V> reduce(V value, Combine combine) {
  constexpr int lanes = sizeof(V) / sizeof(Element<V>);
  if constexpr (lanes == 2) {
    return combine(value[0], value[1]);
  } else {
    return [&]<int... I>(std::integer_sequence<int, I...>) FD_INLINE_LAMBDA {
      return reduce(combine(__builtin_shufflevector(value, value, I...),
                            __builtin_shufflevector(value, value, (I + lanes / 2)...)),
                    combine);
    }(std::make_integer_sequence<int, lanes / 2>{});
  }
}

template <class V>
FD_INLINE Element<V> sum(V value) {
  return reduce(value, [](auto a, auto b) FD_INLINE_LAMBDA { return a + b; });
}

// Elements First, First + 2, ... of a followed by b.
template <int First, class V>
FD_INLINE V deinterleave(V a, V b) {
  return [&]<int... I>(std::integer_sequence<int, I...>) FD_INLINE_LAMBDA {
    return __builtin_shufflevector(a, b, (2 * I + First)...);
  }(std::make_integer_sequence<int, sizeof(V) / sizeof(a[0])>{});
}

// Lane i is the sum of get_vector(first + i). Each sum costs three instructions, where `sum` takes eight.
template <class T, int Count = kLanes<T>, class GetVector>
FD_INLINE Vec<T> sum_each(const GetVector& get_vector, int first = 0) {
  if constexpr (Count == 1) {
    return get_vector(first);
  } else {
    const Vec<T> a = sum_each<T, Count / 2>(get_vector, first);
    const Vec<T> b = sum_each<T, Count / 2>(get_vector, first + Count / 2);
    return deinterleave<0>(a, b) + deinterleave<1>(a, b);
  }
}

namespace detail {

using Floats = Vec<float>;
using Words = Vec<uint32_t>;
using Shorts = Vec<uint16_t, kLanes<float>>;

FD_INLINE Words widen(Shorts value) {
#if defined(__AVX512F__)
  return Words(_mm512_maskz_cvtepu16_epi32(0xffff, __m256i(value)));
#elif defined(__AVX2__)
  return Words(_mm256_cvtepu16_epi32(__m128i(value)));
#elif defined(__SSE2__)
  return Words(_mm_unpacklo_epi16(_mm_cvtsi64_si128(std::bit_cast<int64_t>(value)), __m128i{}));
#else
  return __builtin_convertvector(value, Words);
#endif
}

// Every lane must be below 2^16.
FD_INLINE Shorts narrow(Words value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m256i words = __m256i(value);
  return Shorts(_mm_packus_epi32(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1)));
#else
  return __builtin_convertvector(value, Shorts);
#endif
}

FD_INLINE Floats from_half(Shorts value) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(value));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(value));
#else
  const Words bits = widen(value);
  const Words magnitude = (bits & 0x7fff) << 13;
  const Words rebiased = magnitude + (112u << 23);
  const Words subnormal = Words(Floats(rebiased + (1u << 23)) - 0x1p-14f);
  const Words finite = magnitude < (1u << 23) ? subnormal : rebiased;
  return Floats((magnitude >= (31u << 23) ? magnitude | 0x7f800000u : finite) | (bits & 0x8000) << 16);
#endif
}

FD_INLINE Shorts to_half(Floats value) {
#if defined(__AVX512F__)
  return Shorts(_mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#else
  const Words magnitude = Words(value) & 0x7fffffffu;
  // Adding 0.5 leaves the subnormal half's mantissa, correctly rounded, in the low bits.
  const Words subnormal = Words(Floats(magnitude) + 0.5f) - 0x3f000000u;
  const Words normal = (magnitude - (112u << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
  Words bits = magnitude < (113u << 23) ? subnormal : normal;
  bits = magnitude >= (143u << 23) ? broadcast(0x7c00u) : bits;
  bits = value != value ? broadcast(0x7e00u) : bits;
  return narrow(bits | (Words(value) >> 16 & 0x8000));
#endif
}

// The upper half of each lane is the nearest bfloat16, ties to even.
FD_INLINE Words round_to_bfloat16(Floats value) {
  const Words bits = Words(value);
  return (bits + 0x7fff + (bits >> 16 & 1)) | Words(value != value);
}

}  // namespace detail

// To uint8_t or uint16_t. Every lane must fit.
template <class T>
FD_INLINE Vec<T, kLanes<float>> narrow(Vec<uint32_t> value) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 1) return Vec<T, kLanes<float>>(_mm512_maskz_cvtepi32_epi8(0xffff, __m512i(value)));
#endif
  return __builtin_convertvector(detail::narrow(value), Vec<T, kLanes<float>>);
}

// Reads kLanes<Real<T>> elements from any address and converts them.
template <class T>
FD_INLINE Vec<Real<T>> load(const T* source) {
  if constexpr (sizeof(T) == 2) {
    detail::Shorts raw;
    std::memcpy(&raw, source, sizeof raw);
    if constexpr (std::is_same_v<T, Half>) return detail::from_half(raw);
    else return detail::Floats(detail::widen(raw) << 16);
  } else {
    Vec<T> value;
    std::memcpy(&value, source, sizeof value);
    return value;
  }
}

// Rounds to nearest, ties to even, and writes kLanes<Real<T>> elements to any address.
template <class T>
FD_INLINE void store(T* target, Vec<Real<T>> value) {
  if constexpr (std::is_same_v<T, Half>) {
    const auto raw = detail::to_half(value);
    std::memcpy(target, &raw, sizeof raw);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    const auto raw = detail::narrow(detail::round_to_bfloat16(value) >> 16);
    std::memcpy(target, &raw, sizeof raw);
  } else {
    std::memcpy(target, &value, sizeof value);
  }
}

// Reads `count` <= kLanes elements and fills the other lanes with zero. These two go through memory, so
// keep them out of inner loops: a last full vector that overlaps the one before it is faster.
template <class T>
FD_INLINE Vec<Real<T>> load_partial(const T* source, int count) {
  T staged[kLanes<Real<T>>] = {};
  std::memcpy(staged, source, count * sizeof(T));
  return load(staged);
}

template <class T>
FD_INLINE void store_partial(T* target, Vec<Real<T>> value, int count) {
  T staged[kLanes<Real<T>>];
  store(staged, value);
  std::memcpy(target, staged, count * sizeof(T));
}

}  // namespace fastdenoise::simd
