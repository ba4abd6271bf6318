// Matrix products on blocks that fit in the cache.
#pragma once

#include "conv/prefetcher.h"

namespace fastdenoise::conv {

// The block of sums that stays in registers: 12 of 16, or 24 of 32.
inline constexpr int kBlockRows = 6, kPanelVectors = kLanes == 16 ? 4 : 2, kPanel = kPanelVectors * kLanes;
inline constexpr int64_t kGrain = 1 << 20;  // multiplications that are worth a thread

// result (+)= left * right. Strides count floats. The columns of `right` come in panels of kPanel.
struct Product {
  int64_t rows, depth, vectors;
  int64_t left_row_stride, left_depth_stride;
  int64_t right_depth_stride, right_panel_stride;
  int64_t result_row_stride;
  bool accumulate;
  Prefetcher& prefetcher;

  // About how often a product steps its prefetcher.
  int64_t steps() const { return ceil_div(rows, kBlockRows) * ceil_div(vectors, kPanelVectors); }
};

namespace detail {

template <int Rows, int Vectors>
FD_INLINE void multiply_block(const Product& product, const float* left, const float* right, float* result) {
  const int64_t row_stride = product.left_row_stride, left_step = product.left_depth_stride;
  const int64_t right_step = product.right_depth_stride, result_stride = product.result_row_stride;
  Floats sums[Rows][Vectors] = {};
  int64_t remaining = product.depth;
  do {
    Floats columns[Vectors];
    FD_UNROLL for (int v = 0; v < Vectors; ++v) columns[v] = simd::load(right + v * kLanes);
    FD_UNROLL for (int row = 0; row < Rows; ++row) {
      const Floats factor = simd::broadcast(left[row * row_stride]);
      FD_UNROLL for (int v = 0; v < Vectors; ++v) sums[row][v] += factor * columns[v];
    }
    left += left_step;
    right += right_step;
  } while (--remaining);
  const auto each_sum = [&](auto visit) FD_INLINE_LAMBDA {
    FD_UNROLL for (int row = 0; row < Rows; ++row, advance(result, result_stride)) {
      FD_UNROLL for (int v = 0; v < Vectors; ++v) visit(result + v * kLanes, sums[row][v]);
    }
  };
  if (product.accumulate) each_sum([](float* at, Floats sum) { simd::store(at, sum + simd::load(at)); });
  else each_sum([](float* at, Floats sum) { simd::store(at, sum); });
}

template <int Rows, int Vectors>
void multiply_panel(const Product& product, int64_t rows, int64_t vectors, const float* left, const float* right,
                    float* result) {
  if constexpr (Vectors > 1) {
    if (vectors < Vectors) return multiply_panel<Rows, Vectors - 1>(product, rows, vectors, left, right, result);
  }
  // Eight rows go as four and four, because two rows have too few sums to hide the latency.
  for (; rows >= Rows && (Rows < kBlockRows || rows != Rows + 2); rows -= Rows) {
    product.prefetcher.step();
    multiply_block<Rows, Vectors>(product, left, right, result);
    left += Rows * product.left_row_stride;
    result += Rows * product.result_row_stride;
  }
  if constexpr (Rows > 1) {
    constexpr int fewer = Rows == kBlockRows ? 4 : Rows - 1;
    if (rows) multiply_panel<fewer, Vectors>(product, rows, vectors, left, right, result);
  }
}

}  // namespace detail

inline void multiply(const Product& product, const float* left, const float* right, float* result) {
  for (int64_t vectors = product.vectors; vectors > 0; vectors -= kPanelVectors) {
    detail::multiply_panel<kBlockRows, kPanelVectors>(product, product.rows, vectors, left, right, result);
    right += product.right_panel_stride;
    result += kPanel;
  }
}

}  // namespace fastdenoise::conv
