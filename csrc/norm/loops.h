// The vector loops over one tile, for each layout. A pass supplies only its arithmetic, as
// formula(at, coefficients): `at` reads tensors at the current offset, and `coefficients` holds vectors
// of per-plane values.
#pragma once

#include "norm/tiles.h"

namespace fastdenoise::norm {

struct At {
  int64_t offset;

  template <class T>
  FD_INLINE auto operator()(const T* data) const { return simd::load(data + offset); }
  template <class T>
  FD_INLINE void store(T* data, Vec<Real<T>> value) const { simd::store(data + offset, value); }
};

// The same, and asks for the data 2 KB on, because the hardware's prefetcher stops at each page's end.
// Without AVX-512, half types wait for arithmetic, not memory, and measured slower with it.
struct AtStream : At {
  template <class T>
  FD_INLINE void prefetch(const T* data) const {
    if (sizeof(T) == 2 && simd::kBytes < 64) return;
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(data + offset) + 2048));
  }
  template <class T>
  FD_INLINE auto operator()(const T* data) const { return prefetch(data), At::operator()(data); }
  template <class T>
  FD_INLINE void store(T* data, Vec<Real<T>> value) const { prefetch(data), At::store(data, value); }
};

// The last, short vector of a tile. It runs over into the same thread's next tile, which is written
// later; only at `limit` does it take the slow, exact way.
struct AtTail {
  int64_t offset, limit;

  template <class T>
  FD_INLINE auto operator()(const T* data) const {
    if (offset + kLanes<Real<T>> <= limit) [[likely]] return simd::load(data + offset);
    return simd::load_partial(data + offset, limit - offset);
  }
  template <class T>
  FD_INLINE void store(T* data, Vec<Real<T>> value) const {
    if (offset + kLanes<Real<T>> <= limit) [[likely]] return simd::store(data + offset, value);
    simd::store_partial(data + offset, value, limit - offset);
  }
};

template <class V>
struct Pair {
  V a, b;
};

// Both reducing passes want the sum of a and the sum of a * b.
template <class R>
struct Sums {
  Vec<R> plain{}, product{};

  FD_INLINE void add(Pair<Vec<R>> terms) { plain += terms.a, product += terms.a * terms.b; }
  FD_INLINE void add(Pair<Vec<R>> terms, int count) {
    const auto valid = simd::first_lanes<R>(count);
    add(Pair{valid ? terms.a : Vec<R>{}, valid ? terms.b : Vec<R>{}});
  }
  FD_INLINE void add(Sums other) { plain += other.plain, product += other.product; }

  // Both horizontal sums for the price of one: even lanes carry the first, odd lanes the second.
  FD_INLINE Pair<R> total() const {
    return [&]<int... I>(std::integer_sequence<int, I...>) FD_INLINE_LAMBDA {
      constexpr int lanes = kLanes<R>;
      Vec<R> both = __builtin_shufflevector(plain, product, (I + I % 2 * lanes)...) +
                    __builtin_shufflevector(plain, product, ((I ^ 1) + I % 2 * lanes)...);
      if constexpr (lanes > 2) both += __builtin_shufflevector(both, both, (I ^ 2)...);
      if constexpr (lanes > 4) both += __builtin_shufflevector(both, both, (I ^ 4)...);
      if constexpr (lanes > 8) both += __builtin_shufflevector(both, both, (I ^ 8)...);
      return Pair<R>{both[0], both[1]};
    }(std::make_integer_sequence<int, kLanes<R>>{});
  }
};

// Rows of per-channel coefficients.
template <class R, int Count>
struct Table {
  std::array<R*, Count> rows;

  Table(const Scratch<R>& scratch, int thread) {
    for (int i = 0; i < Count; ++i) rows[i] = scratch.row(i, thread);
  }
  template <class Read>
  FD_INLINE auto gather(Read read) const {
    return [&]<int... I>(std::integer_sequence<int, I...>) FD_INLINE_LAMBDA {
      return std::array<Vec<R>, Count>{read(rows[I])...};
    }(std::make_integer_sequence<int, Count>{});
  }
  FD_INLINE auto lanes_from(int64_t column) const { return gather(At{column}); }
  FD_INLINE auto of_channel(int64_t channel) const {
    return gather([&](const R* row) FD_INLINE_LAMBDA { return simd::broadcast(row[channel]); });
  }
};

