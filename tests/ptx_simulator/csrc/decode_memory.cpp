// Loads, stores, atomics and fences.
#include <algorithm>
#include <cstring>

#include "decoder.h"
#include "launch.h"

namespace {

struct AddressRange {
  uint64_t first, last;
  bool is_aligned;
};

AddressRange get_address_range(const Register& bases, int64_t offset, uint32_t lane_mask, uint64_t address_mask,
                               int size) {
  uint64_t first = UINT64_MAX, last = 0, set_bits = 0;
  for_each_lane(lane_mask, [&](int lane) {
    const uint64_t address = (bases[lane] + offset) & address_mask;
    first = std::min(first, address), last = std::max(last, address), set_bits |= address;
  });
  return {first, last, !(set_bits & (size - 1))};
}

}  // namespace

void Decoder::decode_address_conversion() {
  const bool is_to_generic = !take_modifier("to");
  if (!take_any_modifier({"global", "const", "param"}).empty()) return decode_move();
  if (!take_modifier("local")) reject("address space");
  emit_lanewise([=](uint64_t address, uint64_t, uint64_t, uint64_t) {
    return uint32_t(address) | (is_to_generic ? kLocalWindow : 0);
  });
}

// Makes the decoded access tell the race detector if it acquires or releases beyond its block.
void Decoder::decode_memory_order() {
  const std::string order = take_any_modifier({"relaxed", "acquire", "release", "acq_rel", "sc"});
  const bool is_block_scoped = take_any_modifier({"cta", "gpu", "gl", "sys"}) == "cta";
  const bool is_full =
      order == "acq_rel" || order == "sc" || (order.empty() && (opcode_ == "fence" || opcode_ == "membar"));
  const bool acquires = is_full || order == "acquire", releases = is_full || order == "release";
  if (is_block_scoped || !(acquires || releases)) return;
  instruction_.execute = [=, access = std::move(instruction_.execute)](Warp& warp, uint32_t mask) {
    access(warp, mask);
    warp.launch->race_detector.record_synchronization(warp.launch->get_accessor(warp), acquires, releases);
  };
}

void Decoder::decode_fence() {
  instruction_.execute = [](Warp&, uint32_t) {};
  if (take_modifier("proxy")) modifiers_.clear();
  else decode_memory_order();
}

template <class T>
void Decoder::emit_load_store(const std::string& space, bool is_atomic) {
  const bool is_load = opcode_ == "ld", is_global = space == "global", is_shared = space.starts_with("shared"),
             is_local = space == "local";
  const auto [base, offset] = add_address(operands_[is_load]);
  const std::vector<int> values = add_values(operands_[!is_load], is_load);
  const int count = values.size(), size = count * sizeof(T);
  const Access access = is_atomic || space == "const" ? Access::kAtomic : is_load ? Access::kRead : Access::kWrite;
  instruction_.execute = [=, base = base, offset = offset](Warp& warp, uint32_t mask) {
    Launch& launch = *warp.launch;
    Register* registers = warp.registers.data();
    if (is_global && launch.is_profiling) launch.profile.count_sectors(registers[base], offset, mask, size, !is_load);
    const AddressRange range =
        get_address_range(registers[base], offset, mask, is_shared || is_local ? UINT32_MAX : UINT64_MAX, size);
    // Most accesses can be checked once for the whole warp.
    uint8_t* first = nullptr;
    if (range.is_aligned && is_shared && range.last + size <= launch.shared_memory.size())
      first = &launch.shared_memory[range.first];
    else if (range.is_aligned && is_global) first = launch.resolve_global_range(range.first, range.last + size);
    else if (range.first == range.last && range.first & kParameterWindow)
      first = launch.resolve_generic(warp, 0, range.first, size, access, nullptr);

    T* pointers[kWarpSize];
    for_each_lane(mask, [&](int lane) {
      const uint64_t address = registers[base][lane] + offset;
      if (first)
        return void(pointers[lane] =
                        reinterpret_cast<T*>(first + ((is_shared ? uint32_t(address) : address) - range.first)));
      T stored[8];
      if (!is_load)
        for (int index = 0; index < count; ++index) stored[index] = registers[values[index]][lane];
      const auto* new_value = reinterpret_cast<const uint8_t*>(stored);
      pointers[lane] = reinterpret_cast<T*>(
          is_shared ? launch.resolve_shared(address, size)
                    : launch.resolve_generic(warp, lane, is_local ? kLocalWindow | uint32_t(address) : address, size,
                                             access, new_value));
    });
    for (int index = 0; index < count; ++index) {
      uint64_t* lanes = registers[values[index]].data();
      if (is_load) for_each_lane(mask, [=, &pointers](int lane) { lanes[lane] = pointers[lane][index]; });
      else for_each_lane(mask, [=, &pointers](int lane) { pointers[lane][index] = lanes[lane]; });
    }
  };
}

