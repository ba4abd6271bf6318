#include "decoder.h"

void Decoder::decode_comparison() {
  // One bit for each outcome: less, equal, greater, unordered.
  static const std::map<std::string, uint64_t> kOutcomes = {
      {"lt", 1},   {"eq", 2},   {"le", 3},   {"gt", 4},   {"ne", 5},   {"ge", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9},
      {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}, {"lo", 1}, {"ls", 3},  {"hi", 4},  {"hs", 6}};
  uint64_t outcomes = 0;
  for (const auto& [name, bits] : kOutcomes)
    if (take_modifier(name)) outcomes = bits;
  const bool flushes = take_modifier("ftz");
  const auto compare = [=](auto a, auto b) {
    return outcomes >> (3 - 3 * uint64_t(a < b) - 2 * uint64_t(a == b) - uint64_t(a > b));
  };

  visit_integer_type(types_[0], [&]<class T>(T) {
    emit_lanewise([=](uint64_t a, uint64_t b, uint64_t, uint64_t) { return compare(T(a), T(b)); });
  });
  visit_float_type(types_[0], [&]<class Stored, class T>(Stored, T) {
    const auto load = [=](uint64_t bits) { return flush_denormal(T(from_bits<Stored>(bits)), flushes); };
    if (!types_[0].ends_with("x2"))
      return emit_lanewise([=](uint64_t a, uint64_t b, uint64_t, uint64_t) { return compare(load(a), load(b)); });
    const size_t bar = operands_[0].find('|');
    const int low = add_destination(operands_[0].substr(0, bar)), high = add_destination(operands_[0].substr(bar + 1));
    instruction_.execute = [=, sources = add_lanewise_sources()](Warp& warp, uint32_t mask) {
      for_each_lane(mask, [&](int lane) {
        const uint64_t a = warp.registers[sources[0]][lane], b = warp.registers[sources[1]][lane];
        warp.registers[low][lane] = compare(load(a), load(b));
        warp.registers[high][lane] = compare(load(a >> 16), load(b >> 16));
      });
    };
  });
}
