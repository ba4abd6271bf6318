// Runs a grid one block at a time, and each warp of a block up to its next barrier.
#include <algorithm>

#include "launch.h"

namespace {

constexpr uint64_t kBarrierCycles = 25;

uint32_t get_predicate_mask(const Register& predicate) {
  uint64_t mask = 0;
  for (uint64_t lane = 0; lane < kWarpSize; ++lane) mask |= (predicate[lane] & 1) << lane;
  return mask;
}

// Diverged lanes run lowest program counter first, and reconverge at collectives and barriers.
void run_until_barrier(Warp& warp) {
  Launch& launch = *warp.launch;
  const auto& instructions = launch.kernel->instructions;
  const auto set_counters = [&](uint32_t mask, uint32_t value) {
    if (mask == UINT32_MAX) warp.program_counters.fill(value);
    else for_each_lane(mask, [&](int lane) { warp.program_counters[lane] = value; });
  };
  uint32_t waiting_mask = 0;
  while (warp.live_mask) {
    const uint32_t runnable_mask = warp.live_mask & ~waiting_mask;
    uint32_t counter = UINT32_MAX, active_mask = 0;
    for_each_lane(runnable_mask ? runnable_mask : warp.live_mask,
                  [&](int lane) { counter = std::min(counter, warp.program_counters[lane]); });
    for (int lane = 0; lane < kWarpSize; ++lane)
      active_mask |= uint32_t(warp.program_counters[lane] == counter) << lane;
    active_mask &= warp.live_mask;
    if (!runnable_mask && active_mask != warp.live_mask)
      throw std::runtime_error("lanes wait at different collectives, at " + instructions[counter].source_location);
    waiting_mask &= ~active_mask;
    // Lanes that skipped ahead rejoin the active ones at this instruction.
    uint32_t rejoin_counter = UINT32_MAX;
    for_each_lane(runnable_mask & ~active_mask,
                  [&](int lane) { rejoin_counter = std::min(rejoin_counter, warp.program_counters[lane]); });

    for (;; ++counter) {
      const Instruction& instruction = instructions[counter];
      const bool needs_all_lanes = instruction.kind == Kind::kWarpCollective || instruction.kind == Kind::kBarrier;
      if (counter == rejoin_counter || (needs_all_lanes && active_mask != warp.live_mask)) {
        set_counters(active_mask, counter);
        if (counter != rejoin_counter) waiting_mask |= active_mask;
        break;
      }
      uint32_t lane_mask = active_mask;
      if (instruction.guard >= 0)
        lane_mask &= get_predicate_mask(warp.registers[instruction.guard]) ^ -uint32_t(instruction.is_guard_negated);
      if (launch.is_profiling && (lane_mask || instruction.kind == Kind::kBranch))
        launch.profile.count_instruction(warp, instruction);
      if (!lane_mask) continue;
      if (instruction.execute) {
        try {
          instruction.execute(warp, lane_mask);
        } catch (const std::runtime_error& error) {
          throw std::runtime_error(std::string(error.what()) + ", at " + instruction.source_location + ": " +
                                   instruction.text);
        }
        continue;
      }
      if (instruction.kind == Kind::kBranch && lane_mask == warp.live_mask) {
        counter = instruction.target - 1;
        continue;
      }
      set_counters(active_mask, counter + 1);
      if (instruction.kind == Kind::kBarrier) return;
      if (instruction.kind == Kind::kBranch) set_counters(lane_mask, instruction.target);
      if (instruction.kind == Kind::kExit) warp.live_mask &= ~lane_mask;
      if (instruction.kind == Kind::kReturn)
        for_each_lane(lane_mask,
                      [&](int lane) { warp.program_counters[lane] = warp.registers[instruction.sources[0]][lane]; });
      break;
    }
  }
}

void run_block(Launch& launch, std::vector<Warp>& warps, Dim3 block_index) {
  std::ranges::fill(launch.shared_memory, 0xff);
  for (Warp& warp : warps) {
    for (int axis = 0; axis < 3; ++axis) warp.registers[kBlockIndex + axis].fill(block_index[axis]);
    warp.program_counters.fill(0);
    warp.live_mask = UINT32_MAX;
    std::ranges::fill(warp.ready_cycles, 0);
    warp.basic_block_cycle = warp.issue_cycle = warp.store_cycle = 0;
  }
  uint64_t cycle = 0;
  for (launch.barrier_epoch = 0; std::ranges::any_of(warps, &Warp::live_mask); ++launch.barrier_epoch) {
    for (Warp& warp : warps) run_until_barrier(warp), cycle = std::max(cycle, warp.issue_cycle);
    for (Warp& warp : warps) warp.basic_block_cycle = warp.issue_cycle = cycle + kBarrierCycles;
  }
  launch.profile.finish_block(cycle);
}

}  // namespace

void run_grid(Launch& launch, Dim3 grid_size, Dim3 block_size, unsigned shared_bytes) {
  const unsigned thread_count = block_size[0] * block_size[1] * block_size[2];
  const int required = launch.kernel->required_thread_count;
  if (!thread_count || thread_count % kWarpSize || int(thread_count) > launch.kernel->max_thread_count ||
      (required && int(thread_count) != required))
    throw std::runtime_error("invalid block size " + std::to_string(thread_count));
  if (!grid_size[0] || grid_size[0] > INT32_MAX || grid_size[1] - 1 >= 65535 || grid_size[2] - 1 >= 65535)
    throw std::runtime_error("invalid grid size");
  launch.shared_memory.resize(shared_bytes);
  Register poison;
  poison.fill(UINT64_MAX);
  std::vector<Warp> warps(thread_count / kWarpSize);
  for (int index = 0; Warp& warp : warps) {
    warp.launch = &launch, warp.index = index++;
    warp.registers.assign(launch.kernel->register_count, poison);
    warp.local_memory.assign(kWarpSize * launch.kernel->local_bytes, 0xff);
    if (launch.is_profiling) warp.ready_cycles.resize(launch.kernel->register_count);
    for (auto [constant, value] : launch.kernel->constants) warp.registers[constant].fill(value);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      unsigned thread = warp.index * kWarpSize + lane;
      warp.registers[kLaneIndex][lane] = lane;
      for (int axis = 0; axis < 3; thread /= block_size[axis++]) {
        warp.registers[kThreadIndex + axis][lane] = thread % block_size[axis];
        warp.registers[kBlockSize + axis][lane] = block_size[axis];
        warp.registers[kGridSize + axis][lane] = grid_size[axis];
      }
    }
  }
  // A GPU promises no order of blocks. Starting in the middle exposes a kernel that expects block 0 to run first, or
  // the highest block to finish last.
  const uint64_t plane_size = uint64_t(grid_size[0]) * grid_size[1], block_count = plane_size * grid_size[2];
  for (uint64_t step = 0; step < block_count; ++step) {
    const uint64_t index = (step + block_count / 2) % block_count;
    ++launch.block_id;
    run_block(
        launch, warps,
        {unsigned(index % grid_size[0]), unsigned(index % plane_size / grid_size[0]), unsigned(index / plane_size)});
  }
}
