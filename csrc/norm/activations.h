// The fused activations. Comparisons are written so that NaN passes through.
#pragma once

#include "common/simd_math.h"
#include "norm/norm.h"

namespace fastdenoise::norm {

struct Identity {
  static constexpr Activation kind = kIdentity;

  template <class V>
  FD_INLINE V value(V z) const {
    return z;
  }
  template <class V>
  FD_INLINE V gradient(V, V grad) const {
    return grad;
  }
};

struct Relu {
  static constexpr Activation kind = kRelu;

  template <class V>
  FD_INLINE V value(V z) const {
    return z < 0 ? V{} : z;
  }
  template <class V>
  FD_INLINE V gradient(V z, V grad) const {
    return z <= 0 ? V{} : grad;
  }
};

// These share one instantiation of each pass, which halves their compile time. The branches are predictable.
template <class R>
struct Piecewise {
  using V = simd::Vec<R>;
  Activation kind;
  R negative_slope;

  FD_INLINE V value(V z) const {
    if (kind == kLeakyRelu) return z < 0 ? z * negative_slope : z;
    return kind == kRelu6 ? clamp_to_six(z) : z * (clamp_to_six(z + 3) * R(1.0 / 6));
  }
  FD_INLINE V gradient(V z, V grad) const {
    if (kind == kLeakyRelu) return z <= 0 ? grad * negative_slope : grad;
    if (kind == kRelu6) return z <= 0 ? V{} : z >= 6 ? V{} : grad;
    return z <= -3 ? V{} : z >= 3 ? grad : grad * (z * R(1.0 / 3) + R(0.5));
  }

 private:
  static FD_INLINE V clamp_to_six(V z) { return z < 0 ? V{} : z > 6 ? simd::broadcast(R(6)) : z; }
};

struct Silu {
  static constexpr Activation kind = kSilu;

  template <class V>
  FD_INLINE V value(V z) const {
    return z / (1 + simd::exp(-z));
  }
  template <class V>
  FD_INLINE V gradient(V z, V grad) const {
    const V sigmoid = 1 / (1 + simd::exp(-z));
    return grad * sigmoid * (1 + z * (1 - sigmoid));
  }
};

// With t = 4 / (4 + |z|), the normal distribution's tail is t * exp(-z^2 / 2) times a polynomial in 2t - 1. These are
// the Chebyshev interpolants, with relative errors of 1e-7 and 1e-14.
inline constexpr double kFloatTail[] = {
    0.18882128180911015,   0.15197414889943375,    0.09678438987360814,    0.04663104607901334,   0.015098828357577521,
    0.0018803138825999044, -0.0008690491151149614, -0.0003939380203929586, 3.2335030797270294e-5, 4.065407896050033e-5};
inline constexpr double kDoubleTail[] = {
    0.18882128260393727,   0.15197416049296714,    0.09678435018568775,    0.046630464490369145,
    0.015099143717756005,  0.0018850472313414947,  -0.0008699230198785783, -0.00040770450766082104,
    3.3335544023122515e-5, 5.7773134153923685e-5,  -4.747469120047753e-7,  -8.784171029351352e-6,
    1.7287943230505995e-7, 1.4759417271389714e-6,  -1.4643569556938019e-7, -2.502821520134934e-7,
    5.555359001102097e-8,  3.521034324711019e-8,   -1.2596997707574211e-8, -2.4209095334464863e-9,
    1.36523422869769e-9,   -1.6933137720281428e-10};

struct Gelu {
  static constexpr Activation kind = kGelu;

  template <class V>
  FD_INLINE V value(V z) const {
    return z * evaluate(z, simd::Element<V>(0));
  }
  template <class V>
  FD_INLINE V gradient(V z, V grad) const {
    return grad * evaluate(z, simd::Element<V>(std::numbers::inv_sqrtpi / std::numbers::sqrt2));
  }

 private:
  // The normal distribution function, plus `weight` * z * exp(-z^2 / 2). Too long to inline into each loop.
  template <class V, class R>
  __attribute__((noinline)) static V evaluate(V z, R weight) {
    constexpr int term_count = sizeof(R) == 4 ? std::size(kFloatTail) : std::size(kDoubleTail);
    const auto get_coefficient = [](int i) { return sizeof(R) == 4 ? kFloatTail[i] : kDoubleTail[i]; };
    const V t = 4 / (4 + (z < 0 ? -z : z)), gaussian = simd::exp(R(-0.5) * z * z);
    const V tail = t * gaussian * simd::detail::series<term_count>(2 * t - 1, get_coefficient);
    const V cumulative = z < 0 ? tail : 1 - tail;
    return weight == 0 ? cumulative : cumulative + weight * z * gaussian;
  }
};

// Calls body(activation), with one type for each formula.
template <class R, class Body>
FD_INLINE auto visit_activation(Activation kind, R negative_slope, Body&& body) {
  switch (kind) {
    case kIdentity:
      return body(Identity{});
    case kRelu:
      return body(Relu{});
    case kSilu:
      return body(Silu{});
    case kGelu:
      return body(Gelu{});
    default:
      return body(Piecewise<R>{kind, negative_slope});
  }
}

// Selects the formula for each vector, so that one instantiation of a pass serves every activation.
template <class R>
struct AnyActivation {
  using V = simd::Vec<R>;
  Activation kind;
  R negative_slope;

  // Inlined, because a call would spill every vector register of the loop.
  FD_INLINE V value(V z) const {
    return visit_activation<R>(kind, negative_slope, [&](auto formula) FD_INLINE_LAMBDA { return formula.value(z); });
  }
  FD_INLINE V gradient(V z, V grad) const {
    return visit_activation<R>(kind, negative_slope,
                               [&](auto formula) FD_INLINE_LAMBDA { return formula.gradient(z, grad); });
  }
};

#if defined(__SSE2__) && !defined(__AVX2__)
inline constexpr bool kIsLegacyInstructionSet = true;
#else
inline constexpr bool kIsLegacyInstructionSet = false;
#endif

// Calls body(activation). A pass for each formula is most of the build's time, so the rare float64 and SSE2 get a
// single one. So do the activations on planes of one value, whose time goes to mixing.
template <class R, bool Points, class Body>
void dispatch_activation(Activation kind, double negative_slope, Body&& body) {
  const AnyActivation<R> any{kind, R(negative_slope)};
  if constexpr (sizeof(R) == 8 || kIsLegacyInstructionSet) {
    body(any);
  } else if constexpr (Points) {
    kind == kIdentity ? body(Identity{}) : body(any);
  } else {
    visit_activation<R>(kind, any.negative_slope, body);
  }
}

}  // namespace fastdenoise::norm
