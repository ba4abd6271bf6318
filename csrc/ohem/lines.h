// Moves stretches of image lines between tensors of any dtype and strides and the arithmetic type.
// Staging them in L1 lets one loss kernel serve every mix of dtypes and layouts with no copy of an image.
#pragma once

#include <algorithm>
#include <span>

#include "common/parallel.h"
#include "common/simd.h"
#include "common/strided.h"
#include "ohem/kernels.h"

namespace fastdenoise::ohem {

inline constexpr int kStretch = 1024;  // elements; a few such buffers share L1
inline constexpr int64_t kCacheLine = 64;

// A line is one row of one channel or, channels-last, one row with its `inner` channels interleaved.
struct Line {
  int64_t image, plane, slice, row;
};

// Calls body<T>() for a dtype whose arithmetic type is R.
template <class R, class Body>
FD_INLINE void dispatch_stored(int dtype, Body&& body) {
  dispatch_dtype(dtype, [&]<class T>() FD_INLINE_LAMBDA {
    if constexpr (std::is_same_v<Real<T>, R>) body.template operator()<T>();
  });
}

template <class R>
class LineReader {
 public:
  // `shape` is (N, C, D, H, W).
  LineReader(const Images& images, std::array<int64_t, 5> shape, int64_t inner)
      : data_(images.data),
        dtype_(images.dtype),
        strides_(images.strides),
        inner_(inner),
        dense_((inner == 1 || strides_[1] == 1) && strides_[4] == inner) {
    for (int axis = 0; axis < 5; ++axis) extent_ += (shape[axis] - 1) * strides_[axis];
    if (dtype_ != kBool) dispatch_dtype(dtype_, [&]<class T>() { item_size_ = sizeof(T); });
  }

  explicit operator bool() const { return data_ != nullptr; }

  // Chooses the stretch of each line that `read` gives.
  void seek(int64_t begin, int length) {
    if (!data_ || (begin == begin_ && length == length_)) return;
    begin_ = begin;
    length_ = length;
    padded_length_ = (length + kLanes - 1) / kLanes * kLanes;
    if (dense_ || inner_ == 1) return;
    auto [column, channel] = divide(begin, inner_);
    for (int i = 0; i < padded_length_; ++i) {
      offsets_[i] = i < length ? column * strides_[4] + channel * strides_[1] : 0;
      if (++channel == inner_) channel = 0, ++column;
    }
  }

  // The stretch, readable in whole vectors at the positions in `vectors`. Lanes past its end hold junk.
  FD_INLINE const R* read(Line line, std::span<const int> vectors) {
    const int64_t start = start_of(line);
    const bool in_place = dense_ && start + begin_ + padded_length_ <= extent_;
    if (in_place && dtype_ == (std::is_same_v<R, double> ? kFloat64 : kFloat32))
      return static_cast<const R*>(data_) + start + begin_;
    if (dtype_ == kBool) stage<uint8_t>(start, in_place, vectors);
    else dispatch_stored<R>(dtype_, [&]<class T>() { stage<T>(start, in_place, vectors); });
    return staged_;
  }

  FD_INLINE void prefetch(Line line, std::span<const int> positions) const {
    if (!data_ || !dense_) return;
    const char* stretch = static_cast<const char*>(data_) + (start_of(line) + begin_) * item_size_;
    for (int at : positions) __builtin_prefetch(stretch + at * item_size_);
  }

 private:
  static constexpr int kLanes = simd::kLanes<R>;

  FD_INLINE int64_t start_of(Line line) const {
    return line.image * strides_[0] + line.plane * strides_[1] + line.slice * strides_[2] + line.row * strides_[3];
  }

