#include "decoder.h"

void Decoder::decode_move() {
  instruction_.issue_cost = instruction_.latency = 0;
  if (operands_[0][0] != '{' && operands_[1][0] != '{')
    return emit_lanewise([](uint64_t a, uint64_t, uint64_t, uint64_t) { return a; });
  for (const auto& operand : split_vector(operands_[0])) add_destination(operand);
  for (const auto& operand : split_vector(operands_[1])) add_source(operand);
  const auto destinations = instruction_.destinations, sources = instruction_.sources;
  const int bits = 8 * get_type_size(types_[0]);
  const int source_bits = bits / sources.size(), destination_bits = bits / destinations.size();
  instruction_.execute = [=](Warp& warp, uint32_t mask) {
    for_each_lane(mask, [&](int lane) {
      uint64_t value = 0;
      for (int shift = 0; int source : sources)
        value |= (warp.registers[source][lane] & UINT64_MAX >> (64 - source_bits)) << shift, shift += source_bits;
      for (int shift = 0; int destination : destinations)
        warp.registers[destination][lane] = value >> shift, shift += destination_bits;
    });
  };
}
