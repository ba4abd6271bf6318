// Whole passes over a tensor, on all threads. `coefficients(sample)(at, channel)` gives a pass its
// per-plane values for one vector of channels, which `at` locates in a (batch, channels) array.
#pragma once

#include "norm/loops.h"

namespace fastdenoise::norm {

// Each plane's two sums, by chunk. With one chunk to a plane they go straight to their final place.
template <class R>
class Partials {
 public:
  Partials(const Tiling<R>& tiling, Pair<R*> out) : tiling_(tiling), out_(out), slots_(out) {
    if (tiling.chunks == 1) return;
    const int64_t count = tiling.planes() * tiling.chunks;
    storage_.reset(new R[2 * count]);
    slots_ = {storage_.get(), storage_.get() + count};
  }

  Pair<R*> slots() const { return slots_; }

  // Adds up the chunks in double. With `Moments`, a is a mean and b is `scale` times a sum of squares.
  template <bool Moments>
  void merge(int threads, double scale = 1) const {
    constexpr int64_t kBlock = 64;
    const int64_t channels = tiling_.channels, chunks = tiling_.chunks, blocks = ceil_div(channels, kBlock);
    if (chunks == 1) return;
    threads = threads_for(threads, 4 * tiling_.planes() * chunks, kGrain);
    parallel_for(threads, tiling_.batch * blocks, [&](int64_t begin, int64_t end) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t sample = task / blocks, channel = task % blocks * kBlock;
        const int64_t count = std::min(kBlock, channels - channel);
        const R* a = slots_.a + sample * chunks * channels + channel;
        const R* b = slots_.b + sample * chunks * channels + channel;
        double sum_a[kBlock] = {}, sum_b[kBlock] = {};
        for (int64_t k = 0; k < chunks; ++k) {
          const double ratio = double(tiling_.positions_in(k)) / tiling_.length;
          for (int64_t c = 0; c < count; ++c) {
            const double value = a[k * channels + c];
            sum_a[c] += Moments ? ratio * (value - a[c]) : value;
            sum_b[c] += b[k * channels + c];
          }
        }
        for (int64_t k = 0; Moments && k < chunks; ++k) {
          const double weight = scale * tiling_.positions_in(k);
          for (int64_t c = 0; c < count; ++c) {
            const double gap = double(a[k * channels + c]) - a[c] - sum_a[c];
            sum_b[c] += weight * gap * gap;
          }
        }
        for (int64_t c = 0; c < count; ++c) {
          out_.a[sample * channels + channel + c] = Moments ? a[c] + sum_a[c] : sum_a[c];
          out_.b[sample * channels + channel + c] = sum_b[c];
        }
      }
    });
  }

 private:
  const Tiling<R>& tiling_;
  Pair<R*> out_, slots_;
  std::unique_ptr<R[]> storage_;
};

// Each plane's mean, and `scale` times its sum of squared deviations, from one read.
//
// A tile is summed around a pivot, the mean of its own first 1/64 or more. Those values are part of the
// tile's spread, so the sum of squares around the pivot is at most 65 times the one around the mean:
// whatever the offset or the outliers, cancellation costs no more than six bits.
template <class T, class R = Real<T>>
void plane_moments(const T* x, Shape shape, Pair<R*> out, R scale, int threads) {
  const Tiling<R> tiling(shape);
  const Partials<R> partials(tiling, out);
  threads = threads_for(threads, shape.size(), kGrain);
  const Scratch<R> scratch(threads, 3, tiling.channels_last ? tiling.width : 0);
  const auto value = [x](auto at, const auto&) FD_INLINE_LAMBDA { return Pair{at(x), Vec<R>{}}; };
  const auto deviation = [x](auto at, const auto& pivot) FD_INLINE_LAMBDA {
    const Vec<R> gap = at(x) - pivot[0];
    return Pair{gap, gap};
  };
  const auto finish = [scale, slots = partials.slots()](int64_t slot, R pivot, Pair<R> sums, R inverse_count) {
    const R squares = sums.b - sums.a * (sums.a * inverse_count);
    slots.a[slot] = pivot + sums.a * inverse_count;
    slots.b[slot] = (squares < 0 ? 0 : squares) * scale;
  };
  const auto head_of = [](Tile tile, int64_t unit) FD_INLINE_LAMBDA {
    tile.end = std::min(tile.end, tile.begin + ceil_div(tile.end - tile.begin, 32 * unit) * unit);
    return tile;
  };
  parallel(threads, [&](Team team) {
    const auto no_start = [](int64_t) {};
    if (!tiling.channels_last && tiling.length <= 64) {
      const R inverse_count = R(1) / tiling.length;
      return tiling.template for_each_tile<false>(team, no_start, [=](Tile tile) FD_INLINE_LAMBDA {
        const R pivot = AtTail{tile.begin, tile.limit}(x)[0];
        finish(tile.slot, pivot, planar_sums<R>(tile, std::array{simd::broadcast(pivot)}, deviation), inverse_count);
      });
    }
    if (!tiling.channels_last) {
      return tiling.template for_each_tile<false>(team, no_start, [&](Tile tile) FD_INLINE_LAMBDA {
        const Tile head = head_of(tile, kLanes<R>);
        const R pivot = planar_sums<R>(head, 0, value).a / R(head.end - head.begin);
        const Pair<R> sums = planar_sums<R>(tile, std::array{simd::broadcast(pivot)}, deviation);
        finish(tile.slot, pivot, sums, 1 / R(tile.end - tile.begin));
      });
    }
    const int64_t channels = tiling.channels, width = tiling.width;
    const Table<R, 1> table(scratch, team.rank);
    R* pivot = table.rows[0];
    const Pair<R*> sums{scratch.row(1, team.rank), scratch.row(2, team.rank)};
    tiling.template for_each_tile<true>(team, no_start, [&](Tile tile) FD_INLINE_LAMBDA {
      const Tile head = head_of(tile, width);
      interleaved_sums(head, channels, width, table, sums, value);
      const R inverse_head_count = R(channels) / R(head.end - head.begin);
      for (int64_t c = 0; c < channels; ++c) pivot[c] = sums.a[c] * inverse_head_count;
      repeat_channels(pivot, channels, width);
      interleaved_sums(tile, channels, width, table, sums, deviation);
      const R inverse_count = R(channels) / R(tile.end - tile.begin);
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) finish(tile.slot + c, pivot[c], {sums.a[c], sums.b[c]}, inverse_count);
    });
  });
  partials.template merge<true>(threads, scale);
}

