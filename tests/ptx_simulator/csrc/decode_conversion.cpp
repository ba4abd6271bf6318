#include <algorithm>

#include "decoder.h"

void Decoder::decode_conversion() {
  const bool flushes = take_modifier("ftz"), saturates = take_modifier("sat"), is_packed = operands_.size() == 3;
  const std::string rounding = take_any_modifier({"rn", "rni", "rzi", "rmi", "rpi"});
  if (!flushes && !saturates && rounding.size() < 3) {
    // The common conversions to and from float32, without the detour through long double.
    const auto emit_cast = [&]<class To, class From>(To, From) {
      if (!is_packed)
        return emit_lanewise([](uint64_t a, uint64_t, uint64_t, uint64_t) { return to_bits(To(from_bits<From>(a))); });
      emit_lanewise([](uint64_t a, uint64_t b, uint64_t, uint64_t) {
        return to_bits(To(from_bits<From>(a))) << 16 | to_bits(To(from_bits<From>(b)));
      });
    };
    if (types_[1] == "f32") visit_float_type(types_[0], [&](auto to, auto) { emit_cast(to, float{}); });
    else if (types_[0] == "f32" && types_[1] == "s32") emit_cast(float{}, int32_t{});
    else if (types_[0] == "f32") visit_float_type(types_[1], [&](auto from, auto) { emit_cast(float{}, from); });
    if (instruction_.execute) return;
  }
  // long double holds every 64-bit integer and every float exactly, so each conversion rounds once.
  long double (*load)(uint64_t, bool) = nullptr;
  uint64_t (*store)(long double) = nullptr;
  const bool is_from_integer = visit_integer_type(types_[1], [&]<class From>(From) {
    load = [](uint64_t bits, bool) -> long double { return From(bits); };
    if (!saturates)
      visit_integer_type(types_[0], [&]<class To>(To) {
        instruction_.issue_cost = 0;
        emit_lanewise([](uint64_t a, uint64_t, uint64_t, uint64_t) { return to_bits(To(From(a))); });
      });
  });
  if (instruction_.execute) return;
  if (!is_from_integer)
    visit_float_type(types_[1], [&]<class From, class T>(From, T) {
      load = [](uint64_t bits, bool flushes) -> long double {
        return flush_denormal(T(from_bits<From>(bits)), flushes);
      };
    });
  const bool is_to_float = visit_float_type(
      types_[0], [&]<class To, class T>(To, T) { store = [](long double value) { return to_bits(To(T(value))); }; });
  visit_integer_type(types_[0], [&]<class To>(To) {
    using Limits = std::numeric_limits<To>;
    store = [](long double value) {
      return to_bits(std::isnan(value) ? To(0) : To(std::clamp<long double>(value, Limits::min(), Limits::max())));
    };
  });
  if (!load || !store) reject("conversion");
  const char mode = rounding.size() == 3 ? rounding[1] : 0;
  const auto convert = [=](uint64_t bits) {
    long double value = load(bits, flushes);
    if (mode)
      value = mode == 'n'   ? std::nearbyint(value)
              : mode == 'z' ? std::trunc(value)
              : mode == 'm' ? std::floor(value)
                            : std::ceil(value);
    return store(saturates && is_to_float ? (value > 0 ? std::min(value, 1.0L) : 0) : value);
  };
  emit_lanewise([=](uint64_t a, uint64_t b, uint64_t, uint64_t) {
    return is_packed ? convert(a) << 16 | convert(b) : convert(a);
  });
}