template <class R, class Coefficients, class Formula>
FD_INLINE Pair<R> planar_sums(Tile tile, const Coefficients& coefficients, const Formula& formula) {
  constexpr int lanes = kLanes<R>;
  Sums<R> sums;
  int64_t i = tile.begin;
  if (tile.end - i >= 16 * lanes) {
    Sums<R> second, third, fourth;  // independent chains hide the latency of addition
    for (; i + 4 * lanes <= tile.end; i += 4 * lanes) {
      sums.add(formula(AtStream{i}, coefficients));
      second.add(formula(At{i + lanes}, coefficients));
      third.add(formula(AtStream{i + 2 * lanes}, coefficients));
      fourth.add(formula(At{i + 3 * lanes}, coefficients));
    }
    sums.add(second), third.add(fourth), sums.add(third);
  }
  for (; i + lanes <= tile.end; i += lanes) sums.add(formula(At{i}, coefficients));
  if (i < tile.end) sums.add(formula(AtTail{i, tile.limit}, coefficients), tile.end - i);
  return sums.total();
}

template <class T, class Coefficients, class Formula>
FD_INLINE void planar_map(Tile tile, T* out, const Coefficients& coefficients, const Formula& formula) {
  constexpr int lanes = kLanes<Real<T>>;
  int64_t i = tile.begin;
  for (; i + 2 * lanes <= tile.end; i += 2 * lanes) {
    AtStream{i}.store(out, formula(AtStream{i}, coefficients));
    At{i + lanes}.store(out, formula(At{i + lanes}, coefficients));
  }
  if (i + lanes <= tile.end) At{i}.store(out, formula(At{i}, coefficients)), i += lanes;
  const AtTail tail{i, tile.limit};
  if (i < tile.end) tail.store(out, formula(tail, coefficients));
}

// Calls visit(at, channel) along one sample's row of a (batch, channels) array.
template <class R, class Visit>
FD_INLINE void for_each_vector(int64_t sample, int64_t channels, int64_t limit, Visit visit) {
  int64_t c = 0;
  for (; c + kLanes<R> <= channels; c += kLanes<R>) visit(At{sample * channels + c}, c);
  if (c < channels) visit(AtTail{sample * channels + c, limit}, c);
}

// Walks a channels-last tile as rows of `width` values. Calls strip(column, offset, rows) for each
// column of vectors, a few rows at a time so that they share one load of the coefficients, and
// tail(column, offset) for a last, short vector.
template <class R, class Strip, class Tail>
FD_INLINE void for_each_strip(Tile tile, int64_t width, Strip&& strip, Tail&& tail) {
  constexpr int lanes = kLanes<R>, kRows = 4;
  int64_t i = tile.begin;
  for (; i + kRows * width <= tile.end; i += kRows * width) {
    for (int64_t column = 0; column < width; column += lanes) {
      strip(column, i + column, std::make_integer_sequence<int, kRows>{});
    }
  }
  int64_t column = 0;
  for (; i + lanes <= tile.end; i += lanes) {
    strip(column, i, std::make_integer_sequence<int, 1>{});
    column = column + lanes == width ? 0 : column + lanes;
  }
  if (i < tile.end) tail(column, i);
}

// Leaves each channel's two sums at the start of the rows `out.a` and `out.b`.
template <class R, int Count, class Formula>
FD_INLINE void interleaved_sums(Tile tile, int64_t channels, int64_t width, Table<R, Count> table,
                                Pair<R*> out, const Formula& formula) {
  std::fill_n(out.a, width, R(0));
  std::fill_n(out.b, width, R(0));
  const auto deposit = [&](At at, Sums<R> sums) FD_INLINE_LAMBDA {
    at.store(out.a, at(out.a) + sums.plain);
    at.store(out.b, at(out.b) + sums.product);
  };
  for_each_strip<R>(
      tile, width,
      [&]<int... Row>(int64_t column, int64_t i, std::integer_sequence<int, Row...>) FD_INLINE_LAMBDA {
        const auto coefficients = table.lanes_from(column);
        Sums<R> sums{-Vec<R>{}, -Vec<R>{}};  // adding to -0 folds away
        (sums.add(formula(AtStream{i + Row * width}, coefficients)), ...);
        deposit(At{column}, sums);
      },
      [&](int64_t column, int64_t i) FD_INLINE_LAMBDA {
        Sums<R> sums;
        sums.add(formula(AtTail{i, tile.limit}, table.lanes_from(column)), tile.end - i);
        deposit(At{column}, sums);
      });
  fold_channels(out.a, channels, width);
  fold_channels(out.b, channels, width);
}

template <class T, int Count, class Formula>
FD_INLINE void interleaved_map(Tile tile, int64_t width, Table<Real<T>, Count> table, T* out,
                               const Formula& formula) {
  for_each_strip<Real<T>>(
      tile, width,
      [&]<int... Row>(int64_t column, int64_t i, std::integer_sequence<int, Row...>) FD_INLINE_LAMBDA {
        const auto coefficients = table.lanes_from(column);
        (AtStream{i + Row * width}.store(out, formula(AtStream{i + Row * width}, coefficients)), ...);
      },
      [&](int64_t column, int64_t i) FD_INLINE_LAMBDA {
        const AtTail tail{i, tile.limit};
        tail.store(out, formula(tail, table.lanes_from(column)));
      });
}

}  // namespace fastdenoise::norm
