// Extended-precision arithmetic: add, sub and mad that read or write the carry flag.
#include "decoder.h"

void Decoder::decode_carry_arithmetic() {
  const bool reads_carry = opcode_.ends_with('c'), writes_carry = take_modifier("cc");
  const bool subtracts = opcode_.starts_with("sub"), multiplies = opcode_.starts_with("mad");
  const int bits = 8 * get_type_size(types_[0]), product_shift = take_any_modifier({"lo", "hi"}) == "hi" ? bits : 0;
  if (product_shift && types_[0][0] == 's') reject("signed high product");
  const std::array<int, 4> sources = add_lanewise_sources();
  const int carry_in = add_source(reads_carry ? "carry_flag" : "0"), destination = add_destination(operands_[0]);
  const int carry_out = add_destination(writes_carry ? "carry_flag" : "_");
  instruction_.execute = [=](Warp& warp, uint32_t mask) {
    for_each_lane(mask, [&](int lane) {
      using Wide = unsigned __int128;
      const Wide value_mask = (Wide(1) << bits) - 1, carry = warp.registers[carry_in][lane] & 1;
      const auto load = [&](int index) { return warp.registers[sources[index]][lane] & value_mask; };
      const Wide a = multiplies ? load(0) * load(1) >> product_shift & value_mask : load(0), b = load(1 + multiplies);
      const Wide result = subtracts ? a - b - carry : a + b + carry;
      warp.registers[destination][lane] = result;
      warp.registers[carry_out][lane] = result >> bits;
    });
  };
}
