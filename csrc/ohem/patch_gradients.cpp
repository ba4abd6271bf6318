// The gradient of the patch losses: each value's slope, times the summed scales of the patches over it.
#include <vector>

#include "ohem/bands.h"

namespace fastdenoise::ohem {
namespace {

template <class R>
struct Upstream {
  PatchGrid grad, counts, kept;
  R factor;  // with `kept`, the whole gradient of a kept patch
};

// The summed scales of one band's horizontal cells. A patch's scale is the gradient of each of its valid values' loss.
template <class R>
class CellScales {
 public:
  CellScales(const Axis& axis, const Upstream<R>& upstream)
      : axis_(axis),
        upstream_(upstream),
        row_size_(axis.count + axis.whole_strides + kLanes),
        storage_(5 * row_size_) {}

  // Sums the rows of patches that cover the band.
  __attribute__((noinline)) void compute(const Bands& bands, const Band& band) {
    const int64_t count = axis_.count, whole_strides = axis_.whole_strides;
    R *patches = get_row(kPatches), *weights = get_row(kWeights), *counts = get_row(kCounts);
    const R factor = upstream_.factor;
    const bool has_selection = upstream_.kept.data;
    std::fill_n(patches, count, R(0));
    const auto add_patch_row = [&](int64_t layer, int64_t row) FD_INLINE_LAMBDA {
      const PatchGrid &grad = upstream_.grad, &sums = upstream_.counts, &selection = upstream_.kept;
      gather(counts, sums.get_row<R>(band.image, layer, row), sums.get_column_stride(), count);
      if (has_selection) {
        const uint8_t* kept = selection.get_row<uint8_t>(band.image, layer, row);
        for (int64_t i = 0, step = selection.get_column_stride(); i < count; ++i) weights[i] = R(kept[i * step] & 1);
      } else {
        gather(weights, grad.get_row<R>(band.image, layer, row), grad.get_column_stride(), count);
      }
      for (int64_t i = 0; i < count; i += kLanes) {
        const auto weight = simd::load(weights + i), value_count = simd::load(counts + i);
        const auto scale = zero_unless((has_selection ? weight : value_count) != 0, factor * weight / value_count);
        simd::store(patches + i, simd::load(patches + i) + scale);
      }
    };
    const int64_t first_row = bands.vertical.first_over(band.top), last_row = bands.vertical.last_over(band.top);
    for (int64_t layer = bands.depth.first_over(band.front); layer <= bands.depth.last_over(band.front); ++layer) {
      for (int64_t row = first_row; row <= last_row; ++row) add_patch_row(layer, row);
    }
    // A stride lies under `whole_strides` patches, and its first `remainder` elements under one more.
    R *tails = get_row(kTails), *heads = get_row(kHeads);
    std::copy_n(patches, count, tails);
    std::fill_n(tails + count, whole_strides, R(0));
    for (int64_t shift = 1; shift < whole_strides; ++shift) add_row(tails + shift, patches, count);
    if (!axis_.remainder) return;
    std::copy_n(tails, count + whole_strides, heads);
    add_row(heads + whole_strides, patches, count);
  }

  // Writes the scale of each element in [begin, begin + length), and one vector of zeros.
  __attribute__((noinline)) void expand(int64_t begin, int length, R* scales) {
    const R *tails = get_row(kTails), *heads = get_row(kHeads);
    const int64_t stride = axis_.stride, remainder = axis_.remainder;
    const auto fill = [=](int64_t from, int64_t to, R value) FD_INLINE_LAMBDA {
      to = std::min<int64_t>(to, length);
      for (from = std::max<int64_t>(from, 0); from < to; from += kLanes)
        simd::store(scales + from, simd::broadcast(value));
    };
    int64_t index = divide(begin, stride).quotient;
    for (int64_t start = index * stride - begin; start < length; start += stride, ++index) {
      if (remainder) fill(start, start + remainder, heads[index]);
      fill(start + remainder, start + stride, tails[index]);
    }
    simd::store(scales + length, simd::Vec<R>{});
  }

