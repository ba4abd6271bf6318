#include "copy/densify.h"

#include "common/parallel.h"
#include "common/strided.h"

namespace fastdenoise {
namespace {

// The hardware prefetcher does not follow the short rows of a tile.
template <class T>
void prefetch_rows(const T* data, int64_t row_count, int64_t row_stride, int64_t row_length) {
  for (int64_t row = 0; row < row_count; ++row) {
    for (int64_t offset = 0; offset < row_length * int64_t{sizeof(T)} + 63; offset += 64) {
      simd::prefetch_to_l2(uintptr_t(data + row * row_stride) + offset);
    }
  }
}

template <class T>
void densify_as(T* target, const T* source, ViewAxes sizes, ViewAxes strides, int threads) {
  constexpr int64_t kValuesPerThread = 1 << 15;
  // A transposed view is read in tiles whose cache lines stay in L1 from one row to the next.
  constexpr int64_t kTileRows = 64, kTileColumns = 64;
  constexpr int outer = kViewRank - 2;
  const int64_t rows = sizes[outer], columns = sizes[outer + 1], down = strides[outer], across = strides[outer + 1];
  // A few interleaved channels are one sequential stream, which needs neither small tiles nor prefetching.
  const bool is_sequential = across * int64_t{sizeof(T)} < 64;
  const int64_t width = down < across ? kTileColumns * (is_sequential ? 8 : 1) : columns;
  const int64_t bands = ceil_div(rows, kTileRows);
  int64_t planes = 1;
  for (int axis = 0; axis < outer; ++axis) planes *= sizes[axis];
  advise_huge_pages(target, planes * rows * columns * sizeof(T));
  threads = threads_for(threads, planes * rows * columns, kValuesPerThread);
  parallel_for(threads, planes * bands, [=](int64_t first, int64_t last) {
    for (int64_t task = first; task < last; ++task) {
      const auto [plane, band] = divide(task, bands);
      const int64_t top = band * kTileRows, height = std::min(kTileRows, rows - top);
      const T* from = source + top * down;
      for (int64_t axis = outer - 1, rest = plane; rest; --axis) {
        const Division division = divide(rest, sizes[axis]);
        from += division.remainder * strides[axis], rest = division.quotient;
      }
      T* to = target + (plane * rows + top) * columns;
      for (int64_t left = 0; left < columns; left += width) {
        const int64_t length = std::min(width, columns - left);
        if (down == 1) {
          if (!is_sequential) {
            prefetch_rows(from + left * across, length, across, height);
            prefetch_rows(to + left, height, columns, length);
          }
          transpose(to + left, columns, from + left * across, across, height, length);
          continue;
        }
        for (int64_t row = 0; row < height; ++row) {
          gather(to + row * columns + left, from + row * down + left * across, across, length);
        }
      }
    }
  });
}

}  // namespace

void densify(const DensifyArguments& arguments) {
  dispatch_dtype(arguments.dtype, [&]<class T>() {
    densify_as(static_cast<T*>(arguments.target), static_cast<const T*>(arguments.source), arguments.sizes,
               arguments.strides, arguments.thread_count);
  });
}

}  // namespace fastdenoise
