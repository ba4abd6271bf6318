// Names the fields of a kernel's argument struct, so that Python sets them by keyword (common/binding.h).
#pragma once

#include <tuple>

#define FD_NAMED_FIELDS(...)                          \
  static constexpr char kFieldNames[] = #__VA_ARGS__; \
  auto get_fields() { return std::tie(__VA_ARGS__); }
