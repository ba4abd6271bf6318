// The CPU works on chunks of consecutive logical elements. This moves them between tensors of any
// strides and dense buffers that stay in the first-level cache.
#pragma once

#include <algorithm>
#include <concepts>

#include "common/parallel.h"
#include "common/simd.h"
#include "common/strided.h"
#include "noise/core/integers.h"
#include "noise/job.h"

namespace fastdenoise::noise {

constexpr int kChunk = 512;

struct Chunk {
  int64_t begin;
  int count;
};

// With room for whole vectors past the end.
template <class T>
struct alignas(64) Buffer {
  T values[kChunk + 144];

  operator T*() { return values; }
};

// One operand's axes, the innermost first, merged as far as its own strides allow.
class Walk {
 public:
  Walk() = default;

  // The axes also stay apart where those of `partner` do.
  Walk(const Job& job, int operand, int partner) {
    int64_t partner_end = 0;
    for (int axis = int(job.rank) - 1; axis >= 0; --axis) {
      const int64_t* strides = job.strides[axis];
      if (rank_ && strides[operand] == sizes_[rank_ - 1] * strides_[rank_ - 1] && strides[partner] == partner_end) {
        sizes_[rank_ - 1] *= job.sizes[axis];
      } else {
        sizes_[rank_] = job.sizes[axis];
        strides_[rank_++] = strides[operand];
      }
      partner_end = strides[partner] * job.sizes[axis];
    }
  }

  int64_t step() const { return strides_[0]; }

  // Calls visit(position in the chunk, offset in the operand, length) for each evenly spaced run.
  template <class Visit>
  FD_INLINE void for_each_run(Chunk chunk, Visit&& visit) const {
    int64_t index[kMaxRank] = {}, rest = chunk.begin, offset = 0;
    for (int axis = 0; axis < rank_; ++axis) {
      const Division division = divide(rest, sizes_[axis]);
      index[axis] = division.remainder, rest = division.quotient;
      offset += index[axis] * strides_[axis];
    }
    for (int position = 0; position < chunk.count;) {
      const int length = int(std::min<int64_t>(chunk.count - position, sizes_[0] - index[0]));
      visit(position, offset, length);
      position += length;
      offset -= index[0] * strides_[0];
      index[0] = 0;
      for (int axis = 1; axis < rank_; ++axis) {
        offset += strides_[axis];
        if (++index[axis] < sizes_[axis]) break;
        offset -= sizes_[axis] * strides_[axis];
        index[axis] = 0;
      }
    }
  }

  int64_t offset_of(int64_t element) const {
    if (rank_ == 1) return element * step();
    int64_t found = 0;
    for_each_run({element, 1}, [&](int, int64_t offset, int) { found = offset; });
    return found;
  }

  bool is_one_run(Chunk chunk) const { return divide(chunk.begin, sizes_[0]).remainder + chunk.count <= sizes_[0]; }

  // Whether the chunk is adjacent in memory and ends on a whole vector of `width`.
  bool is_dense(Chunk chunk, int width) const { return step() == 1 && chunk.count % width == 0 && is_one_run(chunk); }

