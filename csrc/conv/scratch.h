// Working memory that the calling thread keeps between calls, since fresh pages cost more than a small layer does.
#pragma once

#include <memory>
#include <new>

#include "conv/channels.h"

namespace fastdenoise::conv {

// At least `floats`, and an odd number of cache lines, so that arrays this far apart use different cache sets.
constexpr int64_t staggered(int64_t floats) { return (ceil_div(floats, kCacheLine) | 1) * kCacheLine; }

// One at a time on each thread. Its contents start undefined.
class Scratch {
 public:
  explicit Scratch(int64_t floats) {
    const int64_t needed = floats * sizeof(float);
    const int64_t bytes = kExact ? needed : std::max<int64_t>(2, ceil_div(needed, kHugePage)) * kHugePage;
    if (bytes <= capacity_) return;
    release();
    memory_.reset(static_cast<float*>(operator new(bytes, std::align_val_t{kHugePage})));
    capacity_ = bytes;
    advise_huge_pages(memory_.get(), bytes);  // contiguous pages also spread evenly over L2
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (kExact || capacity_ > kMostKept) release();
  }

  float* data() const { return memory_.get(); }

 private:
  struct Free {
    void operator()(float* memory) const { operator delete(memory, std::align_val_t{kHugePage}); }
  };
#if defined(__SANITIZE_ADDRESS__)
  static constexpr bool kExact = true;  // spare room would hide an overrun
#else
  static constexpr bool kExact = false;
#endif
  static constexpr int64_t kHugePage = 2 << 20, kMostKept = 64 << 20;
  static inline thread_local std::unique_ptr<float, Free> memory_;
  static inline thread_local int64_t capacity_ = 0;

  static void release() {
    memory_.reset();
    capacity_ = 0;
  }
};

}  // namespace fastdenoise::conv
