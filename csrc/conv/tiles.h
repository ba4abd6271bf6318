// Cuts images into tiles, and finds each tile's pixels.
#pragma once

#include <initializer_list>

#include "conv/prefetcher.h"
#include "conv/winograd.h"

namespace fastdenoise::conv {

struct Tile {
  int64_t image, top, left;
};

// Tiles are numbered along rows, then down, then through the batch.
struct Grid {
  int64_t batch, height, width;

  int64_t across() const { return ceil_div(width, kTile); }
  int64_t down() const { return ceil_div(height, kTile); }
  int64_t tiles() const { return batch * down() * across(); }

  Tile tile(int64_t index) const {
    const int64_t row = index / across();
    return {row / down(), row % down() * kTile, index % across() * kTile};
  }

  void advance(Tile& tile) const {
    if ((tile.left += kTile) < width) return;
    tile.left = 0;
    if ((tile.top += kTile) < height) return;
    tile.top = 0;
    ++tile.image;
  }
};

// The addresses of the Size x Size pixels centered on a tile. Those beyond the image are all `outside`, so the
// transforms need no edge cases. Pixels narrower than a vector are staged in a copy.
template <int Size, class Float = const float>
class Window {
 public:
  FD_INLINE Window(const Grid& grid, Tile tile, Float* images, int64_t channels, Float* outside) : channels_(channels) {
    const int64_t top = tile.top - (Size - kTile) / 2, left = tile.left - (Size - kTile) / 2;
    const int64_t corner = ((tile.image * grid.height + top) * grid.width + left) * channels;
    const int64_t row_stride = grid.width * channels;
    FD_UNROLL for (int y = 0; y < Size; ++y) {
      const uint64_t row_width = uint64_t(top + y) < uint64_t(grid.height) ? grid.width : 0;
      FD_UNROLL for (int x = 0; x < Size; ++x) {
        const bool inside = uint64_t(left + x) < row_width;
        pixels_[y * Size + x] = inside ? images + (corner + y * row_stride + x * channels) : outside;
      }
    }
    if (channels < kLanes) stage();
  }
  Window(const Window&) = delete;

  ~Window() {
    if constexpr (!std::is_const_v<Float>) {
      if (channels_ >= kLanes) return;
      for (int i = 0; i < kPixels; ++i) std::copy_n(staged_[i], channels_, originals_[i]);
    }
  }

  FD_INLINE Floats load(int pixel, int64_t channel) const { return simd::load(pixels_[pixel] + channel); }
  FD_INLINE void store(int pixel, int64_t channel, Floats value) { simd::store(pixels_[pixel] + channel, value); }

 private:
  static constexpr int kPixels = Size * Size;
  int64_t channels_;
  Float* pixels_[kPixels];
  Float* originals_[kPixels];
  float staged_[kPixels][kLanes];

  __attribute__((noinline)) void stage() {
    for (int i = 0; i < kPixels; ++i) {
      if constexpr (std::is_const_v<Float>) simd::store(staged_[i], simd::load_partial(pixels_[i], channels_));
      originals_[i] = std::exchange(pixels_[i], staged_[i]);
    }
  }
};

// Images to read. `zeros` is one pixel of padding.
struct Source {
  const float* images;
  const float* gate;
  int64_t channels;
  const float* zeros = nullptr;
};

// Calls visit(vector, channel, read) for each vector of channels, where read(pixel) loads it from the window.
template <int Size, bool MayBeGated, class Visit>
FD_INLINE void read_window(const Grid& grid, Tile tile, const Source& source, Visit visit) {
  const int64_t channels = source.channels;
  const auto each_vector = [&](auto load) FD_INLINE_LAMBDA {
    for (int64_t vector = 0; vector < vectors_in(channels); ++vector) {
      const int64_t channel = first_channel(vector, channels);
      visit(vector, channel, [&](int pixel) FD_INLINE_LAMBDA { return load(pixel, channel); });
    }
  };
  const Window<Size> window(grid, tile, source.images, channels, source.zeros);
  if (MayBeGated && source.gate) {
    const Window<Size> gate(grid, tile, source.gate, channels, source.zeros);
    each_vector([&](int pixel, int64_t channel) FD_INLINE_LAMBDA {
      return gate.load(pixel, channel) <= 0 ? Floats{} : window.load(pixel, channel);
    });
  } else {
    each_vector([&](int pixel, int64_t channel) FD_INLINE_LAMBDA { return window.load(pixel, channel); });
  }
}

// Queues the windows of tiles [begin, end) in each of `tensors` that is not null.
template <int Size>
void prefetch_windows(Prefetcher& prefetcher, const Grid& grid, int64_t begin, int64_t end, int64_t channels,
                      std::initializer_list<const float*> tensors) {
  constexpr int margin = (Size - kTile) / 2;
  while (begin < end) {
    const Tile tile = grid.tile(begin);
    const int64_t count = std::min(end - begin, grid.across() - tile.left / kTile);
    const int64_t left = std::max<int64_t>(0, tile.left - margin), top = std::max<int64_t>(0, tile.top - margin);
    const int64_t right = std::min(grid.width, tile.left + count * kTile + margin);
    const int64_t bottom = std::min(grid.height, tile.top + kTile + margin);
    for (const float* images : tensors) {
      for (int64_t y = top; y < bottom; ++y) {
        const int64_t first_pixel = (tile.image * grid.height + y) * grid.width + left;
        prefetcher.add(images, first_pixel * channels, (right - left) * channels);
      }
    }
    begin += count;
  }
}

}  // namespace fastdenoise::conv
