// The loss of one value and its slope with respect to the prediction. Both pass NaN on.
#pragma once

#include "common/simd_math.h"
#include "ohem/kernels.h"

namespace fastdenoise::ohem {

template <Loss Kind, class R>
struct Pointwise {
  using V = simd::Vec<R>;
  R parameter;

  FD_INLINE V value(V prediction, V target) const {
    const V d = prediction - target;
    if constexpr (Kind == Loss::kL1) return magnitude(d);
    if constexpr (Kind == Loss::kL2) return d * d;
    if constexpr (Kind == Loss::kCharbonnier) return simd::sqrt(d * d + parameter * parameter);
    if constexpr (Kind == Loss::kHuber) return clamped(d) * (d - R(0.5) * clamped(d));
    if constexpr (Kind == Loss::kL0) return power(d, parameter);
    if constexpr (Kind == Loss::kRelativeL2) return d * d / squared_level(prediction);
  }

  FD_INLINE V slope(V prediction, V target) const {
    const V d = prediction - target;
    if constexpr (Kind == Loss::kL1) return sign(d);
    if constexpr (Kind == Loss::kL2) return d + d;
    if constexpr (Kind == Loss::kCharbonnier) return d / value(prediction, target);
    if constexpr (Kind == Loss::kHuber) return clamped(d);
    if constexpr (Kind == Loss::kL0) return parameter * sign(d) * power(d, parameter - 1);
    if constexpr (Kind == Loss::kRelativeL2) return (d + d) / squared_level(prediction);
  }

 private:
  static FD_INLINE V magnitude(V d) { return V(simd::Mask<R>(d) & ~simd::Mask<R>(simd::broadcast(R(-0.0)))); }
  static FD_INLINE V sign(V d) { return d > 0 ? simd::broadcast(R(1)) : d < 0 ? simd::broadcast(R(-1)) : d; }
  static FD_INLINE V power(V d, R exponent) {
    if (exponent == R(0.5)) return simd::sqrt(magnitude(d) + R(1e-8));
    if (exponent == R(-0.5)) return 1 / simd::sqrt(magnitude(d) + R(1e-8));
    return simd::exp(exponent * simd::log(magnitude(d) + R(1e-8)));
  }
  FD_INLINE V squared_level(V prediction) const {
    return (prediction + parameter) * (prediction + parameter);
  }
  FD_INLINE V clamped(V d) const {
    const V capped = d > parameter ? simd::broadcast(parameter) : d;
    return capped < -parameter ? simd::broadcast(-parameter) : capped;
  }
};

// Calls body(Pointwise) for `loss`.
template <class R, class Body>
void dispatch_loss(Loss loss, R parameter, Body&& body) {
  switch (loss) {
    case Loss::kL1: return body(Pointwise<Loss::kL1, R>{parameter});
    case Loss::kL2: return body(Pointwise<Loss::kL2, R>{parameter});
    case Loss::kCharbonnier: return body(Pointwise<Loss::kCharbonnier, R>{parameter});
    case Loss::kHuber: return body(Pointwise<Loss::kHuber, R>{parameter});
    case Loss::kL0: return body(Pointwise<Loss::kL0, R>{parameter});
    case Loss::kRelativeL2: return body(Pointwise<Loss::kRelativeL2, R>{parameter});
  }
}

}  // namespace fastdenoise::ohem
