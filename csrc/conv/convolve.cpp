// Winograd's F(4x4, 3x3). Each thread takes a block of tiles to the 36 points, multiplies by the weights at each
// point, and takes the products back to pixels, all within its cache.
#include "common/simd_math.h"
#include "conv/conv.h"
#include "conv/gemm.h"
#include "conv/scratch.h"
#include "conv/partitions.h"
#include "conv/tiles.h"

namespace fastdenoise::conv {
namespace {

constexpr int64_t kBlockTiles = 18;  // 12 to 24 measure alike; more crowds the weights out of L2
constexpr int64_t kFewTiles = 32;    // for each thread
constexpr float kMinGate = -25;

struct Weights {
  const float* taps;
  int64_t in_channels, out_channels, out_stride, in_stride, tap_stride;

  int64_t panel_stride() const { return in_channels * kPanel; }
  int64_t panels() const { return ceil_div(out_channels, kPanel); }
  int64_t point_stride() const { return staggered(panels() * panel_stride()); }
};

// Vectors of output channels, from the start of a panel.
struct Columns {
  int64_t begin, end;
};

// Fills these columns of points[point][panel][in channel][kPanel]. load(address) reads one tap of a vector.
template <class Load>
void transform_weights(const Weights& weights, Columns columns, float* points, Load load) {
  const int64_t point_stride = weights.point_stride(), tap_stride = weights.tap_stride;
  for (int64_t first = columns.begin; first < columns.end; first += kPanelVectors) {
    float* const panel = points + first / kPanelVectors * weights.panel_stride();
    for (int64_t in = 0; in < weights.in_channels; ++in) {
      for (int64_t vector = first; vector < std::min(first + kPanelVectors, columns.end); ++vector) {
        const int64_t out = first_channel(vector, weights.out_channels);
        const float* const source = weights.taps + out * weights.out_stride + in * weights.in_stride;
        Floats taps[kTaps];
#pragma GCC unroll 1
        for (int tap = 0; tap < kTaps; ++tap) taps[tap] = load(source + tap * tap_stride);
        transform_square<TapsToPoints>([&](int tap) FD_INLINE_LAMBDA { return taps[tap]; },
                                       StridedWriter{panel + in * kPanel + (vector - first) * kLanes, point_stride});
      }
    }
  }
}

void transform_weights(const Weights& weights, Columns columns, float* points) {
  if (weights.out_stride == 1 && weights.out_channels >= kLanes) {
    return transform_weights(weights, columns, points, [](const float* first) { return simd::load(first); });
  }
  int64_t offsets[kLanes];
  for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = lane < weights.out_channels ? lane * weights.out_stride : 0;
  transform_weights(weights, columns, points, [&](const float* first) FD_INLINE_LAMBDA {
    Floats gathered = {};
    FD_UNROLL for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = first[offsets[lane]];
    return gathered;
  });
}

struct Sink {
  float* images;
  const float* bias;
  const float* residual;
  int64_t channels;
  bool relu, glu;
  float* sigmoid;
  const float* zeros;
};

void tile_to_points(const Grid& grid, Tile tile, const Source& source, float* points, int64_t point_stride) {
  read_window<kSpan, true>(grid, tile, source, [&](int64_t, int64_t channel, auto read) FD_INLINE_LAMBDA {
    transform_square<InputToPoints>(read, StridedWriter{points + channel, point_stride});
  });
}

void points_to_tile(const Grid& grid, Tile tile, const Sink& sink, Columns columns, const float* points,
                    int64_t point_stride, float* discarded) {
  const int64_t channels = sink.channels;
  const Floats floor = simd::broadcast(sink.relu ? 0 : -__builtin_inff());
  Window<kTile, float> output(grid, tile, sink.images, channels, discarded);
  const auto each_vector = [&](auto finish) FD_INLINE_LAMBDA {
    for (int64_t vector = columns.begin; vector < columns.end; ++vector, points += kLanes) {
      const int64_t channel = first_channel(vector, channels);
      const Floats bias = simd::load(sink.bias + channel);
      transform_square<PointsToOutput>(
          [&](int point) FD_INLINE_LAMBDA { return simd::load(points + point * point_stride); },
          [&](int pixel, Floats value) FD_INLINE_LAMBDA {
            value += bias;
            output.store(pixel, channel, finish(floor > value ? floor : value, pixel, channel));
          });
    }
  };
  if (sink.residual) {
    const Window<kTile> residual(grid, tile, sink.residual, channels, sink.zeros);
    each_vector([&](Floats value, int pixel, int64_t channel) FD_INLINE_LAMBDA {
      return value + residual.load(pixel, channel);
    });
  } else {
    each_vector([](Floats value, int, int64_t) FD_INLINE_LAMBDA { return value; });
  }
}

// The gated linear unit's form of points_to_tile.
void points_to_glu_tile(const Grid& grid, Tile tile, const Sink& sink, const float* points, int64_t point_stride,
                        float* discarded) {
  const int64_t channels = sink.channels;
  Window<kTile, float> output(grid, tile, sink.images, channels, discarded);
  for (int64_t channel = 0; channel < channels; channel += kLanes) {
    Floats hidden[2][kTile * kTile];  // values, then gates
#pragma GCC unroll 1
    for (int half = 0; half < 2; ++half) {
      const int64_t offset = half * channels + channel;
      const Floats bias = simd::load(sink.bias + offset);
      transform_square<PointsToOutput>(
          [&](int point) FD_INLINE_LAMBDA { return simd::load(points + offset + point * point_stride); },
          [&](int pixel, Floats value) FD_INLINE_LAMBDA { hidden[half][pixel] = value + bias; });
    }
    for (int pixel = 0; pixel < kTile * kTile; ++pixel) {
      // The limit keeps the sigmoid and the gradients that it scales from becoming subnormal, which is slow.
      const Floats gate = hidden[1][pixel], limit = simd::broadcast(kMinGate);
      hidden[1][pixel] = 1 / (1 + simd::exp(-(limit > gate ? limit : gate)));
      output.store(pixel, channel, hidden[0][pixel] * hidden[1][pixel]);
    }
    if (!sink.sigmoid) continue;
    Window<kTile, float> sigmoid(grid, tile, sink.sigmoid, channels, discarded);
    for (int pixel = 0; pixel < kTile * kTile; ++pixel) sigmoid.store(pixel, channel, hidden[1][pixel]);
  }
}

// Convolves blocks of up to kBlockTiles tiles.
struct Convolution {
  Grid grid;
  Source source;
  Weights weights;
  const float* weight_points;
  Sink sink;

