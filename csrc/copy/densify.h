// Copies a view of any strides into a dense tensor, several times faster than torch does where rows are short.
#pragma once

#include <array>
#include <cstdint>

#include "common/dtype.h"
#include "common/fields.h"

namespace fastdenoise {

inline constexpr int kViewRank = 5;
using ViewAxes = std::array<int64_t, kViewRank>;

// The axes are in the target's memory order, the outermost first.
struct DensifyArguments {
  Dtype dtype;
  ViewAxes sizes, strides;
  const void* source;
  void* target;
  int thread_count;
  FD_NAMED_FIELDS(dtype, sizes, strides, source, target, thread_count)
};
void densify(const DensifyArguments& arguments);

}  // namespace fastdenoise
