// The matrix products leave the memory bus idle, and the transforms would spend half their time waiting on it. So
// the products fetch the pixels that are needed next, a few cache lines at a time.
#pragma once

#include "conv/channels.h"

namespace fastdenoise::conv {

class Prefetcher {
 public:
  // Queues `floats` from images + offset on, unless `images` is null or the queue is full.
  void add(const float* images, int64_t offset, int64_t floats) {
    if (!images) return;
    const uintptr_t begin = reinterpret_cast<uintptr_t>(images + offset), end = begin + floats * sizeof(float);
    if (count_ && ranges_[count_ - 1].end == begin) ranges_[count_ - 1].end = end;
    else if (count_ < kCapacity) ranges_[count_++] = {begin & -kLineBytes, end};
    lines_ += ceil_div(floats, kCacheLine) + 1;
  }

  // Spreads the queue over this many calls of step().
  void pace(int64_t steps) { bytes_per_step_ = ceil_div(lines_, steps) * kLineBytes; }

  FD_INLINE void step() {
    for (uintptr_t budget = bytes_per_step_; budget && next_ < count_;) {
      Range& range = ranges_[next_];
      const uintptr_t stop = std::min(range.end, range.begin + budget);
      uintptr_t line = range.begin;
      for (; line < stop; line += kLineBytes) __builtin_prefetch(reinterpret_cast<const void*>(line), 0, 2);
      budget -= line - range.begin;
      range.begin = line;
      next_ += line >= range.end;
    }
  }

 private:
  static constexpr int kCapacity = 128;
  static constexpr uintptr_t kLineBytes = kCacheLine * sizeof(float);
  struct Range {
    uintptr_t begin, end;
  } ranges_[kCapacity];
  int count_ = 0, next_ = 0;
  int64_t lines_ = 0, bytes_per_step_ = 0;
};

}  // namespace fastdenoise::conv
