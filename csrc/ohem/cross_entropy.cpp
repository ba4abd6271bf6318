// Cross-entropy of each pixel and its gradient. Vectors run across pixels where each class is a plane,
// and along the classes where a pixel's logits are adjacent and fill a few vectors.
#include <atomic>
#include <numeric>

#include "common/parallel.h"
#include "common/simd_math.h"
#include "common/strided.h"
#include "ohem/kernels.h"

namespace fastdenoise::ohem {
namespace {

constexpr int kBlock = 1024;  // pixels whose running state stays in L1
constexpr int64_t kLogitsPerThread = 1 << 14;
constexpr int64_t kLongRow = 12;  // fewer adjacent classes are quicker to gather than to reduce within a vector

// `count` pixels from the `first` on, whose logits start at `offset`, and their gradients at `dense_offset`.
struct Block {
  int64_t first, offset, dense_offset;
  int count;
};

template <class T>
struct Logits {
  using R = Real<T>;
  using V = simd::Vec<R>;
  static constexpr int kLanes = simd::kLanes<R>;

  const T* data;
  LogitLayout layout;
  int64_t images, classes, pixels, extent;

  explicit Logits(const PixelProblem& problem)
      : data(static_cast<const T*>(problem.logits)),
        layout(problem.layout),
        images(problem.image_count),
        classes(problem.class_count),
        pixels(problem.pixel_count),
        extent(1 + (layout.group_count - 1) * layout.group_stride + (layout.row_count - 1) * layout.row_stride +
               (layout.row_length - 1) * layout.pixel_stride + (classes - 1) * layout.class_stride) {}

  bool interleaved() const { return pixels == 1; }
  bool has_long_rows() const { return interleaved() && classes >= kLongRow; }
  int64_t size() const { return images * classes * pixels; }
  static int padded(int count) { return (count + kLanes - 1) / kLanes * kLanes; }

  // The lanes past the end of a run hold junk.
  FD_INLINE V load(int64_t offset) const {
    if (offset + kLanes <= extent) [[likely]]
      return simd::load(data + offset);
    return simd::load_partial(data + offset, int(extent - offset));
  }

  // One class of the block's pixels, readable in whole vectors: in place, or else in `gathered`.
  FD_INLINE const T* read_class(Block block, int64_t c, T* gathered) const {
    const int64_t row = block.offset + c * layout.class_stride;
    if (layout.pixel_stride == 1 && row + padded(block.count) <= extent) return data + row;
    gather(gathered, data + row, layout.pixel_stride, block.count);
    return gathered;
  }

