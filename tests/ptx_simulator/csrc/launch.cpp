// Bounds and alignment checks.
#include "launch.h"

#include <algorithm>
#include <cstring>

#include "allocations.h"

void Launch::collect_allocations() {
  for (const Parameter& parameter : kernel->parameters) {
    // PTX does not say which fields of a struct are pointers, so every 8-byte field is looked up.
    if (!parameter.is_pointer && parameter.size <= 8) continue;
    for (size_t offset = 0; offset + 8 <= parameter.size; offset += 8) {
      uint64_t address, begin, end;
      std::memcpy(&address, &parameters[parameter.offset + offset], 8);
      if (!parameter.is_pointer) struct_fields.push_back(address);
      if (!find_allocation(address, &begin, &end)) has_untracked_pointer |= parameter.is_pointer && address;
      else if (std::ranges::count(allocations, begin, &Allocation::begin) == 0) allocations.push_back({begin, end});
    }
  }
  for (const auto& array : kernel->global_arrays)
    allocations.push_back({uint64_t(array.data()), uint64_t(array.data() + array.size())});
}

// Host code may advance a pointer beyond its tensor, for a kernel that then steps back from it.
bool Launch::add_overshot_allocation(uint64_t address) {
  constexpr uint64_t kMaxOvershootBytes = 4096;
  uint64_t begin, end;
  if (!find_allocation(address, &begin, &end) || std::ranges::count(allocations, begin, &Allocation::begin))
    return false;
  if (std::ranges::none_of(struct_fields, [&](uint64_t field) { return field - end <= kMaxOvershootBytes; }))
    return false;
  allocations.push_back({begin, end});
  return true;
}

uint8_t* Launch::resolve_global(const Warp& warp, uint64_t address, int size, Access access, const uint8_t* new_value) {
  if (address & (size - 1)) throw std::runtime_error("misaligned " + std::to_string(size) + "-byte global access");
  uint8_t* memory = reinterpret_cast<uint8_t*>(address);
  for (Allocation& allocation : allocations) {
    if (address < allocation.begin || address >= allocation.end || address + size > allocation.end) continue;
    if (access != Access::kAtomic && checks_races(allocation)) {
      if (allocation.history.empty()) allocation.history.resize(allocation.end - allocation.begin);
      ByteHistory* history = &allocation.history[address - allocation.begin];
      if (access == Access::kRead) race_detector.check_read(history, size, get_accessor(warp));
      else race_detector.check_write(history, size, get_accessor(warp), memory, new_value);
    }
    return memory;
  }
  if (add_overshot_allocation(address)) return resolve_global(warp, address, size, access, new_value);
  if (!has_untracked_pointer) throw std::runtime_error("out-of-bounds " + std::to_string(size) + "-byte global access");
  return memory;
}

uint8_t* Launch::resolve_global_range(uint64_t begin, uint64_t end) const {
  for (const Allocation& allocation : allocations)
    if (allocation.begin <= begin && begin < end && end <= allocation.end && !checks_races(allocation))
      return reinterpret_cast<uint8_t*>(begin);
  return nullptr;
}

uint8_t* Launch::resolve_generic(Warp& warp, int lane, uint64_t address, int size, Access access,
                                 const uint8_t* new_value) {
  const uint64_t offset = uint32_t(address), window = address - offset;
  if (window != kLocalWindow && window != kParameterWindow)
    return resolve_global(warp, address, size, access, new_value);
  const bool is_local = window == kLocalWindow;
  if (offset & (size - 1) || offset + size > (is_local ? kernel->local_bytes : parameters.size()))
    throw std::runtime_error(std::string("misaligned or out-of-bounds ") + (is_local ? "local" : "parameter") +
                             " access at offset " + std::to_string(offset));
  return is_local ? &warp.local_memory[lane * kernel->local_bytes + offset] : &parameters[offset];
}
