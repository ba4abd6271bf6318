// Cuts a (batch, channels, length) tensor into tiles, in memory order, and hands them to threads.
// The cuts depend on the shape alone, so sums have the same bits whatever the thread count.
#pragma once

#include <array>
#include <memory>
#include <numeric>

#include "common/parallel.h"
#include "common/simd.h"

namespace fastdenoise::norm {

using simd::kLanes;
using simd::Vec;

// Waking a second thread costs about as much as a pass over this many values.
inline constexpr int64_t kGrain = 16 << 10;

struct Shape {
  int64_t batch, channels, length;
  bool channels_last;
  int64_t group_count = 1;  // of channels, for the layer statistics

  int64_t planes() const { return batch * channels; }
  int64_t size() const { return planes() * length; }
};

// Planar: part of one plane. Channels-last: some positions of one sample, with all their channels.
struct Tile {
  int64_t channel;  // 0 when channels-last
  int64_t slot;     // where its first channel's sums go, in a (batch, chunks, channels) array
  int64_t begin, end;
  int64_t limit;  // where this thread's tiles end
};

template <class R>
struct Tiling : Shape {
  int64_t width;  // a whole number of positions and of vectors, so that each lane keeps its channel
  int64_t chunk;  // positions in a tile
  int64_t chunks;

  explicit Tiling(Shape shape) : Shape(shape), width(ceil_div(channels, kLanes<R>) * kLanes<R>), chunk(4096) {
    if (channels == 1) channels_last = false;
    if (channels_last) {
      width = std::lcm<int64_t>(channels, kLanes<R>);
      while (width < 4 * kLanes<R> && 32 * width <= length * channels) width *= 2;
      const int64_t positions_per_row = width / channels;
      int64_t rows = 256;
      const auto tiles = [&] { return batch * ceil_div(length, rows * positions_per_row); };
      while (rows > 16 && rows * width > 4 * kGrain && tiles() < 32) rows /= 2;
      chunk = rows * positions_per_row;
    }
    chunks = ceil_div(length, chunk);
  }

  int64_t positions_in(int64_t chunk_index) const { return std::min(chunk, length - chunk_index * chunk); }

  // Calls start(sample) before the first of this thread's tiles in each sample, and visit(tile) on each.
  template <bool ChannelsLast, class Start, class Visit>
  FD_INLINE void for_each_tile(Team team, Start&& start, Visit&& visit) const {
    const int64_t groups = ChannelsLast ? 1 : channels;
    const int64_t values_per_position = ChannelsLast ? channels : 1;
    const auto offset = [&](int64_t tile) {
      return (tile / chunks * length + tile % chunks * chunk) * values_per_position;
    };
    int64_t tile = team.begin(batch * groups * chunks);
    const int64_t last = team.end(batch * groups * chunks), limit = offset(last);
    int64_t sample = tile / chunks / groups, group = tile / chunks % groups, k = tile % chunks;
    for (int64_t begin = offset(tile); tile < last; ++sample, group = 0) {
      start(sample);
      // Thousands of small planes cannot afford the bookkeeping of chunks.
      for (; !ChannelsLast && chunks == 1 && group < groups && tile < last; ++tile, ++group, begin += length) {
        visit(Tile{group, tile, begin, begin + length, limit});
      }
      for (; group < groups && tile < last; ++tile) {
        const int64_t end = begin + positions_in(k) * values_per_position;
        visit(Tile{group, (sample * chunks + k) * channels + group, begin, end, limit});
        begin = end;
        if (++k == chunks) k = 0, ++group;
      }
    }
  }
};

// Uninitialized rows of per-channel values, a set for each thread, each row padded to whole vectors.
template <class R>
class Scratch {
 public:
  Scratch(int threads, int rows, int64_t width)
      : stride_(ceil_div(width, kLanes<R>) * kLanes<R>), per_thread_(rows * stride_ + kGap), values_(small_) {
    if (threads * per_thread_ <= kSmall) return;
    large_.reset(new R[threads * per_thread_ + kGap]);
    values_ = reinterpret_cast<R*>((reinterpret_cast<uintptr_t>(large_.get()) + 63) & ~uintptr_t{63});
  }
  Scratch(const Scratch&) = delete;

  R* row(int index, int thread = 0) const { return values_ + thread * per_thread_ + index * stride_; }

 private:
  static constexpr int kGap = 32;      // keeps threads off each other's cache lines
  static constexpr int kSmall = 1024;  // on small tensors, calls to malloc add up to a kernel's time
  int64_t stride_, per_thread_;
  R* values_;
  std::unique_ptr<R[]> large_;
  alignas(64) R small_[kSmall];
};

// Repeats the first `channels` values of a row until it is `width` long.
template <class R>
void repeat_channels(R* row, int64_t channels, int64_t width) {
  for (int64_t filled = channels; filled < width; filled *= 2) {
    std::copy_n(row, std::min(filled, width - filled), row + filled);
  }
}

// The reverse: adds every repeat to the first `channels` values.
template <class R>
void fold_channels(R* row, int64_t channels, int64_t width) {
  for (; width > channels; width /= 2) {  // the number of repeats is a power of two
    for (int64_t i = 0; i < width / 2; ++i) row[i] += row[width / 2 + i];
  }
}

}  // namespace fastdenoise::norm
