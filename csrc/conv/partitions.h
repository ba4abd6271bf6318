// Hands out blocks of work. A thread finishes its own contiguous partition, which keeps it to its own pages, and then
// helps with the others, since cores run at different speeds on shared hosts and hybrid CPUs.
#pragma once

#include <atomic>
#include <vector>

#include "common/parallel.h"

namespace fastdenoise::conv {

class Partitions {
 public:
  Partitions(int64_t items, int threads) : partitions_(threads) {
    for (int rank = 0; rank < threads; ++rank) {
      partitions_[rank].next = Team{rank, threads}.begin(items);
      partitions_[rank].end = Team{rank, threads}.end(items);
    }
  }

  // Calls work(begin, end, next end) for each block that this thread takes. [end, next end) is likely to follow.
  template <class Work>
  void take(int rank, int64_t block, Work work) {
    for (size_t turn = 0; turn < partitions_.size(); ++turn) {
      Partition& partition = partitions_[(rank + turn) % partitions_.size()];
      for (int64_t begin; (begin = partition.next.fetch_add(block, std::memory_order_relaxed)) < partition.end;) {
        work(begin, std::min(partition.end, begin + block), std::min(partition.end, begin + 2 * block));
      }
    }
  }

 private:
  struct alignas(64) Partition {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Partition> partitions_;
};

}  // namespace fastdenoise::conv
