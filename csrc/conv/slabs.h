// A sum over pixels is cut into slabs that depend only on the shape and are added in order, so the thread count
// cannot change the result. A slab is two tasks, each with half of the sums and so half of the cache.
#pragma once

#include "common/parallel.h"

namespace fastdenoise::conv {

class Slabs {
 public:
  // Each is long enough that adding them costs little, and that their sums take less memory than the images.
  Slabs(int64_t items, int64_t channels, int64_t slab_size)
      : items_(items),
        count_(std::clamp<int64_t>(items / std::max<int64_t>(256, 4 * channels), 1, 16)),
        slab_size_(slab_size) {}

  int64_t size() const { return count_ * slab_size_; }
  int64_t busy_threads(int threads) const { return std::min<int64_t>(threads, 2 * count_); }

  // Runs sum_half(rank, half, begin, end, slab) for every task. The ranks are below busy_threads().
  template <class SumHalf>
  void sum(int threads, float* sums, SumHalf sum_half) const {
    parallel(threads, [&](Team team) {
      for (int64_t task = team.rank; task < 2 * count_; task += team.size) {
        const int64_t slab = task / 2;
        sum_half(team.rank, task % 2, items_ * slab / count_, items_ * (slab + 1) / count_, sums + slab * slab_size_);
      }
    });
  }

  // Adds the later slabs to these floats of the first.
  void combine(float* first, int64_t floats) const {
    for (int64_t slab = 1; slab < count_; ++slab) {
      const float* const later = first + slab * slab_size_;
      for (int64_t i = 0; i < floats; ++i) first[i] += later[i];
    }
  }

 private:
  int64_t items_, count_, slab_size_;
};

}  // namespace fastdenoise::conv
