// Vectors run along the channels.
#pragma once

#include "common/parallel.h"
#include "common/simd.h"

#define FD_UNROLL _Pragma("GCC unroll 36")

namespace fastdenoise::conv {

using Floats = simd::Vec<float>;
inline constexpr int kLanes = simd::kLanes<float>;
inline constexpr int64_t kCacheLine = 16;  // in floats

constexpr int64_t vectors_in(int64_t channels) { return ceil_div(channels, kLanes); }
constexpr int64_t padded(int64_t channels) { return vectors_in(channels) * kLanes; }

// The first channel of a vector. A ragged last vector overlaps the one before it, if there is one.
constexpr int64_t first_channel(int64_t vector, int64_t channels) {
  return std::max<int64_t>(0, std::min(vector * kLanes, channels - kLanes));
}

// pointer += stride, hidden from the compiler, which would otherwise keep every address of an unrolled loop.
template <class Float>
FD_INLINE void advance(Float*& pointer, int64_t stride) {
  pointer += stride;
  asm("" : "+r"(pointer));
}

}  // namespace fastdenoise::conv