 private:
  int rank_ = 0;
  int64_t sizes_[kMaxRank], strides_[kMaxRank];
};

// Calls body.template operator()<T>() for a dtype whose arithmetic is done in S.
template <class S, class Body>
FD_INLINE void dispatch_storage(int64_t dtype, Body&& body) {
  if constexpr (std::is_same_v<S, float>) {
    if (dtype == kUInt8) return body.template operator()<uint8_t>();
    if (dtype == kUInt16) return body.template operator()<uint16_t>();
  }
  dispatch_dtype(int(dtype), [&]<class T>() {
    if constexpr (std::is_same_v<Real<T>, S>) body.template operator()<T>();
  });
}

// In whole vectors. As arguments the pointers stay in registers, where a lambda's are read again after each store.
template <class To, class From>
FD_INLINE void convert(To* target, const From* source, int count) {
#pragma GCC unroll 2
  for (int i = 0; i < count; i += simd::kLanes<Real<To>>) simd::store(target + i, simd::load(source + i));
}

// GCC vectorizes this loop better than it widens an explicit vector.
template <std::unsigned_integral From>
__attribute__((noinline)) void convert(float* __restrict target, const From* __restrict source, int count) {
  const int padded_count = (count + simd::kLanes<float> - 1) & -simd::kLanes<float>;
  for (int i = 0; i < padded_count; ++i) target[i] = dequantize(source[i]);
}

template <std::unsigned_integral To>
__attribute__((noinline)) void convert(To* __restrict target, const float* __restrict source, int count) {
#pragma GCC unroll 2
  for (int i = 0; i < count; i += simd::kLanes<float>) {
    const auto words = __builtin_convertvector(scale_for_truncation<To>(simd::load(source + i)), simd::Vec<int32_t>);
    const auto stored = simd::narrow<To>(simd::Vec<uint32_t>(words));
    std::memcpy(target + i, &stored, sizeof stored);
  }
}

// The chunk's values, padded to whole vectors: in the tensor itself if possible, or else in `buffer`.
template <class S>
const S* read_chunk(const void* data, int64_t dtype, int64_t shift, const Walk& walk, Chunk chunk, S* buffer) {
  constexpr int width = simd::kLanes<S>;
  const S* result = buffer;
  dispatch_storage<S>(dtype, [&]<class T>() {
    constexpr bool converts = !std::is_same_v<T, S>;
    Buffer<T> staged;
    const T* source = static_cast<const T*>(data) + shift;
    if (walk.is_dense(chunk, width)) {
      source += walk.offset_of(chunk.begin);
    } else {
      T* gathered = staged;
      if constexpr (!converts) gathered = buffer;
      walk.for_each_run(chunk, [&](int position, int64_t offset, int length) FD_INLINE_LAMBDA {
        gather(gathered + position, source + offset, walk.step(), length);
      });
      std::fill_n(gathered + chunk.count, width, T{});
      source = gathered;
    }
    if constexpr (converts) {
      convert(buffer, source, chunk.count);
    } else {
      result = source;
    }
  });
  return result;
}

// Where to compute a chunk: in the tensor itself if possible, or else in `buffer`, for write_chunk.
template <class S>
S* chunk_target(void* data, int64_t dtype, int64_t shift, const Walk& walk, Chunk chunk, S* buffer) {
  const bool in_place = data && dtype <= kFloat64 && walk.is_dense(chunk, simd::kLanes<S>);
  return in_place ? static_cast<S*>(data) + shift + walk.offset_of(chunk.begin) : buffer;
}

template <class S>
void write_chunk(void* data, int64_t dtype, int64_t shift, const Walk& walk, Chunk chunk, const S* buffer) {
  constexpr int width = simd::kLanes<S>;
  dispatch_storage<S>(dtype, [&]<class T>() {
    Buffer<T> staged;
    T* target = static_cast<T*>(data) + shift;
    const T* source = staged;
    if constexpr (std::is_same_v<T, S>) {
      source = buffer;
    } else {
      const bool dense = walk.is_dense(chunk, width);
      T* rounded = dense ? target + walk.offset_of(chunk.begin) : staged.values;
      convert(rounded, buffer, chunk.count);
      if (dense) return;
    }
    walk.for_each_run(chunk, [&](int position, int64_t offset, int length) FD_INLINE_LAMBDA {
      scatter(target + offset, walk.step(), source + position, length);
    });
  });
}

// Fetches the next chunk's memory a line at a time, from inside a loop that only computes.
class Prefetcher {
 public:
  // Channels-last planes share a stretch of memory, and each fetches its part of the next one.
  void follow(const void* data, int64_t dtype, int64_t shift, const Walk& walk, Chunk chunk) {
    // The hardware keeps up with 8-bit images by itself.
    if (!data || dtype == kUInt8 || walk.step() == 0 || count_ == kMaxTensors) return;
    const int64_t offset = walk.offset_of(chunk.begin);
    const int64_t turn = walk.step() == 1 ? 0 : divide(offset, walk.step()).remainder;
    const int64_t ahead = shift + offset + (walk.step() + turn) * kChunk;
    item_bytes_[count_] = kDtypeBytes[dtype];
    addresses_[count_++] = uintptr_t(data) + ahead * kDtypeBytes[dtype];
  }

  // Three loops share the tensors, because all of them at once would outrun the memory.
  FD_INLINE void fetch(int loop, int offset, int bytes) const {
    for (int i = loop; i < count_; i += 3) {
      for (int line = 0; line < bytes; line += 64) {
        simd::prefetch_to_l2(addresses_[i] + offset + line);
      }
    }
  }

  // For a pass that computes too little to spread them over.
  void fetch_all() const {
    for (int i = 0; i < count_; ++i) {
      for (int line = 0; line < kChunk * item_bytes_[i]; line += 64) {
        simd::prefetch_to_l2(addresses_[i] + line);
      }
    }
  }

 private:
  static constexpr int kMaxTensors = 5;
  uintptr_t addresses_[kMaxTensors] = {};
  int item_bytes_[kMaxTensors] = {}, count_ = 0;
};

// Cuts a tensor into chunks. Planes take turns where they share cache lines, as channels-last ones do, or random words.
class Chunking {
 public:
  Chunking(const Job& job, bool needs_sites) : plane_(job.elements) {
    int64_t inner = 1;
    for (int axis = int(job.rank) - 1; axis >= 0; inner *= job.sizes[axis--]) {
      const bool shares = job.strides[axis][kOutput] == 1 ||
                          (needs_sites && job.strides[axis][kSite] == 0 && job.steps[kOutput] == 1);
      if (shares && inner >= kChunk / 2) plane_ = inner, turns_ = job.sizes[axis];
    }
    per_plane_ = (plane_ + kChunk - 1) / kChunk;
    count_ = job.elements / plane_ * per_plane_;
  }

  int64_t count() const { return count_; }

  Chunk operator[](int64_t index) const {
    if (turns_ == 1) return {index * kChunk, int(std::min<int64_t>(kChunk, plane_ - index * kChunk))};
    const auto [round, turn] = divide(index, turns_);
    const auto [group, chunk_index] = divide(round, per_plane_);
    const int64_t start = chunk_index * kChunk, plane = group * turns_ + turn;
    return {plane * plane_ + start, int(std::min<int64_t>(kChunk, plane_ - start))};
  }

 private:
  int64_t plane_, turns_ = 1, per_plane_, count_;
};

}  // namespace fastdenoise::noise
