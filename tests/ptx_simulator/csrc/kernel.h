// A decoded kernel, and the warps that execute it.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <functional>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int kWarpSize = 32;
// One value for each lane. The bits above a value's type are undefined.
using Register = std::array<uint64_t, kWarpSize>;
using Dim3 = std::array<unsigned, 3>;

// Registers 0 to 11 hold %tid, %ntid, %ctaid and %nctaid; x, y and z of each.
enum SpecialRegister {
  kThreadIndex = 0,
  kBlockSize = 3,
  kBlockIndex = 6,
  kGridSize = 9,
  kLaneIndex = 12,
  kSpecialCount
};
enum class Kind { kArithmetic, kWarpCollective, kGlobalLoad, kGlobalStore, kBranch, kReturn, kBarrier, kExit };

// A generic address with one of these bits has an offset in its low 32 bits. Any other is a host address.
constexpr uint64_t kLocalWindow = uint64_t{1} << 60, kParameterWindow = uint64_t{1} << 61;

struct Launch;
struct Warp {
  Launch* launch;
  int index;
  std::vector<Register> registers;
  std::vector<uint8_t> local_memory;  // lane after lane
  std::array<uint32_t, kWarpSize> program_counters;
  uint32_t live_mask;
  // Timing model, in cycles.
  std::vector<uint64_t> ready_cycles;
  uint64_t basic_block_cycle, issue_cycle, store_cycle;
};

struct Instruction {
  std::function<void(Warp&, uint32_t lane_mask)> execute;  // empty for control flow
  Kind kind = Kind::kArithmetic;
  int guard = -1, target = 0, latency = 4, issue_cost = 1;
  bool is_guard_negated = false;
  std::vector<int> destinations, sources;
  std::string text, source_location;
};

struct Parameter {
  size_t offset, size;
  bool is_pointer;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters;
  std::vector<Instruction> instructions;
  std::vector<std::pair<int, uint64_t>> constants;  // register index and value
  std::vector<std::vector<uint8_t>> global_arrays;  // constant memory too
  size_t parameter_bytes = 0, local_bytes = 0;
  int register_count = kSpecialCount, hardware_register_count = 0, required_thread_count = 0, max_thread_count = 1024;
};

template <class Body>
void for_each_lane(uint32_t mask, Body body) {
  if (mask == UINT32_MAX) {
    for (int lane = 0; lane < kWarpSize; ++lane) body(lane);
  } else {
    for (; mask; mask &= mask - 1) body(std::countr_zero(mask));
  }
}