  template <class Visit>
  void for_each_block(int threads, Visit&& visit) const {
    // Long rows of classes go in smaller blocks, so that a few of them still fill every thread.
    const int64_t length =
        interleaved() ? std::clamp<int64_t>(kLogitsPerThread / classes, 1, kBlock) : kBlock;
    const int64_t blocks_per_row = ceil_div(layout.row_length, length);
    const auto visit_blocks = [&](int64_t begin, int64_t end) {
      for (int64_t index = begin; index < end; ++index) {
        const auto [row_index, block_in_row] = divide(index, blocks_per_row);
        const auto [group, row] = divide(row_index, layout.row_count);
        const int64_t start = block_in_row * length, first = row_index * layout.row_length + start;
        const int64_t offset = group * layout.group_stride + row * layout.row_stride + start * layout.pixel_stride;
        const auto [image, pixel] = divide(first, pixels);
        visit(Block{first, offset, image * classes * pixels + pixel, int(std::min(length, layout.row_length - start))});
      }
    };
    const int64_t block_count = layout.group_count * layout.row_count * blocks_per_row;
    parallel_for(threads_for(threads, size(), kLogitsPerThread), block_count, visit_blocks);
  }
};

template <class V>
FD_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

// One pass with one exp per logit: whichever of the logit and the peak is lower gets scaled down.
template <class T, class R = Real<T>>
void sum_across_pixels(Logits<T> logits, Block block, R* peaks, R* sums) {
  const int padded = logits.padded(block.count);
  std::fill_n(peaks, padded, std::numeric_limits<R>::lowest());
  std::fill_n(sums, padded, R(0));
  T gathered[kBlock];
  std::fill(gathered + block.count, gathered + padded, T{});
  for (int64_t c = 0; c < logits.classes; ++c) {
    const int64_t row = block.offset + c * logits.layout.class_stride;
    const T* next_row = logits.data + row + (c + 1 < logits.classes ? logits.layout.class_stride : 0);
    const T* source = logits.read_class(block, c, gathered);
    for (int at = 0; at < padded; at += logits.kLanes) {
      __builtin_prefetch(next_row + at);
      const auto x = simd::load(source + at);
      const auto peak = simd::load(peaks + at), sum = simd::load(sums + at);
      const auto ratio = simd::exp(-larger(x - peak, peak - x));
      simd::store(sums + at, x > peak ? sum * ratio + 1 : sum + ratio);
      simd::store(peaks + at, larger(x, peak));
    }
  }
}

template <class T, class R = Real<T>>
void sum_along_classes(Logits<T> logits, Block block, R* peaks, R* sums) {
  const int64_t tail = (logits.classes - 1) / logits.kLanes * logits.kLanes;
  const auto in_tail = simd::first_lanes<R>(int(logits.classes - tail));
  const auto load_tail = [&](int64_t row) FD_INLINE_LAMBDA {
    return in_tail ? logits.load(row + tail) : simd::broadcast(-std::numeric_limits<R>::infinity());
  };
  // Two loops keep each pixel's chain of dependent steps short enough to overlap the next one's.
  for (int i = 0; i < block.count; ++i) {
    const int64_t row = block.offset + i * logits.layout.pixel_stride;
    auto peak = load_tail(row);
    for (int64_t c = 0; c < tail; c += logits.kLanes) peak = larger(peak, simd::load(logits.data + row + c));
    peaks[i] = simd::reduce(peak, [](auto a, auto b) FD_INLINE_LAMBDA { return larger(a, b); });
  }
  for (int i = 0; i < block.count; ++i) {
    const int64_t row = block.offset + i * logits.layout.pixel_stride;
    // This loop waits for arithmetic and the first for memory, so this one fetches the next block.
    const uintptr_t next_row = uintptr_t(logits.data + row) + block.count * logits.layout.pixel_stride * sizeof(T);
    simd::prefetch_to_l2(next_row + tail * sizeof(T));
    auto sum = simd::exp(load_tail(row) - peaks[i]);
    for (int64_t c = 0; c < tail; c += logits.kLanes) {
      simd::prefetch_to_l2(next_row + c * sizeof(T));
      sum += simd::exp(simd::load(logits.data + row + c) - peaks[i]);
    }
    sums[i] = simd::sum(sum);
  }
  for (int i = block.count; i < logits.padded(block.count); ++i) peaks[i] = sums[i] = 0;
}

// With smoothing, a pixel's loss is `label_factor` times its label's plus `class_factor` times every class's.
template <class R>
struct Smoothing {
  const R* weights;
  R label_factor, class_factor, total;  // `total` is `class_factor` times the sum of the weights

  explicit Smoothing(const PixelProblem& problem)
      : weights(static_cast<const R*>(problem.weight)),
        label_factor(R(1 - problem.label_smoothing)),
        class_factor(R(problem.label_smoothing / problem.class_count)),
        total(problem.weight_sum ? class_factor * *static_cast<const R*>(problem.weight_sum)
                                 : R(problem.label_smoothing)) {}

  explicit operator bool() const { return class_factor != 0; }
  FD_INLINE R get_factor(int64_t c) const { return weights ? class_factor * weights[c] : class_factor; }

