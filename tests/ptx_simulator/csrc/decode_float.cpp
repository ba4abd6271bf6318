#include <algorithm>

#include "decoder.h"

// Approximate instructions are evaluated exactly, so their error on a GPU is not reproduced.
template <class Stored, class T>
void Decoder::decode_float_as() {
  const bool flushes = take_modifier("ftz") && sizeof(T) == 4, saturates = take_modifier("sat"),
             keeps_nan = take_modifier("NaN");
  const bool is_packed = types_[0].ends_with("x2");
  const std::string rounding = take_any_modifier({"rn", "approx", "full", "rm", "rz", "rp"});
  const bool is_directed = rounding == "rm" || rounding == "rz" || rounding == "rp";
  if (is_directed && (sizeof(Stored) != 4 || (opcode_ != "fma" && opcode_ != "add" && opcode_ != "mul")))
    reject("rounding mode");
  const auto emit_with_modifiers = [&](std::function<T(T, T, T)> function) {
    const auto scalar = [=](uint64_t a, uint64_t b, uint64_t c) {
      const auto load = [=](uint64_t bits) { return flush_denormal(T(from_bits<Stored>(bits)), flushes); };
      const T result = flush_denormal(function(load(a), load(b), load(c)), flushes);
      return to_bits(Stored(saturates ? (result > 0 ? std::min<T>(result, 1) : 0) : result));
    };
    emit_lanewise([=](uint64_t a, uint64_t b, uint64_t c, uint64_t) {
      return scalar(a, b, c) | (is_packed ? scalar(a >> 16, b >> 16, c >> 16) << 16 : 0);
    });
  };
  // Plain float32 and float64 instructions get a loop of their own, which the compiler can vectorize.
  const auto emit = [&](auto function) {
    if constexpr (std::is_same_v<Stored, T>) {
      if (!flushes && !saturates)
        return emit_lanewise([=](uint64_t a, uint64_t b, uint64_t c, uint64_t) {
          return to_bits(T(function(from_bits<T>(a), from_bits<T>(b), from_bits<T>(c))));
        });
    }
    emit_with_modifiers(function);
  };
#define EMIT(expression) \
  emit([=]([[maybe_unused]] T a, [[maybe_unused]] T b, [[maybe_unused]] T c) { return expression; })
  if (sizeof(T) == 8) instruction_.issue_cost = 2, instruction_.latency = 8;
  if (is_directed) {
    const char mode = rounding[1], operation = opcode_[0];
    return emit_with_modifiers([=](T a, T b, T c) {
      const long double exact = operation == 'a' ? (long double)a + b : (long double)a * b + (operation == 'f' ? c : 0);
      const T nearest = exact;
      const bool rounds_down = mode == 'm' || (mode == 'z' && exact > 0);
      return (rounds_down ? nearest > exact : nearest < exact)
                 ? std::nextafter(nearest, T(rounds_down ? -INFINITY : INFINITY))
                 : nearest;
    });
  }
  if (opcode_ == "add") return EMIT(a + b);
  if (opcode_ == "sub") return EMIT(a - b);
  if (opcode_ == "mul") return EMIT(a * b);
  if (opcode_ == "fma" || opcode_ == "mad") return EMIT(std::fma(a, b, c));
  if (opcode_ == "min") return EMIT(keeps_nan && std::isunordered(a, b) ? T(NAN) : (a < b) | (b != b) ? a : b);
  if (opcode_ == "max") return EMIT(keeps_nan && std::isunordered(a, b) ? T(NAN) : (a > b) | (b != b) ? a : b);
  if (opcode_ == "copysign") return EMIT(std::copysign(b, a));
  instruction_.issue_cost = 0;  // an operand modifier in machine code
  if (opcode_ == "neg") return EMIT(-a);
  if (opcode_ == "abs") return EMIT(std::abs(a));
  instruction_.issue_cost = rounding == "approx" ? 2 : rounding == "full" ? 5 : sizeof(T) == 8 ? 30 : 10;
  instruction_.latency = 12 + 4 * instruction_.issue_cost;
  if (opcode_ == "div") return EMIT(a / b);
  if (opcode_ == "rcp") return EMIT(1 / a);
  if (opcode_ == "sqrt") return EMIT(std::sqrt(a));
  if (opcode_ == "rsqrt") return EMIT(1 / std::sqrt(double(a)));
  if (opcode_ == "ex2") return EMIT(std::exp2(a));
  if (opcode_ == "lg2") return EMIT(std::log2(a));
  if (opcode_ == "sin") return EMIT(std::sin(a));
  if (opcode_ == "cos") return EMIT(std::cos(a));
  if (opcode_ == "tanh") return EMIT(std::tanh(a));
  reject("opcode");
#undef EMIT
}

void Decoder::decode_float() {
  visit_float_type(types_[0], [&]<class Stored, class T>(Stored, T) { decode_float_as<Stored, T>(); });
}