 private:
  static constexpr int kLanes = simd::kLanes<R>;
  enum Row { kPatches, kWeights, kCounts, kTails, kHeads };

  R* get_row(Row row) { return storage_.data() + row * row_size_; }

  static FD_INLINE void add_row(R* __restrict target, const R* __restrict source, int64_t count) {
    for (int64_t i = 0; i < count; ++i) target[i] += source[i];
  }

  const Axis& axis_;
  const Upstream<R>& upstream_;
  int64_t row_size_;
  std::vector<R> storage_;
};

template <class R, class Formula>
void write_bands(const Bands& bands, Formula formula, int64_t first, int64_t last, Upstream<R> upstream,
                 void* grad_input, void* grad_target) {
  constexpr int lanes = simd::kLanes<R>;
  BandReader<R> reader(bands);
  CellScales<R> cell_scales(bands.horizontal, upstream);
  alignas(64) R scales[kStretch + lanes], gradients[kStretch];
  int positions[kStretch / lanes];
  LineWriter<R> writers[] = {{grad_input, bands.operands.input.dtype, bands.elements(), 1},
                             {grad_target, bands.operands.target.dtype, bands.elements(), -1}};

  // Backwards, because what the forward pass read last is the likeliest to be in cache.
  for (int64_t index = last - 1; index >= first; --index) {
    const Band band = bands.get_band(index);
    if (band.lines == 0) continue;
    cell_scales.compute(bands, band);
    reader.for_each_stretch(bands.horizontal, [&]() FD_INLINE_LAMBDA {
      const int length = reader.length;
      for (auto& writer : writers) writer.clear(length);
      cell_scales.expand(reader.begin, length, scales);
      // Only vectors under a kept patch are read. The other gradients stay zero from line to line.
      size_t active = 0;
      for (int at = 0; at < length; at += lanes) {
        positions[active] = at;
        active += simd::sum(simd::load(scales + at) != 0) != 0;
      }
      // The processor cannot foresee such scattered reads.
      const auto prefetch = [&](Line line) FD_INLINE_LAMBDA {
        reader.input.prefetch(line, {positions, active});
        reader.target.prefetch(line, {positions, active});
        for (auto& writer : writers) writer.prefetch(bands.offset_of(line) + reader.begin);
      };
      band.for_each_line(prefetch, [&](Line line) FD_INLINE_LAMBDA {
        if (active) {
          reader.for_each_vector(line, {positions, active}, [&](int at, auto x, auto y, auto weight) FD_INLINE_LAMBDA {
            const auto scale = simd::load(scales + at);
            simd::store(gradients + at, apply_weight(weight, zero_unless(scale != 0, scale * formula.slope(x, y))));
          });
        }
        for (auto& writer : writers) writer.write(bands.offset_of(line) + reader.begin, gradients, {positions, active});
      });
    });
  }
}

void advise_gradient(void* gradient, Dtype dtype, int64_t elements) {
  if (!gradient) return;
  dispatch_dtype(dtype, [&]<class T>() { advise_huge_pages(gradient, elements * sizeof(T)); });
}

}  // namespace

void compute_patch_gradients(const PatchGradientArguments& arguments) {
  const Bands bands(arguments.problem);
  advise_gradient(arguments.grad_input, bands.operands.input.dtype, bands.elements());
  advise_gradient(arguments.grad_target, bands.operands.target.dtype, bands.elements());
  bands.dispatch([&]<class R>(auto formula, R factor) {
    Upstream<R> upstream{arguments.grad_output, arguments.counts, arguments.kept, factor};
    if (arguments.kept.data) {
      upstream.factor *= *static_cast<const R*>(upstream.grad.data) / *static_cast<const R*>(arguments.kept_count);
    }
    parallel_for(bands.limit_threads(arguments.thread_count), bands.band_count(), [&](int64_t first, int64_t last) {
      write_bands(bands, formula, first, last, upstream, arguments.grad_input, arguments.grad_target);
    });
  });
}

}  // namespace fastdenoise::ohem
