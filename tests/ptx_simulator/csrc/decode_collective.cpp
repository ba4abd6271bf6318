#include <algorithm>
#include <utility>

#include "decoder.h"

void Decoder::decode_collective() {
  take_modifier("sync");
  const std::string mode =
      take_any_modifier({"bfly", "idx", "up", "down", "add", "min", "max", "and", "or", "xor", "ballot", "any", "all"});
  const int destination = add_destination(operands_[0]), source = add_source(operands_[1]);
  instruction_.kind = Kind::kWarpCollective, instruction_.latency = 25, instruction_.issue_cost = 2;
  if (opcode_ == "shfl") {
    const int selector = add_source(operands_[2]), control = add_source(operands_[3]);
    instruction_.execute = [=, mode = mode[0]](Warp& warp, uint32_t mask) {
      const Register values = warp.registers[source];
      for_each_lane(mask, [&](int lane) {
        const int b = warp.registers[selector][lane] & 31, c = warp.registers[control][lane];
        const int segment = c >> 8 & 31, limit = (lane & segment) | (c & 31 & ~segment);
        const int peer = mode == 'u'   ? lane - b
                         : mode == 'd' ? lane + b
                         : mode == 'b' ? lane ^ b
                                       : (lane & segment) | (b & ~segment);
        warp.registers[destination][lane] = values[(mode == 'u' ? peer >= limit : peer <= limit) ? peer : lane];
      });
    };
    return;
  }
  const int members = add_source(operands_[2]);
  const bool is_signed = types_[0] == "s32", is_vote = opcode_ == "vote";
  if (types_[0] == "f32") reject("floating-point redux");
  instruction_.execute = [=](Warp& warp, uint32_t mask) {
    if (uint32_t(warp.registers[members][std::countr_zero(mask)]) != UINT32_MAX) reject("partial member mask");
    int64_t result = 0;
    bool is_first = true;
    for_each_lane(mask, [&](int lane) {
      const uint64_t bits = warp.registers[source][lane];
      const int64_t value = is_vote ? (bits & 1) << lane : is_signed ? int64_t(int32_t(bits)) : int64_t(uint32_t(bits));
      if (std::exchange(is_first, false)) result = value;
      else if (is_vote || mode == "or") result |= value;
      else
        result = mode == "add"   ? result + value
                 : mode == "min" ? std::min(result, value)
                 : mode == "max" ? std::max(result, value)
                 : mode == "and" ? result & value
                                 : result ^ value;
    });
    if (mode == "any" || mode == "all") result = mode == "any" ? result != 0 : result == mask;
    for_each_lane(mask, [&](int lane) { warp.registers[destination][lane] = result; });
  };
}
