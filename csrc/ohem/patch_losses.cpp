// The loss of each patch: sums down the columns of each band, across each patch's columns, then over its bands.
#include <vector>

#include "ohem/bands.h"

namespace fastdenoise::ohem {
namespace {

constexpr int kMaxNarrowWidth = 64;  // elements; the sums of narrow patches are taken a vector of patches at a time
constexpr int kColumnBlock = 256;

// One value for each element of a stretch, with zeros on both sides, so that a narrow patch needs no clipping.
template <class R>
class ColumnSums {
 public:
  ColumnSums() { std::fill_n(padded_, kMaxNarrowWidth, R(0)); }

  void clear(int length) { std::fill_n(padded_ + kMaxNarrowWidth, length + kLanes, R(0)); }

  FD_INLINE void add(int position, simd::Vec<R> value) {
    R* target = padded_ + kMaxNarrowWidth + position;
    simd::store(target, simd::load(target) + value);
  }

  // Adds to totals[patch column] the part of the stretch [begin, begin + length) that each patch covers.
  __attribute__((noinline)) void add_to_patches(const Axis& axis, int64_t begin, int length, double* totals) {
    R* values = padded_ + kMaxNarrowWidth;
    const int64_t first = axis.first_over(begin), end = axis.last_over(begin + length - 1) + 1;
    if (axis.patch > kMaxNarrowWidth || end - first < kLanes / 2) {
      for (int64_t column = first; column < end; ++column) {
        const int from = int(std::max<int64_t>(axis.begin(column) - begin, 0));
        totals[column] +=
            simd::sum(fold(values + from, int(std::min<int64_t>(axis.end(column) - begin, length)) - from));
      }
      return;
    }
    std::fill_n(values + length, kMaxNarrowWidth, R(0));
    const int width = int(axis.patch), stride = int(axis.stride);
    for (int64_t column = first; column < end; column += kLanes) {
      const R* start = values + (axis.begin(column) - begin);
      const int count = int(std::min<int64_t>(kLanes, end - column));
      const auto sums = simd::sum_each<R>(
          [&](int lane) FD_INLINE_LAMBDA { return fold(start + std::min(lane, count - 1) * stride, width); });
      if (count == kLanes) {
#pragma omp simd
        for (int lane = 0; lane < kLanes; ++lane) totals[column + lane] += sums[lane];
      } else {
        for (int lane = 0; lane < count; ++lane) totals[column + lane] += sums[lane];
      }
    }
  }

 private:
  static constexpr int kLanes = simd::kLanes<R>;

  // A vector whose sum is that of `count` values. Reads up to one vector past them.
  static FD_INLINE simd::Vec<R> fold(const R* values, int count) {
    const int tail = (count - 1) & -kLanes;
    auto total = simd::first_lanes<R>(count - tail) ? simd::load(values + tail) : simd::Vec<R>{};
    for (int position = 0; position < tail; position += kLanes) total += simd::load(values + position);
    return total;
  }

