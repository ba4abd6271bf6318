// At each of the 36 points, the weights' gradient is a sum over tiles of the output's gradient times the input.
#include "conv/conv.h"
#include "conv/gemm.h"
#include "conv/scratch.h"
#include "conv/slabs.h"
#include "conv/tiles.h"

namespace fastdenoise::conv {
namespace {

constexpr int kHalfRows = kSpan / 2, kHalfPoints = kPoints / 2;
constexpr int64_t kBlockTiles = 48;

struct Problem {
  Grid grid;
  Source input, grad;

  int64_t in_row() const { return padded(input.channels); }
  int64_t grad_row() const { return padded(grad.channels); }

  // A thread's memory: [point][tile][channel] of the input, then of the gradient.
  int64_t in_slot() const { return staggered(kBlockTiles * in_row()); }
  int64_t grad_slot() const { return staggered(kBlockTiles * grad_row()); }
  int64_t block_size() const { return kHalfPoints * (in_slot() + grad_slot()); }

  // A slab's sums: [point][out channel][in channel], then the bias's [vector][lane].
  int64_t point_stride() const { return staggered(grad.channels * in_row()); }
  int64_t bias_offset() const { return kPoints * point_stride(); }
  int64_t slab_size() const { return bias_offset() + staggered(grad_row()); }
};

// The first half also adds the gradient to `bias_sums`.
template <int Half>
void tile_to_points(const Problem& problem, Tile tile, float* in_points, float* grad_points, float* bias_sums) {
  const int64_t in_slot = problem.in_slot(), grad_slot = problem.grad_slot();
  const auto transform_input = [&](int64_t, int64_t channel, auto read) FD_INLINE_LAMBDA {
    transform_square<InputToPoints, Half * kHalfRows, kHalfRows>(read, StridedWriter{in_points + channel, in_slot});
  };
  const auto transform_gradient = [&](int64_t vector, int64_t channel, auto read) FD_INLINE_LAMBDA {
    Floats sums[kTile] = {};
    const auto read_and_sum = [&](int pixel) FD_INLINE_LAMBDA {
      const Floats value = read(pixel);
      sums[pixel / kTile] += value;
      return value;
    };
    transform_square<OutputToPoints, Half * kHalfRows, kHalfRows>(read_and_sum,
                                                                  StridedWriter{grad_points + channel, grad_slot});
    if constexpr (Half == 0) {
      float* const total = bias_sums + vector * kLanes;
      simd::store(total, simd::load(total) + ((sums[0] + sums[1]) + (sums[2] + sums[3])));
    }
  };
  read_window<kSpan, false>(problem.grid, tile, problem.input, transform_input);
  read_window<kTile, true>(problem.grid, tile, problem.grad, transform_gradient);
}

void sum_half(const Problem& problem, int half, int64_t begin, int64_t end, float* memory, float* slab) {
  const int64_t in_row = problem.in_row(), grad_row = problem.grad_row();
  float* const grad_points = memory + kHalfPoints * problem.in_slot();
  float* const bias_sums = slab + problem.bias_offset();
  if (half == 0) std::fill_n(bias_sums, grad_row, 0.f);
  // The padding is multiplied too, and stale subnormal numbers there would be slow.
  if (in_row != problem.input.channels) std::fill(memory, grad_points, 0.f);
  const auto to_points = half == 0 ? tile_to_points<0> : tile_to_points<1>;
  Tile tile = problem.grid.tile(begin);
  for (int64_t first = begin, count; first < end; first += count) {
    count = ceil_div(end - first, ceil_div(end - first, kBlockTiles));
    for (int64_t i = 0; i < count; ++i, problem.grid.advance(tile)) {
      to_points(problem, tile, memory + i * in_row, grad_points + i * grad_row, bias_sums);
    }
    Prefetcher prefetcher;
    const Product product{.rows = problem.grad.channels, .depth = count, .vectors = in_row / kLanes,
                          .left_row_stride = 1, .left_depth_stride = grad_row, .right_depth_stride = in_row,
                          .right_panel_stride = kPanel, .result_row_stride = in_row, .accumulate = first > begin,
                          .prefetcher = prefetcher};
    const int64_t next = first + count, next_end = std::min(end, next + count);
    const Source &input = problem.input, &grad = problem.grad;
    prefetch_windows<kSpan>(prefetcher, problem.grid, next, next_end, input.channels, {input.images});
    prefetch_windows<kTile>(prefetcher, problem.grid, next, next_end, grad.channels, {grad.images, grad.gate});
    prefetcher.pace(kHalfPoints * product.steps());
    for (int point = 0; point < kHalfPoints; ++point) {
      multiply(product, grad_points + point * problem.grad_slot(), memory + point * problem.in_slot(),
               slab + (half * kHalfPoints + point) * problem.point_stride());
    }
  }
}

// Writes one output channel's gradient.
void points_to_taps(const float* points, int64_t point_stride, int64_t channels, float* taps, int64_t in_stride,
                    int64_t tap_stride) {
  const int lanes = std::min<int64_t>(kLanes, channels);
  for (int64_t vector = 0; vector < vectors_in(channels); ++vector) {
    const int64_t channel = first_channel(vector, channels);
    Floats values[kTaps];
    transform_square<PointsToTaps>(
        [&](int point) FD_INLINE_LAMBDA { return simd::load(points + point * point_stride + channel); },
        [&](int tap, Floats value) FD_INLINE_LAMBDA { values[tap] = value; });
    if (in_stride == 1 && lanes == kLanes) {
      for (int tap = 0; tap < kTaps; ++tap) simd::store(taps + tap * tap_stride + channel, values[tap]);
    } else {
      for (int lane = 0; lane < lanes; ++lane) {
        for (int tap = 0; tap < kTaps; ++tap) taps[tap * tap_stride + (channel + lane) * in_stride] = values[tap][lane];
      }
    }
  }
}

}  // namespace

void compute_parameter_gradients(const ParameterGradientArguments& arguments) {
  const ConvolutionShape& shape = arguments.shape;
  int threads = arguments.thread_count;
  Problem problem{{shape.batch_size, shape.height, shape.width},
                  {arguments.input, nullptr, shape.in_channels},
                  {arguments.grad_output, arguments.gate, shape.out_channels}};
  const int64_t tiles = problem.grid.tiles(), widest = padded(std::max(shape.in_channels, shape.out_channels));
  const int64_t point_stride = problem.point_stride(), in_row = problem.in_row();
  const Slabs slabs(tiles, widest, problem.slab_size());
  threads = threads_for(threads, tiles * kPoints * shape.out_channels * in_row, kGrain);

  const Scratch scratch(staggered(widest) + slabs.size() + slabs.busy_threads(threads) * problem.block_size());
  float* const zeros = scratch.data();
  float* const sums = zeros + staggered(widest);
  std::fill_n(zeros, widest, 0.f);
  problem.input.zeros = problem.grad.zeros = zeros;

  slabs.sum(threads, sums, [&](int rank, int half, int64_t begin, int64_t end, float* slab) {
    sum_half(problem, half, begin, end, sums + slabs.size() + rank * problem.block_size(), slab);
  });
  parallel(threads, [&](Team team) {
    const int64_t begin = team.begin(shape.out_channels), end = team.end(shape.out_channels);
    for (int point = 0; point < kPoints; ++point) {
      slabs.combine(sums + point * point_stride + begin * in_row, (end - begin) * in_row);
    }
    for (int64_t out = begin; out < end; ++out) {
      points_to_taps(sums + out * in_row, point_stride, shape.in_channels,
                     arguments.grad_weight + out * shape.out_stride, shape.in_stride, shape.tap_stride);
    }
  });

  if (!arguments.grad_bias) return;
  float* const bias_sums = sums + problem.bias_offset();
  slabs.combine(bias_sums, problem.grad_row());
  for (int64_t vector = 0; vector < vectors_in(shape.out_channels); ++vector) {
    std::copy_n(bias_sums + vector * kLanes, std::min<int64_t>(kLanes, shape.out_channels),
                arguments.grad_bias + first_channel(vector, shape.out_channels));
  }
}

}  // namespace fastdenoise::conv
