// Describes a family's kernels to module.cpp. Only that file includes pybind11, which is slow to compile.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <vector>

namespace fastdenoise {

// An argument struct, or a part of one.
struct Field {
  enum Kind { kStruct, kArray, kEnum, kPointer, kBool, kInt32, kInt64, kUInt64, kFloat64 } kind;
  size_t offset;                                // in bytes, from the start of the argument struct
  std::vector<Field> members = {};              // of a struct or an array
  std::string_view member_names = {};           // of a struct, separated by commas
  std::vector<std::string_view> variants = {};  // of an enum
};

struct Kernel {
  static constexpr size_t kMaxArgumentBytes = 2048;

  const char* name;
  Field arguments;
  size_t argument_bytes;
  bool (*run)(const void* arguments);  // returns the kernel's result, or true if it has none
};

struct Family {
  std::vector<Kernel> kernels;
  std::string (*get_unavailability_reason)() = nullptr;  // for kernels that need a device
};

// Each bindings.cpp defines this.
Family describe_family();

template <class T>
Field describe_field(T& value, const void* base) {
  const size_t offset = reinterpret_cast<const char*>(&value) - static_cast<const char*>(base);
  if constexpr (requires { value.get_fields(); }) {
    Field field{Field::kStruct, offset, {}, T::kFieldNames};
    const auto add_members = [&](auto&... members) { (field.members.push_back(describe_field(members, base)), ...); };
    std::apply(add_members, value.get_fields());
    return field;
  } else if constexpr (requires { std::size(value); }) {
    Field field{Field::kArray, offset};
    for (auto& item : value) field.members.push_back(describe_field(item, base));
    return field;
  } else if constexpr (std::is_enum_v<T>) {
    static_assert(sizeof(T) == sizeof(int));
    const auto names = get_enum_names(value);
    return {Field::kEnum, offset, {}, {}, {names.data(), names.data() + names.size()}};
  } else if constexpr (std::is_pointer_v<T>) {
    return {Field::kPointer, offset};
  } else if constexpr (std::is_same_v<T, bool>) {
    return {Field::kBool, offset};
  } else if constexpr (std::is_same_v<T, int>) {
    return {Field::kInt32, offset};
  } else {
    static_assert(sizeof(T) == 8);
    return {std::is_floating_point_v<T> ? Field::kFloat64
            : std::is_signed_v<T>       ? Field::kInt64
                                        : Field::kUInt64,
            offset};
  }
}

template <auto Function>
Kernel describe_kernel(const char* name) {
  return [name]<class Result, class Arguments>(Result (*)(const Arguments&)) -> Kernel {
    static_assert(std::is_trivially_copyable_v<Arguments> && sizeof(Arguments) <= Kernel::kMaxArgumentBytes);
    Arguments layout{};
    const auto run = [](const void* bytes) {
      const Arguments& arguments = *static_cast<const Arguments*>(bytes);
      if constexpr (std::is_void_v<Result>) {
        return Function(arguments), true;
      } else {
        return Function(arguments);
      }
    };
    return {name, describe_field(layout, &layout), sizeof layout, run};
  }(Function);
}

}  // namespace fastdenoise
