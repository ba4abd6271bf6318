// How the patch kernels iterate: over bands of lines that lie under the same patches.
#pragma once

#include <limits>

#include "common/parallel.h"
#include "ohem/axis.h"
#include "ohem/lines.h"
#include "ohem/pointwise.h"
#include "ohem/rank.h"

namespace fastdenoise::ohem {

inline constexpr int64_t kLinesPerBand = 256;  // bounds rounding error, and shares a huge patch between threads
inline constexpr int64_t kLinesAhead = 4;
inline constexpr int64_t kElementsPerThread = 1 << 15;

// `divide`, without its latency for the one slice of a 2-D image.
inline Division divide_by_depth(int64_t dividend, int64_t divisor) {
  return divisor == 1 ? Division{dividend, 0} : divide(dividend, divisor);
}

// One partition of the lines in one depth cell and one vertical cell of one image.
struct Band {
  int64_t image, front, thickness, top, height, first_line, lines;

  // Calls visit(line) on each line, and look_ahead(line) some lines before that.
  template <class LookAhead, class Visit>
  FD_INLINE void for_each_line(LookAhead&& look_ahead, Visit&& visit) const {
    const Division start = divide(first_line, height);
    const Division sheet = divide_by_depth(start.quotient, thickness);
    Line line{image, sheet.quotient, front + sheet.remainder, top + start.remainder}, ahead = line;
    for (int64_t i = -kLinesAhead; i < lines; ++i) {
      if (i + kLinesAhead < lines) look_ahead(ahead), advance(ahead);
      if (i >= 0) visit(line), advance(line);
    }
  }

  FD_INLINE void advance(Line& line) const {
    if (++line.row < top + height) return;
    line.row = top;
    if (++line.slice == front + thickness) line.slice = front, ++line.plane;
  }
};

struct Bands {
  const PatchProblem& operands;
  std::array<int64_t, 5> shape;
  int64_t inner, planes;
  Axis depth, vertical, horizontal;
  int64_t bands_per_cell;

  explicit Bands(const PatchProblem& operands)
      : operands(operands),
        shape{operands.image_count, operands.channel_count, operands.depth.size, operands.vertical.size,
              operands.horizontal.size},
        inner(operands.is_channels_last ? operands.channel_count : 1),
        planes(operands.channel_count / inner),
        depth(operands.depth),
        vertical(operands.vertical),
        horizontal(operands.horizontal, inner),
        bands_per_cell(ceil_div(planes * depth.stride * vertical.stride, kLinesPerBand)) {}

  int64_t elements() const { return shape[0] * shape[1] * shape[2] * shape[3] * shape[4]; }
  int64_t band_count() const { return shape[0] * depth.cells() * vertical.cells() * bands_per_cell; }
  int limit_threads(int threads) const { return threads_for(threads, elements(), kElementsPerThread); }

  // In a dense tensor.
  int64_t offset_of(Line line) const {
    return (((line.image * planes + line.plane) * depth.size + line.slice) * vertical.size + line.row) *
           horizontal.size;
  }

  Band get_band(int64_t index) const {
    const auto [cell_index, band_in_cell] = divide(index, bands_per_cell);
    const auto [layer_index, cell] = divide(cell_index, vertical.cells());
    const auto [image, layer] = divide_by_depth(layer_index, depth.cells());
    const int64_t front = depth.cell_begin(layer), thickness = depth.cell_begin(layer + 1) - front;
    const int64_t top = vertical.cell_begin(cell), height = vertical.cell_begin(cell + 1) - top;
    const int64_t first_line = band_in_cell * kLinesPerBand;
    const int64_t lines = std::clamp<int64_t>(planes * thickness * height - first_line, 0, kLinesPerBand);
    return {image, front, thickness, top, height, first_line, lines};
  }

  // Calls body(Pointwise, factor) with the accumulation type and the loss resolved. Results are multiplied by the
  // factor, which is NaN for a negative parameter: in a tensor, Python cannot validate it.
  template <class Body>
  void dispatch(Body&& body) const {
    dispatch_real(operands.input.dtype, [&]<class R>() {
      const R* tensor = static_cast<const R*>(operands.tensor_parameter);
      const R parameter = tensor ? *tensor : R(operands.parameter);
      const R factor = parameter >= 0 ? 1 : std::numeric_limits<R>::quiet_NaN();
      dispatch_loss(operands.loss, parameter, [&](auto formula) { body(formula, factor); });
    });
  }
};

struct NoWeight {};

// One thread's readers, and the stretch of each line that they are on.
template <class R>
struct BandReader {
  LineReader<R> input, target, mask;
  int64_t begin = 0;
  int length = 0;

  explicit BandReader(const Bands& bands)
      : input(bands.operands.input, bands.shape, bands.inner),
        target(bands.operands.target, bands.shape, bands.inner),
        mask(bands.operands.mask, bands.shape, bands.inner) {}

  template <class Visit>
  FD_INLINE void for_each_stretch(const Axis& axis, Visit&& visit) {
    for (begin = 0; begin < axis.size; begin += kStretch) {
      length = int(std::min<int64_t>(kStretch, axis.size - begin));
      for (auto* reader : {&input, &target, &mask}) reader->seek(begin, length);
      visit();
    }
  }

  // Calls visit(position, prediction, target, weight) on the given vectors of a line. A negative weight becomes NaN.
  template <class Visit>
  FD_INLINE void for_each_vector(Line line, std::span<const int> vectors, Visit&& visit) {
    const R *x = input.read(line, vectors), *y = target.read(line, vectors);
    if (mask) {
      const R* weights = mask.read(line, vectors);
      const auto nan = simd::broadcast(std::numeric_limits<R>::quiet_NaN());
      for (int at : vectors) {
        const auto weight = simd::load(weights + at);
        visit(at, simd::load(x + at), simd::load(y + at), weight < 0 ? nan : weight);
      }
    } else {
      for (int at : vectors) visit(at, simd::load(x + at), simd::load(y + at), NoWeight{});
    }
  }
};

template <class V>
FD_INLINE V zero_unless(simd::Mask<simd::Element<V>> condition, V value) {
  return V(condition & decltype(condition)(value));
}

template <class V>
FD_INLINE V apply_weight(NoWeight, V value) {
  return value;
}
// A weight of 0 also hides NaN.
template <class V>
FD_INLINE V apply_weight(V weight, V value) {
  return zero_unless(weight != 0, weight * value);
}

}  // namespace fastdenoise::ohem
