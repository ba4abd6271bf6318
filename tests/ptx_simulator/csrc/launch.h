// The state of one kernel launch.
#pragma once

#include "kernel.h"
#include "profile.h"
#include "races.h"

enum class Access { kRead, kWrite, kAtomic };

struct Allocation {
  uint64_t begin, end;
  AccessHistory history;
};

struct Launch {
  const Kernel* kernel;
  std::vector<uint8_t> parameters, shared_memory;
  std::vector<Allocation> allocations;
  std::vector<uint64_t> struct_fields;       // the 8-byte fields of struct parameters, any of which may be a pointer
  uint32_t block_id = 0, barrier_epoch = 0;  // block_id counts from 1, in order of execution
  bool has_untracked_pointer = false, is_profiling = false;
  RaceDetector race_detector;
  Profile profile;

  Accessor get_accessor(const Warp& warp) const { return {block_id, barrier_epoch, uint32_t(warp.index)}; }

  bool checks_races(const Allocation& allocation) const {
    return !is_profiling && allocation.end - allocation.begin <= kMaxRaceCheckedBytes;
  }

  // Each throws unless the access is aligned and in bounds. `size` is a power of two.
  uint8_t* resolve_global(const Warp& warp, uint64_t address, int size, Access access, const uint8_t* new_value);
  uint8_t* resolve_generic(Warp& warp, int lane, uint64_t address, int size, Access access, const uint8_t* new_value);
  uint8_t* resolve_shared(uint32_t offset, int size) {
    if (offset & (size - 1) || uint64_t(offset) + size > shared_memory.size())
      throw std::runtime_error("misaligned or out-of-bounds shared access at offset " + std::to_string(offset));
    return shared_memory.data() + offset;
  }

  // Null unless the bytes from `begin` to `end` are in one allocation that needs no race check.
  uint8_t* resolve_global_range(uint64_t begin, uint64_t end) const;

  // Makes the allocations that the kernel's parameters point into accessible.
  void collect_allocations();
  // Adds the allocation at `address` if a struct field points just past its end. Returns whether it did.
  bool add_overshot_allocation(uint64_t address);
};

void run_grid(Launch& launch, Dim3 grid_size, Dim3 block_size, unsigned shared_bytes);
