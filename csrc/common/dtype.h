// The element types of tensors, and the type that arithmetic on each is done in.
#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <type_traits>

namespace fastdenoise {

struct Half {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

enum Dtype { kFloat32, kFloat64, kFloat16, kBFloat16, kBool, kUInt8, kUInt16 };
constexpr std::array<std::string_view, 7> get_enum_names(Dtype) {
  return {"torch.float32", "torch.float64", "torch.float16", "torch.bfloat16",
          "torch.bool", "torch.uint8", "torch.uint16"};
}

// Calls body.template operator()<T>(), for a floating-point dtype.
template <class Body>
void dispatch_dtype(int dtype, Body&& body) {
  switch (dtype) {
    case kFloat32: return body.template operator()<float>();
    case kFloat64: return body.template operator()<double>();
    case kFloat16: return body.template operator()<Half>();
    case kBFloat16: return body.template operator()<BFloat16>();
  }
  throw std::invalid_argument("expected a floating-point dtype");
}

}  // namespace fastdenoise