  // Of the classes from `c` on. Lanes past the last class are unspecified.
  FD_INLINE simd::Vec<R> get_factors(int64_t c, int64_t class_count) const {
    if (!weights) return simd::broadcast(class_factor);
    if (c + simd::kLanes<R> <= class_count) return class_factor * simd::load(weights + c);
    return class_factor * simd::load_partial(weights + c, int(class_count - c));
  }
};

// Adds each class's factor times (peak - logit) to the losses. The block is still in cache.
template <class T, class R = Real<T>>
void add_class_gaps(Logits<T> logits, Block block, Smoothing<R> smoothing, const R* peaks, R* losses) {
  constexpr int lanes = simd::kLanes<R>;
  if (logits.has_long_rows()) {
    for (int i = 0; i < block.count; ++i) {
      simd::Vec<R> sum{};
      for (int64_t c = 0; c < logits.classes; c += lanes) {
        const auto gap = peaks[i] - logits.load(block.offset + i * logits.layout.pixel_stride + c);
        const auto is_class = simd::first_lanes<R>(int(std::min<int64_t>(logits.classes - c, lanes)));
        sum += is_class ? smoothing.get_factors(c, logits.classes) * gap : simd::Vec<R>{};
      }
      losses[i] += simd::sum(sum);
    }
    return;
  }
  T gathered[kBlock];
  std::fill(gathered + block.count, gathered + logits.padded(block.count), T{});
  for (int64_t c = 0; c < logits.classes; ++c) {
    const T* source = logits.read_class(block, c, gathered);
    const R factor = smoothing.get_factor(c);
    for (int at = 0; at < block.count; at += lanes) {
      simd::store(losses + at, simd::load(losses + at) + factor * (simd::load(peaks + at) - simd::load(source + at)));
    }
  }
}

// Returns false if a label is out of range.
template <class T, class R = Real<T>>
bool block_losses(Logits<T> logits, Block block, const int64_t* labels, Smoothing<R> smoothing,
                  int64_t ignore_index, R* losses, R* all_peaks, R* all_sums) {
  alignas(64) R peaks[kBlock], sums[kBlock], values[kBlock];
  if (logits.has_long_rows()) sum_along_classes(logits, block, peaks, sums);
  else sum_across_pixels(logits, block, peaks, sums);

  labels += block.first;
  const uint64_t classes = logits.classes;
  T labelled[kBlock];
  for (int i = 0; i < block.count; ++i) {
    const uint64_t label = std::min<uint64_t>(labels[i], classes - 1);
    labelled[i] = logits.data[block.offset + i * logits.layout.pixel_stride + label * logits.layout.class_stride];
  }
  std::fill(labelled + block.count, labelled + logits.padded(block.count), T{});
  for (int at = 0; at < block.count; at += logits.kLanes) {
    const auto peak = simd::load(peaks + at);
    auto sum = simd::load(sums + at);
    // As in torch, a logit of +inf gives NaN, and so do logits that are all -inf.
    sum = sum == 0 ? simd::broadcast(std::numeric_limits<R>::quiet_NaN()) : sum + (peak - peak);
    simd::store(sums + at, sum);
    simd::store(values + at, (peak - simd::load(labelled + at)) + simd::log(sum));
  }
  if (const R* weights = smoothing.weights) {
#pragma omp simd
    for (int i = 0; i < block.count; ++i) {
      const uint64_t label = labels[i];
      values[i] *= weights[label < classes ? label : 0];
    }
  }
  if (smoothing) {
    for (int at = 0; at < block.count; at += logits.kLanes) {
      const auto shared = smoothing.total * simd::log(simd::load(sums + at));
      simd::store(values + at, smoothing.label_factor * simd::load(values + at) + shared);
    }
    add_class_gaps(logits, block, smoothing, peaks, values);
  }
  int64_t unknown = 0;
#pragma omp simd reduction(| : unknown)
  for (int i = 0; i < block.count; ++i) {
    const R sum = sums[i], value = values[i];
    unknown |= (labels[i] != ignore_index) & (uint64_t(labels[i]) >= classes);
    all_sums[block.first + i] = labels[i] == ignore_index ? 0 : sum;
    losses[block.first + i] = labels[i] == ignore_index ? 0 : value;
  }
  std::copy_n(peaks, block.count, all_peaks + block.first);
  return !unknown;
}

// What backward knows of each pixel. The gradient of a kept one is scale * (softmax - one hot), plus with smoothing
// pixel_gradient * (total * softmax - the class's factor).
template <class R>
struct Saved {
  const int64_t* labels;
  Smoothing<R> smoothing;
  const R *peaks, *sums;
  const bool* kept;
  R pixel_gradient;  // of each kept pixel's loss

