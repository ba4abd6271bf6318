// The transforms of F(4x4, 3x3), where output = At [(G weight Gt) * (Bt input B)] A.
//
// The interpolation points are 0, ±kNear, ±kFar and infinity, in that order. They are exact in binary, and give a
// fraction of the rounding error of the usual 0, ±1, ±2.
#pragma once

#include "conv/channels.h"

namespace fastdenoise::conv {

inline constexpr int kTile = 4, kSpan = 6, kPoints = kSpan * kSpan, kTaps = 9;
inline constexpr float kNear = 0.625f, kFar = 1.5f, kNear2 = kNear * kNear, kFar2 = kFar * kFar;
// The denominators of Lagrange's basis, which G carries.
inline constexpr float kZeroScale = 1 / (kNear2 * kFar2);
inline constexpr float kNearScale = 1 / (2 * kNear2 * (kNear2 - kFar2));
inline constexpr float kFarScale = 1 / (2 * kFar2 * (kFar2 - kNear2));

template <int Size>
struct Line {
  Floats values[Size];
  FD_INLINE Floats operator[](int index) const { return values[index]; }
};

struct InputToPoints {  // Bt
  static constexpr int kFrom = kSpan, kTo = kSpan;
  static FD_INLINE Line<kTo> apply(const Line<kFrom>& d) {
    const Floats near_even = d[4] - kFar2 * d[2], near_odd = d[3] - kFar2 * d[1];
    const Floats far_even = d[4] - kNear2 * d[2], far_odd = d[3] - kNear2 * d[1];
    return {kNear2 * kFar2 * d[0] + (near_even - kNear2 * d[2]),
            near_even + kNear * near_odd,
            near_even - kNear * near_odd,
            far_even + kFar * far_odd,
            far_even - kFar * far_odd,
            kNear2 * kFar2 * d[1] + (d[5] - (kNear2 + kFar2) * d[3])};
  }
};

struct PointsToOutput {  // At
  static constexpr int kFrom = kSpan, kTo = kTile;
  static FD_INLINE Line<kTo> apply(const Line<kFrom>& m) {
    const Floats near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
    return {m[0] + near_even + far_even, kNear * near_odd + kFar * far_odd, kNear2 * near_even + kFar2 * far_even,
            m[5] + kNear * kNear2 * near_odd + kFar * kFar2 * far_odd};
  }
};

struct OutputToPoints {  // A
  static constexpr int kFrom = kTile, kTo = kSpan;
  static FD_INLINE Line<kTo> apply(const Line<kFrom>& g) {
    const Floats near_even = g[0] + kNear2 * g[2], near_odd = g[1] + kNear2 * g[3];
    const Floats far_even = g[0] + kFar2 * g[2], far_odd = g[1] + kFar2 * g[3];
    return {g[0], near_even + kNear * near_odd, near_even - kNear * near_odd,
            far_even + kFar * far_odd, far_even - kFar * far_odd, g[3]};
  }
};

struct TapsToPoints {  // G
  static constexpr int kFrom = 3, kTo = kSpan;
  static FD_INLINE Line<kTo> apply(const Line<kFrom>& w) {
    const Floats near_even = kNearScale * (w[0] + kNear2 * w[2]), near_odd = kNearScale * kNear * w[1];
    const Floats far_even = kFarScale * (w[0] + kFar2 * w[2]), far_odd = kFarScale * kFar * w[1];
    return {kZeroScale * w[0], near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd,
            w[2]};
  }
};

struct PointsToTaps {  // Gt
  static constexpr int kFrom = kSpan, kTo = 3;
  static FD_INLINE Line<kTo> apply(const Line<kFrom>& u) {
    const Floats near_even = kNearScale * (u[1] + u[2]), far_even = kFarScale * (u[3] + u[4]);
    return {kZeroScale * u[0] + near_even + far_even,
            kNearScale * kNear * (u[1] - u[2]) + kFarScale * kFar * (u[3] - u[4]),
            u[5] + kNear2 * near_even + kFar2 * far_even};
  }
};

// Applies a transform down the columns of a square, then along Rows of its rows from FirstRow on. Elements come
// from read(index) and go to write(index, value), each counted row by row from zero.
template <class Transform, int FirstRow = 0, int Rows = Transform::kTo, class Read, class Write>
FD_INLINE void transform_square(Read read, Write write) {
  constexpr int from = Transform::kFrom, to = Transform::kTo;
  Line<from> rows[Rows];
  FD_UNROLL for (int x = 0; x < from; ++x) {
    Line<from> column;
    FD_UNROLL for (int y = 0; y < from; ++y) column.values[y] = read(y * from + x);
    const Line<to> result = Transform::apply(column);
    FD_UNROLL for (int y = 0; y < Rows; ++y) rows[y].values[x] = result[FirstRow + y];
  }
  FD_UNROLL for (int y = 0; y < Rows; ++y) {
    const Line<to> result = Transform::apply(rows[y]);
    FD_UNROLL for (int x = 0; x < to; ++x) write(y * to + x, result[x]);
  }
}

// Writes the points that it is given, in order, `stride` apart.
struct StridedWriter {
  float* next;
  int64_t stride;

  FD_INLINE void operator()(int, Floats value) {
    simd::store(next, value);
    advance(next, stride);
  }
};

}  // namespace fastdenoise::conv
