// Threads and output memory. The threads are torch's, so the kernels link to no OpenMP runtime.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>

#if defined(__linux__)
#include <sys/mman.h>
#endif

namespace fastdenoise {

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Division {
  int64_t quotient, remainder;
};

// For operands that are not negative. Before Ice Lake, a 64-bit division takes 90 cycles and a 32-bit one 26.
inline Division divide(int64_t dividend, int64_t divisor) {
  if (dividend < divisor) return {0, dividend};
  if (dividend >> 32) [[unlikely]] return {dividend / divisor, dividend % divisor};
  return {uint32_t(dividend) / uint32_t(divisor), uint32_t(dividend) % uint32_t(divisor)};
}

// torch_parallel_for, of torch's stable C interface. Python hands it over when it loads a module.
using RunRange = void (*)(int64_t begin, int64_t end, void* context);
using ThreadPool = int32_t (*)(int64_t begin, int64_t end, int64_t grain, RunRange run, void* context);
inline ThreadPool thread_pool = nullptr;

// One member's view of a parallel region.
struct Team {
  int rank, size;

  // This member's partition of [0, count). Results must not depend on where the partitions are cut.
  int64_t begin(int64_t count) const { return count * rank / size; }
  int64_t end(int64_t count) const { return count * (rank + 1) / size; }
};

// All of `threads` if `work` holds two grains, or else one: torch wakes all of its threads or none.
inline int threads_for(int threads, int64_t work, int64_t grain) { return work >= 2 * grain ? threads : 1; }

// Runs body(team) once for each rank. Ranks may run one after another, so none may wait for another: where a
// barrier is needed, call this twice. One thread never enters the pool,
// which would hang in a forked DataLoader worker.
template <class Body>
void parallel(int threads, const Body& body) {
  struct Region {
    const Body& body;
    int size;

    __attribute__((noinline)) static void run(int64_t begin, int64_t end, void* context) {
      const Region& region = *static_cast<Region*>(context);
      for (int64_t rank = begin; rank < end; ++rank) region.body(Team{int(rank), region.size});
    }
  } region{body, std::max(threads, 1)};
  if (threads <= 1) return Region::run(0, 1, &region);
  if (!thread_pool) throw std::logic_error("load the kernels with fastdenoise._native.load_cpu_kernels()");
  if (thread_pool(0, threads, 1, Region::run, &region) != 0) throw std::runtime_error("a kernel's thread failed");
}

// Runs body(begin, end) on partitions of [0, count).
template <class Body>
void parallel_for(int threads, int64_t count, Body&& body) {
  parallel(threads_for(threads, count, 1), [&](Team team) {
    if (team.begin(count) < team.end(count)) body(team.begin(count), team.end(count));
  });
}

// Call on a fresh output before writing it: 4 KB page faults cost more than the kernels do.
inline void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#if defined(__linux__)
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (reinterpret_cast<uintptr_t>(data) + bytes) & ~(kHugePage - 1);
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace fastdenoise