void Decoder::decode_load_store() {
  const std::string space =
      take_any_modifier({"param", "param::entry", "param::func", "global", "shared", "shared::cta", "local", "const"});
  const bool is_atomic = take_modifier("volatile") || modifiers_.contains("relaxed") ||
                         modifiers_.contains("acquire") || modifiers_.contains("release");
  for (const char* hint : {"v2", "v4", "v8", "weak", "nc", "ca", "cg", "cs", "cv", "lu", "wb", "wt"})
    take_modifier(hint);
  std::erase_if(modifiers_,
                [](const std::string& name) { return name.starts_with("L1::") || name.starts_with("L2::"); });
  const std::string type = types_[0][0] == 's' ? types_[0] : 'b' + std::to_string(8 * get_type_size(types_[0]));
  visit_integer_type(type, [&]<class T>(T) { emit_load_store<T>(space, is_atomic); });
  decode_memory_order();
  instruction_.latency = space == "global" ? 600 : 30;
  if (space == "global") instruction_.kind = opcode_ == "ld" ? Kind::kGlobalLoad : Kind::kGlobalStore;
  // In machine code a parameter is an operand from the constant bank.
  if (space.starts_with("param")) instruction_.issue_cost = instruction_.latency = 0;
}

void Decoder::decode_atomic() {
  const bool is_global = !take_any_modifier({"shared", "shared::cta", "global"}).starts_with("shared"),
             returns = opcode_ == "atom";
  const std::string operation = take_any_modifier({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc"});
  std::function<uint64_t(uint64_t, uint64_t, uint64_t)> update;
  visit_integer_type(types_[0], [&]<class T>(T) {
    update = [=](T a, T b, T c) -> uint64_t {
      if (operation == "add") return uint64_t(a) + b;
      if (operation == "inc") return a >= b ? 0 : a + 1;
      if (operation == "min" || operation == "max") return operation == "min" ? std::min(a, b) : std::max(a, b);
      if (operation == "exch" || operation == "cas") return operation == "exch" ? b : a == b ? c : a;
      return operation == "and" ? a & b : operation == "or" ? a | b : a ^ b;
    };
  });
  if (operation == "add" && types_[0] == "f32")
    update = [](uint64_t a, uint64_t b, uint64_t) { return to_bits(from_bits<float>(a) + from_bits<float>(b)); };
  if (!update || operation.empty()) reject("atomic operation");
  const int size = get_type_size(types_[0]), destination = add_destination(returns ? operands_[0] : "_");
  const auto [base, offset] = add_address(operands_[returns]);
  const int first = add_source(operands_[returns + 1]), second = add_source(operands_.back());
  instruction_.latency = is_global ? 600 : 60, instruction_.issue_cost = 4;
  instruction_.execute = [=, base = base, offset = offset](Warp& warp, uint32_t mask) {
    for_each_lane(mask, [&](int lane) {
      const uint64_t address = warp.registers[base][lane] + offset;
      uint8_t* memory = is_global ? warp.launch->resolve_global(warp, address, size, Access::kAtomic, nullptr)
                                  : warp.launch->resolve_shared(address, size);
      uint64_t previous = 0;
      std::memcpy(&previous, memory, size);
      const uint64_t updated = update(previous, warp.registers[first][lane], warp.registers[second][lane]);
      std::memcpy(memory, &updated, size);
      warp.registers[destination][lane] = previous;
    });
  };
  decode_memory_order();
}

// ldmatrix and stmatrix: lanes 8m to 8m + 7 hold the row addresses of 8x8 matrix m, and each lane two of its values.
void Decoder::decode_matrix_move() {
  const bool is_load = opcode_ == "ldmatrix", is_transposed = take_modifier("trans");
  for (const char* name : {"sync", "aligned", "m8n8", "x1", "x2", "x4", "shared", "shared::cta"}) take_modifier(name);
  const auto [base, offset] = add_address(operands_[is_load]);
  const std::vector<int> values = add_values(operands_[!is_load], is_load);
  instruction_.kind = Kind::kWarpCollective, instruction_.latency = 30;
  instruction_.execute = [=, base = base, offset = offset](Warp& warp, uint32_t) {
    const Register addresses = warp.registers[base];
    for (size_t matrix = 0; matrix < values.size(); ++matrix)
      for (int index = 0; index < 2 * kWarpSize; ++index) {
        const int row = is_transposed ? index % 8 : index / 8, column = is_transposed ? index / 8 : index % 8;
        uint8_t* memory = warp.launch->resolve_shared(addresses[8 * matrix + row] + offset, 16) + 2 * column;
        uint8_t* half = reinterpret_cast<uint8_t*>(&warp.registers[values[matrix]][index / 2]) + index % 2 * 2;
        std::memcpy(is_load ? half : memory, is_load ? memory : half, 2);
      }
  };
}