  // `memory` is kPoints + 1 slots of [tile][channel], then a pixel for the outputs beyond the image. A point's
  // products overwrite the inputs of the point before, which halves the cache that a block takes.
  static int64_t slot_size(int64_t channels) { return staggered(kBlockTiles * padded(channels)); }
  static int64_t memory_size(int64_t channels) { return (kPoints + 1) * slot_size(channels) + staggered(channels); }

  void run(int64_t begin, int64_t end, int64_t next_end, Columns columns, float* memory) const {
    const int64_t slot = slot_size(std::max(source.channels, weights.out_channels));
    const int64_t vectors = columns.end - columns.begin, in_row = padded(source.channels), out_row = vectors * kLanes;
    Tile tile = grid.tile(begin);
    for (int64_t i = 0; i < end - begin; ++i, grid.advance(tile)) {
      tile_to_points(grid, tile, source, memory + slot + i * in_row, slot);
    }

    Prefetcher prefetcher;
    prefetch_windows<kSpan>(prefetcher, grid, end, next_end, source.channels, {source.images, source.gate});
    if (vectors == vectors_in(weights.out_channels)) {  // or they are partly another thread's
      prefetch_windows<kTile>(prefetcher, grid, begin, end, sink.channels, {sink.residual, sink.images, sink.sigmoid});
    }
    const Product product{.rows = end - begin, .depth = source.channels, .vectors = vectors,
                          .left_row_stride = in_row, .left_depth_stride = 1, .right_depth_stride = kPanel,
                          .right_panel_stride = weights.panel_stride(), .result_row_stride = out_row,
                          .accumulate = false, .prefetcher = prefetcher};
    prefetcher.pace(kPoints * product.steps());
    const float* const panels = weight_points + columns.begin / kPanelVectors * weights.panel_stride();
    for (int point = 0; point < kPoints; ++point) {
      multiply(product, memory + (point + 1) * slot, panels + point * weights.point_stride(), memory + point * slot);
    }

    tile = grid.tile(begin);
    float* const discarded = memory + (kPoints + 1) * slot;
    for (int64_t i = 0; i < end - begin; ++i, grid.advance(tile)) {
      if (sink.glu) points_to_glu_tile(grid, tile, sink, memory + i * out_row, slot, discarded);
      else points_to_tile(grid, tile, sink, columns, memory + i * out_row, slot, discarded);
    }
  }
};

}  // namespace

void convolve(const ConvolutionArguments& arguments) {
  const ConvolutionShape& shape = arguments.shape;
  int threads = arguments.thread_count;
  const Grid grid{shape.batch_size, shape.height, shape.width};
  const Weights weights{arguments.weight, shape.in_channels, shape.out_channels,
                        shape.out_stride, shape.in_stride,   shape.tap_stride};
  const int64_t tiles = grid.tiles(), vectors = vectors_in(shape.out_channels),
                widest = std::max(shape.in_channels, shape.out_channels);
  threads = threads_for(threads, tiles * kPoints * shape.in_channels * padded(shape.out_channels), kGrain);
  // With few tiles the weights are most of the data, so each thread keeps to its own. Overlapping vectors must not
  // go to different threads, nor a value and its gate.
  const bool by_columns =
      !arguments.glu && tiles < kFewTiles * threads && shape.out_channels % kLanes == 0 && weights.panels() >= threads;

  const int64_t pixel = staggered(widest), weights_size = kPoints * weights.point_stride();
  const Scratch scratch(2 * pixel + weights_size + threads * Convolution::memory_size(widest));
  float* const zeros = scratch.data();
  float* const padded_bias = zeros + pixel;
  float* const weight_points = padded_bias + pixel;
  std::fill_n(zeros, 2 * pixel, 0.f);
  if (arguments.bias) std::copy_n(arguments.bias, shape.out_channels, padded_bias);
  const Sink sink{.images = arguments.output, .bias = padded_bias, .residual = arguments.residual,
                  .channels = shape.out_channels / (arguments.glu ? 2 : 1), .relu = arguments.relu,
                  .glu = arguments.glu, .sigmoid = arguments.sigmoid, .zeros = zeros};
  const Convolution convolution{
      grid, {arguments.input, arguments.gate, shape.in_channels, zeros}, weights, weight_points, sink};
  Partitions partitions(tiles, threads);
  advise_huge_pages(arguments.output, shape.batch_size * shape.height * shape.width * sink.channels * sizeof(float));

  const auto memory_of = [&](Team team) {
    return weight_points + weights_size + team.rank * Convolution::memory_size(widest);
  };
  parallel(threads, [&](Team team) {
    const Columns own{team.begin(weights.panels()) * kPanelVectors,
                      std::min(team.end(weights.panels()) * kPanelVectors, vectors)};
    transform_weights(weights, own, weight_points);
    for (int64_t begin = 0; by_columns && begin < tiles; begin += kBlockTiles) {
      const int64_t end = std::min(tiles, begin + kBlockTiles);
      convolution.run(begin, end, std::min(tiles, end + kBlockTiles), own, memory_of(team));
    }
  });
  if (by_columns) return;
  parallel(threads, [&](Team team) {
    partitions.take(team.rank, kBlockTiles, [&](int64_t begin, int64_t end, int64_t next_end) {
      convolution.run(begin, end, next_end, {0, vectors}, memory_of(team));
    });
  });
}

void compute_glu_gradient(const GluGradientArguments& arguments) {
  const int64_t channels = arguments.channel_count;
  const int threads = threads_for(arguments.thread_count, arguments.pixel_count * channels * kLanes, kGrain);
  parallel_for(threads, arguments.pixel_count, [&](int64_t begin, int64_t end) {
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      for (int64_t index = pixel * channels; index < (pixel + 1) * channels; index += kLanes) {
        const Floats grad = simd::load(arguments.grad_output + index), sigmoid = simd::load(arguments.sigmoid + index);
        float* const grad_value = arguments.grad_hidden + pixel * channels + index;
        simd::store(grad_value, grad * sigmoid);
        simd::store(grad_value + channels, grad * simd::load(arguments.output + index) * (1 - sigmoid));
      }
    }
  });
}

}  // namespace fastdenoise::conv
