// Patches along one image axis.
#pragma once

#include <algorithm>

#include "common/parallel.h"
#include "ohem/kernels.h"

namespace fastdenoise::ohem {

// The patches' edges cut the axis into cells. Overlapping patches share cells, so summing cells first
// reads each pixel once.
struct Axis {
  int64_t size, patch, stride, count;
  int64_t whole_strides, remainder;  // of a patch

  // `scale` elements stand for each pixel.
  explicit Axis(AxisSpec spec, int64_t scale = 1)
      : size(spec.size * scale), patch(spec.patch_size * scale), stride(spec.stride * scale), count(spec.patch_count),
        whole_strides(patch / stride), remainder(patch % stride) {}

  int64_t begin(int64_t index) const { return index * stride; }
  int64_t end(int64_t index) const { return std::min(index * stride + patch, size); }
  int64_t get_length(int64_t index) const { return end(index) - begin(index); }

  // The patches in [first_over, last_over] cover `position`.
  int64_t first_over(int64_t position) const {
    return position < patch ? 0 : divide(position - patch, stride).quotient + 1;
  }
  int64_t last_over(int64_t position) const { return std::min(divide(position, stride).quotient, count - 1); }

  // Patches that end inside a stride cut it in two.
  int64_t cells_per_stride() const { return remainder ? 2 : 1; }
  int64_t cells_per_patch() const { return whole_strides * cells_per_stride() + cells_per_stride() - 1; }
  int64_t cells() const { return (count - 1) * cells_per_stride() + cells_per_patch(); }
  int64_t cell_begin(int64_t cell) const {
    return std::min(remainder ? cell / 2 * stride + cell % 2 * remainder : cell * stride, size);
  }
};

}  // namespace fastdenoise::ohem
