// Copies between evenly spaced elements and adjacent ones.
#pragma once

#include <algorithm>
#include <cstring>

#include "common/simd.h"

namespace fastdenoise {
namespace detail {

// Compilers vectorize loops over integers, but not over structs such as Half.
template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, T>;

template <class T, class Step>
FD_INLINE void gather_by(T* __restrict target, const T* __restrict source, Step step, int64_t count) {
  for (int64_t i = 0; i < count; ++i) {
    Bits<T> value;
    std::memcpy(&value, source + i * step, sizeof value);
    std::memcpy(static_cast<void*>(target + i), &value, sizeof value);
  }
}

// A step that is known at compile time becomes loads and shuffles.
template <class T>
__attribute__((noinline)) void gather_many(T* target, const T* source, int64_t step, int64_t count) {
  switch (step) {
    case 0: return gather_by(target, source, std::integral_constant<int, 0>{}, count);
    case 2: return gather_by(target, source, std::integral_constant<int, 2>{}, count);
    case 3: return gather_by(target, source, std::integral_constant<int, 3>{}, count);
    case 4: return gather_by(target, source, std::integral_constant<int, 4>{}, count);
    default: return gather_by(target, source, step, count);
  }
}

inline constexpr int kMinBlockBytes = 16;

// For at least kMinBlockBytes. Short rows are those of a cropped view: memcpy is slow to start on them, and the
// hardware prefetcher stops at each page's end.
__attribute__((noinline)) inline void copy_bytes(char* __restrict target, const char* __restrict source, int64_t size) {
  constexpr int64_t kMaxShortRowBytes = 1024;
  if (size > kMaxShortRowBytes) return void(std::memcpy(target, source, size));
  const auto copy_blocks = [=]<int Bytes>() FD_INLINE_LAMBDA {
    for (int64_t next = 0; next < size; next += Bytes) {
      const int64_t offset = std::min(next, size - Bytes);  // the last block overlaps the one before it
      simd::prefetch_to_l2(uintptr_t(source + offset) + 2048);
      std::memcpy(target + offset, source + offset, Bytes);
    }
  };
  if (size >= simd::kBytes) copy_blocks.template operator()<simd::kBytes>();
  else copy_blocks.template operator()<kMinBlockBytes>();
}

inline constexpr int kWorthACall = 16;

// Transposes a square of as many rows as one 16-byte vector has lanes. Wider shuffles cross lanes, and cost more.
template <class T>
FD_INLINE void transpose_square(T* target, int64_t target_stride, const T* source, int64_t source_stride) {
  constexpr int size = 16 / sizeof(T);
  using Row = simd::Vec<Bits<T>, size>;
  [&]<int... I>(std::integer_sequence<int, I...>) FD_INLINE_LAMBDA {
    Row rows[size];
    (std::memcpy(rows + I, source + I * source_stride, sizeof(Row)), ...);
    const auto interleave = [&]<int Index>() FD_INLINE_LAMBDA {
      constexpr int first = Index % 2 * size / 2;
      return __builtin_shufflevector(rows[Index / 2], rows[Index / 2 + size / 2], (first + I / 2 + I % 2 * size)...);
    };
#pragma GCC unroll 4
    for (int stage = 1; stage < size; stage *= 2) {
      const Row interleaved[] = {interleave.template operator()<I>()...};
      ((rows[I] = interleaved[I]), ...);
    }
    (std::memcpy(static_cast<void*>(target + I * target_stride), rows + I, sizeof(Row)), ...);
  }(std::make_integer_sequence<int, size>{});
}

}  // namespace detail

template <class T>
FD_INLINE void gather(T* __restrict target, const T* __restrict source, int64_t step, int64_t count) {
  if (const int64_t size = count * sizeof(T); step == 1 && size >= detail::kMinBlockBytes) {
    return detail::copy_bytes(reinterpret_cast<char*>(target), reinterpret_cast<const char*>(source), size);
  }
  if (count >= detail::kWorthACall) return detail::gather_many(target, source, step, count);
  for (int64_t i = 0; i < count; ++i) target[i] = source[i * step];
}

// target[row * target_stride + column] = source[column * source_stride + row]
template <class T>
void transpose(T* target, int64_t target_stride, const T* source, int64_t source_stride, int64_t row_count,
               int64_t column_count) {
  constexpr int size = 16 / sizeof(T);
  if (row_count < size || column_count < size) {
    for (int64_t row = 0; row < row_count; ++row) {
      gather(target + row * target_stride, source + row, source_stride, column_count);
    }
    return;
  }
  // The last square of each axis overlaps the one before it.
  for (int64_t next_row = 0; next_row < row_count; next_row += size) {
    for (int64_t next_column = 0; next_column < column_count; next_column += size) {
      const int64_t row = std::min(next_row, row_count - size), column = std::min(next_column, column_count - size);
      detail::transpose_square(target + row * target_stride + column, target_stride,
                               source + column * source_stride + row, source_stride);
    }
  }
}

template <class T>
FD_INLINE void scatter(T* __restrict target, int64_t step, const T* __restrict source, int64_t count) {
  if (step == 1 && count >= detail::kWorthACall) return void(std::memcpy(target, source, count * sizeof(T)));
#pragma GCC unroll 8
  for (int64_t i = 0; i < count; ++i) target[i * step] = source[i];
}

}  // namespace fastdenoise
