// A matrix product between each pixel of a coarse image and the 2x2 patch of a fine image that it covers.
// Going down is the adjoint of going up, so each gives the other's input gradient.
#include "conv/conv.h"
#include "conv/gemm.h"
#include "conv/scratch.h"
#include "conv/partitions.h"
#include "conv/slabs.h"

namespace fastdenoise::conv {
namespace {

constexpr int64_t kBlockPixels = 24, kSummedPixels = 64;

// A patch is two halves: the two neighboring pixels of its upper row, then those of its lower row.
struct Patches {
  int64_t width, fine_channels;

  int64_t half_size() const { return 2 * fine_channels; }

  // Calls visit(index, offset in the fine image) for one half of the patches of coarse pixels [begin, end).
  template <class Visit>
  FD_INLINE void each(int half, int64_t begin, int64_t end, Visit visit) const {
    int64_t column = begin % width, offset = (2 * (begin - column) + half * width + column) * half_size();
    for (int64_t index = 0; index < end - begin; ++index, offset += half_size()) {
      visit(index, offset);
      if (++column < width) continue;
      column = 0;
      offset += width * half_size();
    }
  }

  void gather(int half, int64_t begin, int64_t end, const float* fine, float* rows, int64_t row_stride) const {
    each(half, begin, end, [&](int64_t index, int64_t offset) {
      std::copy_n(fine + offset, half_size(), rows + index * row_stride);
    });
  }

  void prefetch(Prefetcher& prefetcher, int half, int64_t begin, int64_t end, const float* fine) const {
    each(half, begin, end, [&](int64_t, int64_t offset) { prefetcher.add(fine, offset, half_size()); });
  }
};

// target = source + addend, where `addend` may be null.
FD_INLINE void add_to(float* target, const float* source, const float* addend, int64_t count) {
  if (!addend) return void(std::copy_n(source, count, target));
  for (int64_t i = 0; i < count; ++i) target[i] = source[i] + addend[i];
}

// The weights between channels [tap][channel] on two sides, of which the fine one has four taps.
struct Side {
  int64_t taps, tap_stride, channels, channel_stride;

