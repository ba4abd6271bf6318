// Scores as unsigned integers that order the same way.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

#include "common/dtype.h"

namespace fastdenoise::ohem {

template <class R>
using Key = std::conditional_t<sizeof(R) == 4, uint32_t, uint64_t>;

// Harder is larger. NaN of either sign is the largest, the two zeros tie, and no score gives 0.
template <class R>
inline Key<R> key_of(R score) {
  constexpr int top = sizeof(R) * 8 - 1;
  const auto bits = std::bit_cast<Key<R>>(score + R(0));
  return (bits ^ (-(bits >> top) | Key<R>{1} << top)) | -Key<R>(score != score);
}

// Calls body<R>() for kFloat32 or kFloat64.
template <class Body>
void dispatch_real(int dtype, Body&& body) {
  if (dtype == kFloat64) body.template operator()<double>();
  else body.template operator()<float>();
}

}  // namespace fastdenoise::ohem
