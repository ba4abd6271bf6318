#include <algorithm>

#include "decoder.h"

template <class T>
void Decoder::decode_integer_as() {
  constexpr int kBits = 8 * sizeof(T);
  using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
  using Double = std::conditional_t<kBits == 64, Wide, std::conditional_t<std::is_signed_v<T>, int64_t, uint64_t>>;
  const auto emit = [&](auto function) {
    emit_lanewise(
        [=](uint64_t a, uint64_t b, uint64_t c, uint64_t d) { return uint64_t(function(T(a), T(b), b, c, d)); });
  };
#define EMIT(expression)                                                                                             \
  emit([=]([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] uint64_t raw_b, [[maybe_unused]] uint64_t c, \
           [[maybe_unused]] uint64_t d) { return expression; })
  const std::string half = take_any_modifier({"lo", "hi", "wide"});
  const bool adds = opcode_ == "mad";
  if (kBits == 64 && (adds || opcode_ == "mul" || opcode_ == "add" || opcode_ == "sub")) instruction_.issue_cost = 2;
  if (opcode_ == "add") EMIT(uint64_t(a) + b);
  else if (opcode_ == "sub") EMIT(uint64_t(a) - b);
  else if ((adds || opcode_ == "mul") && half == "hi") EMIT(uint64_t(Double(a) * Double(b) >> kBits) + (adds ? c : 0));
  else if (adds) EMIT(uint64_t(a) * uint64_t(b) + c);
  else if (opcode_ == "mul") EMIT(uint64_t(a) * uint64_t(b));
  else if (opcode_ == "div" || opcode_ == "rem") {
    instruction_.issue_cost = kBits == 64 ? 70 : 20, instruction_.latency = 4 * instruction_.issue_cost;
    if (opcode_ == "div") EMIT(b ? T(Double(a) / b) : T(-1));
    else EMIT(b ? T(Double(a) % b) : T(-1));
  } else if (opcode_ == "min" || opcode_ == "max") {
    const T floor = take_modifier("relu") ? 0 : std::numeric_limits<T>::min();
    if (opcode_ == "min") EMIT(std::max(std::min(a, b), floor));
    else EMIT(std::max(std::max(a, b), floor));
  } else if (opcode_ == "neg") EMIT(0 - uint64_t(a));
  else if (opcode_ == "abs") EMIT(Double(a) < 0 ? 0 - uint64_t(a) : uint64_t(a));
  else if (opcode_ == "and") EMIT(a & b);
  else if (opcode_ == "or") EMIT(a | b);
  else if (opcode_ == "xor") EMIT(a ^ b);
  else if (opcode_ == "not") EMIT(~a);
  else if (opcode_ == "shl") EMIT(uint32_t(raw_b) >= kBits ? 0 : uint64_t(a) << uint32_t(raw_b));
  else if (opcode_ == "shr") EMIT(T(Double(a) >> std::min<uint32_t>(raw_b, kBits)));
  else if (opcode_ == "popc") EMIT(std::popcount(std::make_unsigned_t<T>(a)));
  else if (opcode_ == "clz") EMIT(std::countl_zero(std::make_unsigned_t<T>(a)));
  else if (opcode_ == "bfind" && !std::is_signed_v<T>) {
    const bool returns_shift = take_modifier("shiftamt");
    EMIT(!a              ? -1
         : returns_shift ? std::countl_zero(std::make_unsigned_t<T>(a))
                         : int(std::bit_width(std::make_unsigned_t<T>(a))) - 1);
  } else if (opcode_ == "brev") {
    emit([](T a, T, uint64_t, uint64_t, uint64_t) {
      uint64_t result = 0;
      for (int bit = 0; bit < kBits; ++bit) result = result << 1 | (a >> bit & 1);
      return result;
    });
  } else if (opcode_ == "lop3") {
    emit([](T a, T b, uint64_t, uint64_t c, uint64_t table) {
      uint64_t result = 0;
      for (int row = 0; row < 8; ++row)
        result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
      return result;
    });
  } else if (opcode_ == "bfe")
    EMIT((c & 255) ? T(Wide(Wide(a) >> std::min<int>(raw_b & 255, kBits) << (128 - std::min<int>(c & 255, kBits))) >>
                       (128 - std::min<int>(c & 255, kBits)))
                   : T(0));
  else if (opcode_ == "bfi")
    EMIT((b & ~(((Wide(1) << (d & 127)) - 1) << (c & 127))) | ((a & ((Wide(1) << (d & 127)) - 1)) << (c & 127)));
  else if (opcode_ == "shf") {
    const bool is_left = take_any_modifier({"l", "r"}) == "l", wraps = take_any_modifier({"wrap", "clamp"}) == "wrap";
    emit([=](T a, T b, uint64_t, uint64_t c, uint64_t) {
      const uint64_t pair = uint64_t(b) << 32 | uint32_t(a), shift = wraps ? c & 31 : std::min<uint32_t>(c, 32);
      return is_left ? pair << shift >> 32 : pair >> shift;
    });
  } else if (opcode_ == "prmt") {
    emit([](T a, T b, uint64_t, uint64_t c, uint64_t) {
      uint32_t result = 0;
      for (int index = 0; index < 4; ++index, c >>= 4) {
        const int8_t byte = (uint64_t(b) << 32 | uint32_t(a)) >> 8 * (c & 7);
        result |= uint32_t(uint8_t(c & 8 ? byte >> 7 : byte)) << 8 * index;
      }
      return result;
    });
  } else reject("opcode");
#undef EMIT
}

void Decoder::decode_integer() {
  visit_integer_type(types_[0], [&]<class T>(T) { decode_integer_as<T>(); });
}