  int64_t size() const { return taps * channels; }
  int64_t offset(int64_t index) const { return index / channels * tap_stride + index % channels * channel_stride; }
};

// Fills packed[panel][from][kPanel].
void pack_weights(const float* weight, Side from, Side to, int64_t panel, float* packed) {
  int64_t offsets[kPanel];
  for (int i = 0; i < kPanel; ++i) offsets[i] = to.offset(std::min(panel * kPanel + i, to.size() - 1));
  packed += panel * from.size() * kPanel;
  for (int64_t tap = 0; tap < from.taps; ++tap) {
    for (int64_t channel = 0; channel < from.channels; ++channel, packed += kPanel) {
      const float* const source = weight + tap * from.tap_stride + channel * from.channel_stride;
      FD_UNROLL for (int i = 0; i < kPanel; ++i) packed[i] = source[offsets[i]];
    }
  }
}

// Multiplies each pixel's row of inputs by the weights, a block of pixels [begin, end) at a time.
// read(begin, end, buffer) returns the inputs, write(begin, end, results, row stride) takes the results, and
// prefetch(prefetcher, begin, end, next end) queues this block's outputs and the next block's inputs.
template <class Read, class Prefetch, class Write>
void map_pixels(int64_t pixels, const float* weight, Side from, Side to, int threads, Read read, Prefetch prefetch,
                Write write) {
  const int64_t depth = from.size(), result_row = padded(to.size()), panels = ceil_div(to.size(), kPanel);
  const int64_t packed_size = staggered(panels * depth * kPanel), results_size = staggered(kBlockPixels * result_row);
  const int64_t block_size = results_size + staggered(kBlockPixels * depth);
  threads = threads_for(threads, pixels * depth * result_row, kGrain);
  const Scratch scratch(packed_size + threads * block_size);
  float* const packed = scratch.data();
  Partitions partitions(pixels, threads);
  parallel_for(threads, panels, [&](int64_t begin, int64_t end) {
    for (int64_t panel = begin; panel < end; ++panel) pack_weights(weight, from, to, panel, packed);
  });
  parallel(threads, [&](Team team) {
    float* const results = packed + packed_size + team.rank * block_size;
    partitions.take(team.rank, kBlockPixels, [&](int64_t begin, int64_t end, int64_t next_end) {
      Prefetcher prefetcher;
      prefetch(prefetcher, begin, end, next_end);
      const Product product{.rows = end - begin, .depth = depth, .vectors = result_row / kLanes,
                            .left_row_stride = depth, .left_depth_stride = 1, .right_depth_stride = kPanel,
                            .right_panel_stride = depth * kPanel, .result_row_stride = result_row,
                            .accumulate = false, .prefetcher = prefetcher};
      prefetcher.pace(product.steps());
      multiply(product, read(begin, end, results + results_size), packed, results);
      write(begin, end, results, result_row);
    });
  });
}

}  // namespace

void downsample(const ResamplingArguments& arguments) {
  const ResamplingShape shape = arguments.shape;
  const float *fine = arguments.input, *bias = arguments.addend;
  float* coarse = arguments.output;
  const Patches patches{shape.width, shape.fine_channels};
  const int64_t half_size = patches.half_size();
  advise_huge_pages(coarse, shape.pixel_count * shape.coarse_channels * sizeof(float));
  map_pixels(
      shape.pixel_count, arguments.weight, {4, shape.tap_stride, shape.fine_channels, shape.fine_stride},
      {1, 0, shape.coarse_channels, shape.coarse_stride}, arguments.thread_count,
      [&](int64_t begin, int64_t end, float* rows) {
        for (int half : {0, 1}) patches.gather(half, begin, end, fine, rows + half * half_size, 2 * half_size);
        return rows;
      },
      [&](Prefetcher& prefetcher, int64_t begin, int64_t end, int64_t next_end) {
        prefetcher.add(coarse, begin * shape.coarse_channels, (end - begin) * shape.coarse_channels);
        for (int half : {0, 1}) patches.prefetch(prefetcher, half, end, next_end, fine);
      },
      [&](int64_t begin, int64_t end, const float* results, int64_t row_stride) {
        for (int64_t pixel = begin; pixel < end; ++pixel, results += row_stride) {
          add_to(coarse + pixel * shape.coarse_channels, results, bias, shape.coarse_channels);
        }
      });
}

void upsample(const ResamplingArguments& arguments) {
  const ResamplingShape shape = arguments.shape;
  const float *coarse = arguments.input, *skip = arguments.addend;
  float* fine = arguments.output;
  const Patches patches{shape.width, shape.fine_channels};
  const int64_t half_size = patches.half_size();
  advise_huge_pages(fine, shape.pixel_count * 4 * shape.fine_channels * sizeof(float));
  map_pixels(
      shape.pixel_count, arguments.weight, {1, 0, shape.coarse_channels, shape.coarse_stride},
      {4, shape.tap_stride, shape.fine_channels, shape.fine_stride}, arguments.thread_count,
      [&](int64_t begin, int64_t, float*) { return coarse + begin * shape.coarse_channels; },
      [&](Prefetcher& prefetcher, int64_t begin, int64_t end, int64_t next_end) {
        for (const float* images : {skip, static_cast<const float*>(fine)}) {
          for (int half : {0, 1}) patches.prefetch(prefetcher, half, begin, end, images);
        }
        prefetcher.add(coarse, end * shape.coarse_channels, (next_end - end) * shape.coarse_channels);
      },
      [&](int64_t begin, int64_t end, const float* results, int64_t row_stride) {
        for (int half : {0, 1}) {
          patches.each(half, begin, end, [&](int64_t index, int64_t offset) {
            add_to(fine + offset, results + index * row_stride + half * half_size, skip ? skip + offset : nullptr,
                   half_size);
          });
        }
      });
}

void compute_resampling_gradients(const ResamplingGradientArguments& arguments) {
  const ResamplingShape shape = arguments.shape;
  int threads = arguments.thread_count;
  const Patches patches{shape.width, shape.fine_channels};
  // A slab's sums: [half][arguments.coarse channel][half of a patch], then the bias's.
  const int64_t row = staggered(patches.half_size()), half_size = shape.coarse_channels * row;
  const int64_t block_size = kSummedPixels * row;
  const Slabs slabs(shape.pixel_count, std::max(shape.coarse_channels, shape.fine_channels),
                    2 * half_size + staggered(shape.coarse_channels));
  threads = threads_for(threads, shape.pixel_count * 2 * half_size, kGrain);
  const Scratch scratch(slabs.size() + slabs.busy_threads(threads) * block_size);
  float* const sums = scratch.data();

  slabs.sum(threads, sums, [&](int rank, int half, int64_t first, int64_t last, float* slab) {
    float* const rows = sums + slabs.size() + rank * block_size;
    float* const bias_sums = arguments.grad_bias && half == 0 ? slab + 2 * half_size : nullptr;
    if (bias_sums) std::fill_n(bias_sums, shape.coarse_channels, 0.f);
    std::fill_n(rows, block_size, 0.f);  // for the padding
    for (int64_t begin = first; begin < last; begin += kSummedPixels) {
      const int64_t end = std::min(last, begin + kSummedPixels), next_end = std::min(last, end + kSummedPixels);
      patches.gather(half, begin, end, arguments.fine, rows, row);
      Prefetcher prefetcher;
      patches.prefetch(prefetcher, half, end, next_end, arguments.fine);
      prefetcher.add(arguments.coarse, end * shape.coarse_channels, (next_end - end) * shape.coarse_channels);
      const Product product{.rows = shape.coarse_channels,
                            .depth = end - begin,
                            .vectors = vectors_in(patches.half_size()),
                            .left_row_stride = 1,
                            .left_depth_stride = shape.coarse_channels,
                            .right_depth_stride = row,
                            .right_panel_stride = kPanel,
                            .result_row_stride = row,
                            .accumulate = begin > first,
                            .prefetcher = prefetcher};
      prefetcher.pace(product.steps());
      multiply(product, arguments.coarse + begin * shape.coarse_channels, rows, slab + half * half_size);
      for (int64_t pixel = begin; bias_sums && pixel < end; ++pixel) {
        add_to(bias_sums, bias_sums, arguments.coarse + pixel * shape.coarse_channels, shape.coarse_channels);
      }
    }
  });
  parallel(threads, [&](Team team) {
    for (int64_t channel = team.begin(shape.coarse_channels); channel < team.end(shape.coarse_channels); ++channel) {
      for (int tap = 0; tap < 4; ++tap) {
        float* const source = sums + tap / 2 * half_size + channel * row + tap % 2 * shape.fine_channels;
        float* const target = arguments.grad_weight + channel * shape.coarse_stride + tap * shape.tap_stride;
        slabs.combine(source, shape.fine_channels);
        for (int64_t i = 0; i < shape.fine_channels; ++i) target[i * shape.fine_stride] = source[i];
      }
    }
  });

  if (!arguments.grad_bias) return;
  slabs.combine(sums + 2 * half_size, shape.coarse_channels);
  std::copy_n(sums + 2 * half_size, shape.coarse_channels, arguments.grad_bias);
}

}  // namespace fastdenoise::conv
