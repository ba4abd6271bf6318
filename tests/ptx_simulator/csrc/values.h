// PTX's types as C++ types.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <string>

struct BFloat16 {
  uint16_t bits;
  BFloat16() = default;
  BFloat16(float value) {
    const uint32_t word = std::bit_cast<uint32_t>(value);
    bits = std::isnan(value) ? 0x7fff : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const { return std::bit_cast<float>(uint32_t(bits) << 16); }
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>>;

template <class T>
T from_bits(uint64_t bits) {
  if constexpr (std::is_integral_v<T>) return T(bits);
  else return std::bit_cast<T>(Bits<T>(bits));
}

template <class T>
uint64_t to_bits(T value) {
  if constexpr (std::is_integral_v<T>) return value;
  else return std::bit_cast<Bits<T>>(value);
}

template <class Visitor>
bool visit_integer_type(const std::string& type, Visitor visit) {
  if (type == "s32") visit(int32_t{});
  else if (type == "u32" || type == "b32") visit(uint32_t{});
  else if (type == "s64") visit(int64_t{});
  else if (type == "u64" || type == "b64") visit(uint64_t{});
  else if (type == "s16") visit(int16_t{});
  else if (type == "u16" || type == "b16") visit(uint16_t{});
  else if (type == "s8") visit(int8_t{});
  else if (type == "u8" || type == "b8" || type == "pred") visit(uint8_t{});
  else return false;
  return true;
}

// Visits the stored type and the type that arithmetic on it uses.
template <class Visitor>
bool visit_float_type(const std::string& type, Visitor visit) {
  if (type == "f32") visit(float{}, float{});
  else if (type == "f64") visit(double{}, double{});
  else if (type == "f16" || type == "f16x2") visit(_Float16{}, float{});
  else if (type == "bf16" || type == "bf16x2") visit(BFloat16{}, float{});
  else return false;
  return true;
}

template <class T>
T flush_denormal(T value, bool flushes) {
  return flushes && std::abs(value) < std::numeric_limits<T>::min() ? std::copysign(T(0), value) : value;
}