  alignas(64) R padded_[kStretch + 2 * kMaxNarrowWidth + kLanes];
};

// By (band, patch column). Without a mask the counts follow from the shape, and are not stored.
struct Totals {
  std::vector<double> losses, counts;
};

template <class R, class Formula>
void sum_bands(const Bands& bands, Formula formula, int64_t first, int64_t last, Totals& totals) {
  constexpr int lanes = simd::kLanes<R>;
  BandReader<R> reader(bands);
  ColumnSums<R> losses, counts;
  int positions[kStretch / lanes];
  for (int i = 0; i < kStretch / lanes; ++i) positions[i] = i * lanes;

  const auto add_vector = [&](int position, auto x, auto y, auto weight) FD_INLINE_LAMBDA {
    losses.add(position, apply_weight(weight, formula.value(x, y)));
    if constexpr (!std::is_same_v<decltype(weight), NoWeight>) counts.add(position, weight);
  };
  for (int64_t index = first; index < last; ++index) {
    const Band band = bands.get_band(index);
    if (band.lines == 0) continue;
    reader.for_each_stretch(bands.horizontal, [&]() FD_INLINE_LAMBDA {
      const std::span<const int> vectors(positions, ceil_div(reader.length, lanes));
      losses.clear(reader.length);
      if (reader.mask) counts.clear(reader.length);
      // Prefetching lines measured slower here.
      band.for_each_line([](Line) {},
                         [&](Line line) FD_INLINE_LAMBDA { reader.for_each_vector(line, vectors, add_vector); });
      const int64_t row = index * bands.horizontal.count;
      losses.add_to_patches(bands.horizontal, reader.begin, reader.length, &totals.losses[row]);
      if (reader.mask) counts.add_to_patches(bands.horizontal, reader.begin, reader.length, &totals.counts[row]);
    });
  }
}

// `layer_count` runs of `row_count` rows.
struct Rows {
  int64_t layer_count, layer_stride, row_count, row_stride;
};

void sum_rows(double* __restrict sums, const double* values, Rows rows, int length) {
  for (int i = 0; i < length; ++i) sums[i] = values[i] + (rows.row_count > 1 ? values[rows.row_stride + i] : 0);
  for (int64_t layer = 0; layer < rows.layer_count; ++layer) {
    for (int64_t row = layer ? 0 : 2; row < rows.row_count; ++row) {
      for (int i = 0; i < length; ++i) sums[i] += values[layer * rows.layer_stride + row * rows.row_stride + i];
    }
  }
}

template <class R>
void average_patches(const Bands& bands, int64_t first_row, int64_t last_row, const Totals& totals, R factor,
                     const PatchLossArguments& arguments) {
  const Axis &depth = bands.depth, &vertical = bands.vertical, &horizontal = bands.horizontal;
  const int64_t columns = horizontal.count, cell_stride = bands.bands_per_cell * columns;
  const Rows rows{depth.cells_per_patch(), vertical.cells() * cell_stride,
                  vertical.cells_per_patch() * bands.bands_per_cell, columns};
  alignas(64) double loss_sums[kColumnBlock], count_sums[kColumnBlock];
  alignas(64) R losses[kColumnBlock], counts[kColumnBlock], scores[kColumnBlock];
  for (int64_t index = first_row; index < last_row; ++index) {
    const Division division = divide(index, vertical.count);
    const Division volume = divide_by_depth(division.quotient, depth.count);
    const int64_t image = volume.quotient, layer = volume.remainder, row = division.remainder;
    const int64_t top = (image * depth.cells() + layer * depth.cells_per_stride()) * rows.layer_stride +
                        row * vertical.cells_per_stride() * cell_stride;
    for (int64_t column = 0; column < columns; column += kColumnBlock) {
      const int length = int(std::min<int64_t>(kColumnBlock, columns - column));
      sum_rows(loss_sums, &totals.losses[top + column], rows, length);
      if (totals.counts.empty()) {
        const double line_count = double(bands.planes * depth.get_length(layer) * vertical.get_length(row));
        const int64_t last = column + length - 1;  // only a row's last patch can be clipped
        std::fill_n(count_sums, length, line_count * horizontal.patch);
        count_sums[length - 1] = line_count * horizontal.get_length(last);
      } else {
        sum_rows(count_sums, &totals.counts[top + column], rows, length);
      }
      // Two loops, because the compiler does not vectorize a conditional division. A count of 0 gives NaN in the first.
      for (int i = 0; i < length; ++i)
        counts[i] = R(count_sums[i]), losses[i] = R(loss_sums[i] / count_sums[i]) * factor;
      for (int i = 0; i < length; ++i) losses[i] = counts[i] != 0 ? losses[i] : 0;
      const auto write = [&](const PatchGrid& grid, const R* values) FD_INLINE_LAMBDA {
        const int64_t step = grid.get_column_stride();
        if (grid.data) scatter(grid.get_row<R>(image, layer, row) + column * step, step, values, length);
      };
      write(arguments.losses, losses), write(arguments.counts, counts), write(arguments.validity, counts);
      if (!arguments.scores.data) continue;
      const int64_t step = arguments.score_offset.get_column_stride();
      gather(scores, arguments.score_offset.get_row<R>(image, layer, row) + column * step, step, length);
      for (int i = 0; i < length; ++i) scores[i] = losses[i] - scores[i];
      write(arguments.scores, scores);
    }
  }
}

}  // namespace

void compute_patch_losses(const PatchLossArguments& arguments) {
  const Bands bands(arguments.problem);
  const int threads = bands.limit_threads(arguments.thread_count);
  const int64_t band_count = bands.band_count(), size = band_count * bands.horizontal.count;
  const int64_t row_count = bands.shape[0] * bands.depth.count * bands.vertical.count;
  Totals totals{std::vector<double>(size), std::vector<double>(arguments.problem.mask.data ? size : 0)};
  bands.dispatch([&]<class R>(auto formula, R factor) {
    parallel_for(threads, band_count,
                 [&](int64_t first, int64_t last) { sum_bands<R>(bands, formula, first, last, totals); });
    parallel_for(threads_for(threads, 8 * size, kElementsPerThread), row_count,
                 [&](int64_t first, int64_t last) { average_patches(bands, first, last, totals, factor, arguments); });
  });
}

}  // namespace fastdenoise::ohem
