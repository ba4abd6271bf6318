// The performance model: counts a launch's work and estimates its time on an H100 SXM.
#pragma once

#include "kernel.h"

class Profile {
 public:
  void count_instruction(Warp& warp, const Instruction& instruction);
  void count_sectors(const Register& addresses, int64_t offset, uint32_t lane_mask, int size, bool is_store);
  void finish_block(uint64_t cycles);
  // Each appends one JSON line to the file `path`.
  void write_launch(const char* path, const Launch& launch, Dim3 grid_size, unsigned thread_count) const;
  static void write_memset(const char* path, uint64_t byte_count);

 private:
  bool insert_sector(uint64_t sector);

  // A hash set of the sectors that the current block has read, which L1 then serves.
  struct Slot {
    uint64_t sector = 0, generation = 0;
  };
  std::vector<Slot> slots_;
  uint64_t generation_ = 1, cached_sector_count_ = 0;
  uint64_t issue_slots_ = 0, requested_bytes_ = 0, sector_bytes_ = 0, l2_bytes_ = 0;
  uint64_t total_block_cycles_ = 0, max_block_cycles_ = 0;
};
