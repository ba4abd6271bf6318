// PTX has thousands of virtual registers, 256 bytes each here. Reusing them keeps a block's state in the CPU's cache.
#include <algorithm>

#include "decoder.h"

namespace {

// A temporary is written unconditionally before it is read, and is used in one basic block only.
struct Usage {
  int basic_block = -1;
  size_t last_index = 0;
  bool is_temporary = false;
};

std::vector<int> get_registers(const Instruction& instruction) {
  std::vector<int> registers = instruction.sources;
  if (instruction.guard >= 0) registers.push_back(instruction.guard);
  registers.insert(registers.end(), instruction.destinations.begin(), instruction.destinations.end());
  return registers;
}

std::vector<Usage> analyze_usage(const Kernel& kernel) {
  const auto& instructions = kernel.instructions;
  std::vector<bool> starts_basic_block(instructions.size() + 1);
  for (size_t index = 0; index < instructions.size(); ++index)
    if (instructions[index].kind == Kind::kBranch)
      starts_basic_block[instructions[index].target] = starts_basic_block[index + 1] = true;
  std::vector<Usage> usages(kernel.register_count);
  int basic_block = 0;
  for (size_t index = 0; index < instructions.size(); ++index) {
    const Instruction& instruction = instructions[index];
    basic_block += starts_basic_block[index];
    for (int used : get_registers(instruction)) {
      Usage& usage = usages[used];
      if (usage.basic_block < 0)
        usage.is_temporary = instruction.guard < 0 && std::ranges::count(instruction.sources, used) == 0;
      else usage.is_temporary &= usage.basic_block == basic_block;
      usage.basic_block = basic_block, usage.last_index = index;
    }
  }
  return usages;
}

}  // namespace

std::vector<int> allocate_registers(const Kernel& kernel) {
  std::vector<Usage> usages = analyze_usage(kernel);
  std::vector<int> register_map(kernel.register_count, -1), free_registers;
  int register_count = 0;
  for (int index = 0; index < kernel.register_count; ++index)
    if (!usages[index].is_temporary)
      register_map[index] = register_count++;  // the special registers keep their indices
  for (size_t index = 0; index < kernel.instructions.size(); ++index) {
    for (int destination : kernel.instructions[index].destinations) {
      if (register_map[destination] >= 0) continue;
      if (free_registers.empty()) free_registers.push_back(register_count++);
      register_map[destination] = free_registers.back();
      free_registers.pop_back();
    }
    for (int used : get_registers(kernel.instructions[index])) {
      if (!usages[used].is_temporary || usages[used].last_index != index) continue;
      usages[used].is_temporary = false;  // an instruction may name it twice
      free_registers.push_back(register_map[used]);
    }
  }
  return register_map;
}
