// Finds, reads and writes one thread's quad.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "noise/core/integers.h"
#include "noise/cuda/quad_job.cuh"

namespace fastdenoise::noise {

template <class T>
struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) Four {
  T values[4];
};

template <class To, class From>
FD_CORE To convert(From value) {
  if constexpr (std::is_integral_v<From>) return dequantize(value);
  else if constexpr (std::is_integral_v<To>) return To(int32_t(scale_for_truncation<To>(value)));
  else return To(value);
}

// `Regular` leaves out all that QuadJob::is_regular rules out, which halves a Gaussian thread's work.
template <bool Regular>
class Quad {
 public:
  FD_CORE Quad(const QuadJob& job, uint32_t index) : job_(job) {
#pragma unroll 1
    for (int axis = 0; axis < job.last_axis; ++axis) {
      const uint32_t quotient = job.sizes[axis](index);
      advance(axis, index - quotient * job.sizes[axis].divisor);
      index = quotient;
    }
    advance(job.last_axis, index);
    lead_ = Regular ? 0 : (uint32_t(job.first_site) + offsets_[kSite]) % 4;
    first_ = job.starts_rows && offsets_[kColumn] == 0 ? lead_ : 0;
    end_ = job.row_room - int(offsets_[kColumn]) + lead_;
  }

  // Of the quad's first element.
  FD_CORE uint64_t site() const { return (job_.first_site + offsets_[kSite]) & ~uint64_t{3}; }
  FD_CORE uint64_t line() const { return job_.first_line + offsets_[kLine]; }

  template <class S>
  FD_CORE void read(int input, uint32_t draw, S (&values)[4]) const {
    const QuadTensor& tensor = job_.tensors[input];
    const int64_t offset = offsets_[input] + draw * tensor.draw_stride;
    if (sizeof(S) == 8 || tensor.dtype == kFloat32) read_as<S>(tensor, offset, values);
    else if constexpr (sizeof(S) == 4) {
      if (tensor.dtype == kFloat16) read_as<__half>(tensor, offset, values);
      else if (tensor.dtype == kBFloat16 || input != kX) read_as<__nv_bfloat16>(tensor, offset, values);
      else if (tensor.dtype == kUInt8) read_as<uint8_t>(tensor, offset, values);
      else read_as<uint16_t>(tensor, offset, values);
    }
  }

  template <class S>
  FD_CORE void write(int output, uint32_t draw, const S (&values)[4]) const {
    const QuadTensor& tensor = job_.tensors[kOutput + output];
    const int64_t offset = offsets_[kOutput] + draw * tensor.draw_stride;
    if (sizeof(S) == 8 || tensor.dtype == kFloat32) write_as<S>(tensor, offset, values);
    else if constexpr (sizeof(S) == 4) {
      if (tensor.dtype == kFloat16) write_as<__half>(tensor, offset, values);
      else if (tensor.dtype == kBFloat16 || output != 0) write_as<__nv_bfloat16>(tensor, offset, values);
      else if (tensor.dtype == kUInt8) write_as<uint8_t>(tensor, offset, values);
      else write_as<uint16_t>(tensor, offset, values);
    }
  }

 private:
  FD_CORE void advance(int axis, uint32_t coordinate) {
    FD_UNROLL
    for (int i = 0; i < kOperands; ++i) offsets_[i] += coordinate * job_.strides[axis][i];
  }

  FD_CORE bool holds(int element) const { return (element >= first_) & (element < end_); }
  FD_CORE bool is_vector(const QuadTensor& tensor) const { 
    return tensor.is_aligned & (Regular || (holds(0) & holds(3)));
  }

  // Elements outside the row get an arbitrary value.
  template <class T, class S>
  FD_CORE void read_as(const QuadTensor& tensor, int64_t offset, S (&values)[4]) const {
    const T* source = reinterpret_cast<const T*>(tensor.data) + offset;
    Four<T> four = {};
    if (is_vector(tensor)) {
      four = *reinterpret_cast<const Four<T>*>(source - lead_);
    } else if (Regular || tensor.step == 0) {
      four = {{*source, *source, *source, *source}};
    } else {
      source -= lead_ * tensor.step;
      FD_UNROLL
      for (int i = 0; i < 4; ++i, source += tensor.step) {
        if (holds(i)) four.values[i] = *source;
      }
    }
    FD_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = convert<S>(four.values[i]);
  }

  template <class T, class S>
  FD_CORE void write_as(const QuadTensor& tensor, int64_t offset, const S (&values)[4]) const {
    T* target = reinterpret_cast<T*>(tensor.data) + offset;
    const Four<T> four{{convert<T>(values[0]), convert<T>(values[1]), convert<T>(values[2]), convert<T>(values[3])}};
    if (Regular || is_vector(tensor)) {
      *reinterpret_cast<Four<T>*>(target - lead_) = four;
    } else {
      target -= lead_ * tensor.step;
      FD_UNROLL
      for (int i = 0; i < 4; ++i, target += tensor.step) {
        if (holds(i)) *target = four.values[i];
      }
    }
  }

  const QuadJob& job_;
  uint32_t offsets_[kOperands] = {};  // of element `lead_`, since a row can start in the middle of a quad
  int lead_;
  int first_, end_;  // the quad's elements that are in the row
};

}  // namespace fastdenoise::noise