  template <class T>
  __attribute__((noinline)) void stage(int64_t start, bool in_place, std::span<const int> vectors) {
    const T* source = static_cast<const T*>(data_) + start;
    T gathered[kStretch];
    if (in_place) {
      source += begin_;
    } else {
      if (dense_ || inner_ == 1) {
        const int64_t step = dense_ ? 1 : strides_[4];
        const int first = vectors.front(), end = std::min(vectors.back() + kLanes, length_);
        gather(gathered + first, source + (begin_ + first) * step, step, end - first);
        std::fill(gathered + length_, gathered + padded_length_, T{});
      } else {
        for (int at : vectors) {
          for (int lane = 0; lane < kLanes; ++lane) gathered[at + lane] = source[offsets_[at + lane]];
        }
      }
      source = gathered;
    }
    if constexpr (std::is_same_v<T, uint8_t>) {
      // One plain loop vectorizes well. The lanes between the wanted vectors are junk or unset.
      for (int i = vectors.front(), end = vectors.back() + kLanes; i < end; ++i)
        staged_[i] = R(source[i] & 1);
    } else {
      for (int at : vectors) simd::store(staged_ + at, simd::load(source + at));
    }
  }

  const void* data_;
  int dtype_;
  std::array<int64_t, 5> strides_;
  int64_t inner_;
  bool dense_;
  int64_t extent_ = 1, begin_ = -1;
  int item_size_ = 1, length_ = 0, padded_length_ = 0;
  alignas(64) R staged_[kStretch];
  int64_t offsets_[kStretch];
};

// Copies whole cache lines without reading them first or keeping them. Needs a store fence afterwards.
inline void stream_copy(char* target, const char* source, int64_t bytes) {
#if defined(__SSE2__)
  const int64_t head = std::min<int64_t>(-reinterpret_cast<uintptr_t>(target) % kCacheLine, bytes);
  const int64_t tail = bytes - (bytes - head) % kCacheLine;
  if (head) std::memcpy(target, source, head);
#pragma GCC unroll 4
  for (int64_t at = head; at < tail; at += simd::kBytes) {
    const auto words = simd::load(reinterpret_cast<const float*>(source + at));
#if defined(__AVX512F__)
    _mm512_stream_ps(reinterpret_cast<float*>(target + at), words);
#elif defined(__AVX2__)
    _mm256_stream_ps(reinterpret_cast<float*>(target + at), words);
#else
    _mm_stream_ps(reinterpret_cast<float*>(target + at), words);
#endif
  }
  if (tail < bytes) std::memcpy(target + tail, source + tail, bytes - tail);
#else
  std::memcpy(target, source, bytes);
#endif
}

// A dense gradient, written a stretch at a time. Most of a stretch is zero from one line to the next.
template <class R>
class LineWriter {
 public:
  LineWriter(void* data, int dtype, int64_t elements, R sign)
      : data_(static_cast<char*>(data)), dtype_(dtype), sign_(sign) {
    dispatch_dtype(dtype, [&]<class T>() { item_size_ = sizeof(T); });
    streams_ = elements * item_size_ >= kStreamedBytes;
  }

  ~LineWriter() {
#if defined(__SSE2__)
    if (data_ && streams_) _mm_sfence();
#endif
  }

  void clear(int length) {
    length_ = length;
    if (data_) std::memset(staged_, 0, length * item_size_);
  }

  // Cache lines that a stretch covers in part cannot be streamed, and a miss holds up every later store.
  FD_INLINE void prefetch(int64_t offset) const {
    if (!data_) return;
    for (const char* edge : {data_ + offset * item_size_, data_ + (offset + length_) * item_size_}) {
      if (reinterpret_cast<uintptr_t>(edge) % kCacheLine) __builtin_prefetch(edge, 1);
    }
  }

  // Takes sign * values at the positions in `vectors`, and writes the stretch from element `offset` on.
  FD_INLINE void write(int64_t offset, const R* values, std::span<const int> vectors) {
    if (!data_) return;
    dispatch_stored<R>(dtype_, [&]<class T>() FD_INLINE_LAMBDA {
      const R sign = sign_;
      for (int at : vectors) simd::store(reinterpret_cast<T*>(staged_) + at, sign * simd::load(values + at));
    });
    if (streams_) stream_copy(data_ + offset * item_size_, staged_, length_ * item_size_);
    else std::memcpy(data_ + offset * item_size_, staged_, length_ * item_size_);
  }

 private:
  // A gradient this large would leave the cache before it is used, and push out the images on its way.
  static constexpr int64_t kStreamedBytes = 8 << 20;

  char* data_;
  int dtype_, item_size_ = 0, length_ = 0;
  R sign_;
  bool streams_;
  alignas(64) char staged_[kStretch * sizeof(R)];
};

}  // namespace fastdenoise::ohem