  // Lists the kept pixels' indices in the block, and returns their number.
  int list_kept(Block block, int* indices) const {
    int count = 0;
    for (int i = 0; i < block.count; ++i) {
      indices[count] = i;
      count += kept[block.first + i];
    }
    return count;
  }

  FD_INLINE R scale(int64_t pixel, int64_t classes) const {
    const R weight = smoothing.weights ? smoothing.weights[std::min<uint64_t>(labels[pixel], classes - 1)] : 1;
    return pixel_gradient * smoothing.label_factor * weight;
  }
};

// Packs the kept pixels into whole vectors, so that the others cost no exp; unless packing would cost more.
template <class T, class R = Real<T>>
void gradients_across_pixels(Logits<T> logits, Block block, Saved<R> saved, T* gradients) {
  using Mask = simd::Mask<R>;
  using Label = simd::Element<Mask>;
  constexpr Label kDropped = -1;
  int indices[kBlock];
  int count = saved.list_kept(block, indices);
  const bool packs = 3 * count < block.count;
  if (!packs) std::iota(indices, indices + (count = block.count), 0);
  alignas(64) R peaks[kBlock], inverse_sums[kBlock], scales[kBlock];
  alignas(64) Label labels[kBlock];
  T packed[kBlock];
  for (int i = 0; i < logits.padded(count); ++i) {
    const int64_t pixel = block.first + indices[std::min(i, count - 1)];
    labels[i] = Label(saved.labels[pixel]) | (saved.kept[pixel] - 1);
    peaks[i] = saved.peaks[pixel];
    inverse_sums[i] = saved.sums[pixel];
    scales[i] = saved.scale(pixel, logits.classes);
    packed[i] = T{};
  }
  for (int i = 0; i < logits.padded(count); ++i) inverse_sums[i] = 1 / inverse_sums[i];
  for (int64_t c = 0; c < logits.classes; ++c) {
    const T* source = logits.data + block.offset + c * logits.layout.class_stride;
    T* target = gradients + block.dense_offset + c * logits.pixels;
    const int64_t ahead = c + 1 < logits.classes ? logits.layout.class_stride : 0, step = logits.layout.pixel_stride;
    for (int i = 0; packs && i < count; ++i) {
      packed[i] = source[indices[i] * step];
      __builtin_prefetch(source + ahead + indices[i] * step);
    }
    if (packs) std::memset(target, 0, block.count * sizeof(T));
    else gather(packed, source, step, count);
    const R class_factor = saved.smoothing.get_factor(c);
    for (int at = 0; at < count; at += logits.kLanes) {
      if (!packs) __builtin_prefetch(source + ahead + at);
      Mask label;
      std::memcpy(&label, labels + at, sizeof label);
      const auto softmax = simd::exp(simd::load(packed + at) - simd::load(peaks + at)) * simd::load(inverse_sums + at);
      const auto error = label == Label(c) ? softmax - 1 : softmax;
      auto gradient = error * simd::load(scales + at);
      if (saved.smoothing) gradient += saved.pixel_gradient * (saved.smoothing.total * softmax - class_factor);
      simd::store(packed + at, label == kDropped ? simd::Vec<R>{} : gradient);
    }
    for (int i = 0; packs && i < count; ++i) target[indices[i]] = packed[i];
    if (!packs) std::copy_n(packed, count, target);
  }
}

template <class T, class R = Real<T>>
void gradients_along_classes(Logits<T> logits, Block block, Saved<R> saved, T* gradients) {
  constexpr int lanes = simd::kLanes<R>;
  const int64_t end = block.dense_offset + block.count * logits.classes;
  std::memset(gradients + block.dense_offset, 0, (end - block.dense_offset) * sizeof(T));
  int kept[kBlock];
  for (int i = 0, count = saved.list_kept(block, kept); i < count; ++i) {
    const int64_t pixel = block.first + kept[i], row = block.dense_offset + kept[i] * logits.classes;
    const int64_t source = block.offset + kept[i] * logits.layout.pixel_stride;
    const R scale = saved.scale(pixel, logits.classes), inverse_sum = 1 / saved.sums[pixel];
    for (int64_t c = 0; c < logits.classes; c += lanes) {
      const auto below = [&](int64_t limit) FD_INLINE_LAMBDA {
        return simd::first_lanes<R>(int(std::clamp<int64_t>(limit - c, 0, lanes)));
      };
      const auto softmax = simd::exp(logits.load(source + c) - saved.peaks[pixel]) * inverse_sum;
      const auto error =
          (below(saved.labels[pixel]) ^ below(saved.labels[pixel] + 1)) ? softmax - 1 : softmax;
      auto gradient = error * scale;
      if (const auto& smoothing = saved.smoothing) {
        gradient += saved.pixel_gradient * (smoothing.total * softmax - smoothing.get_factors(c, logits.classes));
      }
      // Zeros may spill into the pixels that follow, which are written later if they are kept.
      gradient = below(logits.classes) ? gradient : simd::Vec<R>{};
      if (row + c + lanes <= end) [[likely]]
        simd::store(gradients + row + c, gradient);
      else simd::store_partial(gradients + row + c, gradient, int(end - row - c));
    }
  }
}

}  // namespace

bool compute_pixel_losses(const PixelLossArguments& arguments) {
  const PixelProblem& problem = arguments.problem;
  std::atomic<bool> in_range = true;
  dispatch_dtype(problem.dtype, [&]<class T>() {
    using R = Real<T>;
    for (void* output : {arguments.losses, problem.peaks, problem.sums})
      advise_huge_pages(output, problem.image_count * problem.pixel_count * sizeof(R));
    const Logits<T> logits(problem);
    logits.for_each_block(arguments.thread_count, [&](Block block) {
      if (!block_losses(logits, block, problem.labels, Smoothing<R>(problem), arguments.ignore_index,
                        static_cast<R*>(arguments.losses), static_cast<R*>(problem.peaks),
                        static_cast<R*>(problem.sums))) {
        in_range = false;
      }
    });
  });
  return in_range;
}

void compute_pixel_gradients(const PixelGradientArguments& arguments) {
  const PixelProblem& problem = arguments.problem;
  dispatch_dtype(problem.dtype, [&]<class T>() {
    using R = Real<T>;
    const auto reals = [](const void* array) { return static_cast<const R*>(array); };
    const Logits<T> logits(problem);
    const Saved<R> saved{problem.labels,       Smoothing<R>(problem),
                         reals(problem.peaks), reals(problem.sums),
                         arguments.kept,       *reals(arguments.grad_output) / *reals(arguments.kept_count)};
    advise_huge_pages(arguments.grad_logits, logits.size() * sizeof(T));
    logits.for_each_block(arguments.thread_count, [&](Block block) {
      if (logits.interleaved()) gradients_along_classes(logits, block, saved, static_cast<T*>(arguments.grad_logits));
      else gradients_across_pixels(logits, block, saved, static_cast<T*>(arguments.grad_logits));
    });
  });
}

}  // namespace fastdenoise::ohem
