#include <algorithm>
#include <cstdio>
#include <utility>

#include "launch.h"

namespace {

constexpr double kMultiprocessorCount = 132, kCyclesPerMicrosecond = 1750, kDramBytesPerMicrosecond = 3.0e6;
constexpr double kL2BytesPerMicrosecond = 5.5e6, kLaunchMicroseconds = 1.5;
constexpr uint64_t kBranchCycles = 10, kSectorBytes = 32;

struct Record {
  std::string kernel;
  uint64_t blocks = 0, threads = 0, registers = 0, issue_slots = 0, l2_bytes = 0;
  double sector_efficiency = 1, memory_us = 0, issue_us = 0, latency_us = 0;
};

void append_record(const char* path, const Record& record) {
  FILE* file = std::fopen(path, "a");
  if (!file) throw std::runtime_error(std::string("cannot append to ") + path);
  std::fprintf(file, R"({"kernel": "%s", "blocks": %lu, "threads": %lu, "registers": %lu, "issue_slots": %lu, )",
               record.kernel.c_str(), record.blocks, record.threads, record.registers, record.issue_slots);
  std::fprintf(file, R"("l2_bytes": %lu, "sector_efficiency": %.2f, "memory_us": %.2f, "issue_us": %.2f, )",
               record.l2_bytes, record.sector_efficiency, record.memory_us, record.issue_us);
  std::fprintf(file, "\"latency_us\": %.2f, \"estimate_us\": %.2f}\n", record.latency_us,
               kLaunchMicroseconds + std::max({record.memory_us, record.issue_us, record.latency_us}));
  std::fclose(file);
}

}  // namespace

// Within a basic block only data dependencies delay an instruction, because the assembler hoists loads.
void Profile::count_instruction(Warp& warp, const Instruction& instruction) {
  uint64_t start = warp.basic_block_cycle;
  for (int source : instruction.sources) start = std::max(start, warp.ready_cycles[source]);
  if (instruction.guard >= 0) start = std::max(start, warp.ready_cycles[instruction.guard]);
  if (instruction.kind == Kind::kGlobalLoad) start = std::max(start, warp.store_cycle);
  if (instruction.kind == Kind::kGlobalStore) warp.store_cycle = std::max(warp.store_cycle, start);
  for (int destination : instruction.destinations) warp.ready_cycles[destination] = start + instruction.latency;
  warp.issue_cycle = std::max(warp.issue_cycle + instruction.issue_cost, start);
  if (instruction.kind == Kind::kBranch) warp.basic_block_cycle = warp.issue_cycle += kBranchCycles;
  issue_slots_ += instruction.issue_cost;
}

// Returns false if the sector was already in the set.
bool Profile::insert_sector(uint64_t sector) {
  if (2 * cached_sector_count_ >= slots_.size()) {
    cached_sector_count_ = 0;
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(std::max<size_t>(2 * slots_.size(), 1024))))
      if (slot.generation == generation_) insert_sector(slot.sector);
  }
  for (uint64_t index = sector * 0x9e3779b97f4a7c15 >> 32;; ++index) {
    Slot& slot = slots_[index & (slots_.size() - 1)];
    if (slot.generation != generation_) return slot = {sector, generation_}, ++cached_sector_count_, true;
    if (slot.sector == sector) return false;
  }
}

void Profile::count_sectors(const Register& addresses, int64_t offset, uint32_t lane_mask, int size, bool is_store) {
  uint64_t sorted[kWarpSize];
  int count = 0;
  for_each_lane(lane_mask, [&](int lane) { sorted[count++] = addresses[lane] + offset; });
  if (!std::is_sorted(sorted, sorted + count)) std::sort(sorted, sorted + count);
  for (int index = 0; index < count; ++index) {
    if (!index || sorted[index] != sorted[index - 1]) requested_bytes_ += size;
    if (index && sorted[index] / kSectorBytes == sorted[index - 1] / kSectorBytes) continue;
    sector_bytes_ += kSectorBytes;
    if (is_store || insert_sector(sorted[index] / kSectorBytes)) l2_bytes_ += kSectorBytes;
  }
}

void Profile::finish_block(uint64_t cycles) {
  total_block_cycles_ += cycles;
  max_block_cycles_ = std::max(max_block_cycles_, cycles);
  ++generation_, cached_sector_count_ = 0;
}

void Profile::write_launch(const char* path, const Launch& launch, Dim3 grid_size, unsigned thread_count) const {
  const uint64_t block_count = uint64_t(grid_size[0]) * grid_size[1] * grid_size[2];
  const int register_count = (launch.kernel->hardware_register_count + 7) / 8 * 8;
  const int resident_blocks =
      std::min<int>({32, int(2048 / thread_count), int(65536 / (std::max(register_count, 8) * thread_count)),
                     int(233472 / (launch.shared_memory.size() + 1024))});
  uint64_t footprint = 0;
  for (const Allocation& allocation : launch.allocations) footprint += allocation.end - allocation.begin;
  const double block_cycles =
      std::max<double>(max_block_cycles_, total_block_cycles_ / (kMultiprocessorCount * resident_blocks));
  append_record(path, {.kernel = launch.kernel->name,
                       .blocks = block_count,
                       .threads = thread_count,
                       .registers = uint64_t(launch.kernel->hardware_register_count),
                       .issue_slots = issue_slots_,
                       .l2_bytes = l2_bytes_,
                       .sector_efficiency = requested_bytes_ / std::max(double(sector_bytes_), 1.0),
                       .memory_us = std::max(std::min(footprint, l2_bytes_) / kDramBytesPerMicrosecond,
                                             l2_bytes_ / kL2BytesPerMicrosecond),
                       .issue_us = issue_slots_ /
                                   (4 * std::min<double>(block_count, kMultiprocessorCount) * kCyclesPerMicrosecond),
                       .latency_us = block_cycles / kCyclesPerMicrosecond});
}

void Profile::write_memset(const char* path, uint64_t byte_count) {
  append_record(path, {.kernel = "memset", .l2_bytes = byte_count, .memory_us = byte_count / kDramBytesPerMicrosecond});
}