// Calls planar(tile, vectors) or interleaved(tile, table, spare rows) on every tile, with its coefficients.
template <class R, class Coefficients, class Planar, class Interleaved>
void visit_tiles(const Tiling<R>& tiling, int threads, const Coefficients& coefficients, Planar planar,
                 Interleaved interleaved) {
  constexpr int count = std::tuple_size_v<decltype(coefficients(0)(At{}, 0))>;
  threads = threads_for(threads, tiling.size(), kGrain);
  const Scratch<R> scratch(threads, count + 2, tiling.width);
  parallel(threads, [&](Team team) {
    const Table<R, count> table(scratch, team.rank);
    const auto fill_table = [&](int64_t sample) {
      const auto of_sample = coefficients(sample);
      for (int64_t c = 0; c < tiling.channels; c += kLanes<R>) {
        const auto values = of_sample(At{sample * tiling.channels + c}, c);
        for (int i = 0; i < count; ++i) simd::store(table.rows[i] + c, values[i]);
      }
      if (!tiling.channels_last) return;
      for (R* row : table.rows) repeat_channels(row, tiling.channels, tiling.width);
    };
    // Local copies stay in registers; anything behind a reference is read again after each store.
    if (tiling.channels_last) {
      const Pair<R*> spare{scratch.row(count, team.rank), scratch.row(count + 1, team.rank)};
      tiling.template for_each_tile<true>(
          team, fill_table, [=](Tile tile) FD_INLINE_LAMBDA { interleaved(tile, table, spare); });
    } else {
      tiling.template for_each_tile<false>(
          team, fill_table, [=](Tile tile) FD_INLINE_LAMBDA { planar(tile, table.of_channel(tile.channel)); });
    }
  });
}

// For each plane, the sums of a and of a * b, where formula gives {a, b}.
template <class R, class Coefficients, class Formula>
void plane_sums(Shape shape, Pair<R*> out, int threads, const Coefficients& coefficients, Formula formula) {
  const Tiling<R> tiling(shape);
  const Partials<R> partials(tiling, out);
  const Pair<R*> slots = partials.slots();
  visit_tiles(
      tiling, threads, coefficients,
      [=](Tile tile, const auto& vectors) FD_INLINE_LAMBDA {
        const Pair<R> sums = planar_sums<R>(tile, vectors, formula);
        slots.a[tile.slot] = sums.a, slots.b[tile.slot] = sums.b;
      },
      [=](Tile tile, auto table, Pair<R*> sums) FD_INLINE_LAMBDA {
        interleaved_sums(tile, tiling.channels, tiling.width, table, sums, formula);
        std::copy_n(sums.a, tiling.channels, slots.a + tile.slot);
        std::copy_n(sums.b, tiling.channels, slots.b + tile.slot);
      });
  partials.template merge<false>(threads);
}

// out = formula. `Points` says that planes are single values, which need no table. If the formula reads `out`, as
// `is_in_place` says, a tile's last vector must not overwrite the next tile.
template <bool Points, class T, class Coefficients, class Formula>
void map_planes(Shape shape, T* out, bool is_in_place, int threads, const Coefficients& coefficients,
                Formula formula) {
  using R = Real<T>;
  advise_huge_pages(out, shape.size() * sizeof(T));
  if constexpr (Points) {
    parallel_for(threads_for(threads, 4 * shape.size(), kGrain), shape.batch, [&](int64_t begin, int64_t end) {
      const int64_t channels = shape.channels;
      for (int64_t sample = begin; sample < end; ++sample) {
        const auto of_sample = coefficients(sample);
        const auto map = [&, formula](auto at, int64_t c) FD_INLINE_LAMBDA {
          at.store(out, formula(at, of_sample(at, c)));
        };
        for_each_vector<R>(sample, channels, (is_in_place ? sample + 1 : end) * channels, map);
      }
    });
  } else {
    const Tiling<R> tiling(shape);
    const auto clip = [=](Tile tile) FD_INLINE_LAMBDA {
      if (is_in_place) tile.limit = tile.end;
      return tile;
    };
    visit_tiles(
        tiling, threads, coefficients,
        [=](Tile tile, const auto& vectors) FD_INLINE_LAMBDA { planar_map(clip(tile), out, vectors, formula); },
        [=, width = tiling.width](Tile tile, auto table, Pair<R*>)
            FD_INLINE_LAMBDA { interleaved_map(clip(tile), width, table, out, formula); });
  }
}

}  // namespace fastdenoise::norm
