// A job as a kernel sees it. A thread works on a quad: the four sites of a row that share Philox counters.
// The plan's axes count quads, the fastest first (fastdenoise/noise/layout.py).
//
// 64-bit index arithmetic would cost as much as the sampling, so huge jobs are cut into pieces.
#pragma once

#include <algorithm>
#include <array>

#include "noise/core/lanes.h"
#include "noise/job.h"

namespace fastdenoise::noise {

constexpr int64_t kMaxReach = INT32_MAX - 16;

// Divides numbers below 2^31 with a multiplication (Granlund and Montgomery 1994).
struct Divider {
  uint32_t divisor = 1, magic = 0, shift = 0;

  Divider() = default;
  explicit Divider(uint32_t value) : divisor(value) {
    while ((uint64_t{1} << shift) < divisor) ++shift;
    magic = uint32_t((((uint64_t{1} << shift) - divisor) << 32) / divisor + 1);
  }

  FD_CORE uint32_t operator()(uint32_t n) const { return (uint32_t(uint64_t(n) * magic >> 32) + n) >> shift; }
};

// A box within the plan's axes.
struct Piece {
  std::array<int64_t, kMaxRank> sizes{};
  std::array<int64_t, kOperands> origins{};
};

struct QuadTensor {
  char* data = nullptr;  // at the piece's origin
  int64_t step = 0, draw_stride = 0;
  int dtype = 0;
  bool is_aligned = false;  // a whole quad is one aligned vector
};

struct QuadJob {
  const uint64_t* key_pointer;
  uint64_t key;
  uint32_t quads = 1, draws;
  int last_axis;
  Divider sizes[kMaxRank];
  uint32_t strides[kMaxRank][kOperands] = {};
  uint64_t first_site, first_line;
  int row_room;      // from the piece's first column to the end of the row
  bool starts_rows;  // the piece includes each row's first quad
  bool is_regular;   // every quad is whole, and in each tensor it is one aligned vector or one value
  QuadTensor tensors[kInputs + kMaxOutputs];
  // The levels' numbers and then the clipping bounds, twice, because converting is slow on most GPUs.
  float floats[kMaxLevels + 2];
  double doubles[kMaxLevels + 2];

  QuadJob(const Job& job, const Piece& piece)
      : key_pointer(job.key_pointer),
        key(job.key),
        draws(uint32_t(job.draws)),
        last_axis(int(job.rank) - 1),
        first_site(piece.origins[kSite]),
        first_line(piece.origins[kLine]),
        row_room(int(std::min(job.row_length - piece.origins[kColumn], kMaxReach + 8))),
        starts_rows(piece.origins[kColumn] == 0) {
    for (int axis = 0; axis <= last_axis; ++axis) {
      sizes[axis] = Divider(uint32_t(piece.sizes[axis]));
      quads *= sizes[axis].divisor;
      std::copy_n(job.strides[axis], kOperands, strides[axis]);
    }
    for (int i = 0; i < kInputs; ++i) {
      tensors[i] = describe(job, piece, i, job.inputs[i], job.input_dtypes[i], i == kGrad ? job.grad_draw_stride : 0);
    }
    for (int i = 0; i < kMaxOutputs; ++i) {
      const int64_t draw_stride = job.backward || draws == 1 ? 0 : job.elements;
      tensors[kOutput + i] = describe(job, piece, kOutput, job.outputs[i], job.output_dtypes[i], draw_stride);
    }
    is_regular = job.row_length % 4 == 0 && tensors_are_regular();
    for (int axis = 0; axis <= last_axis; ++axis) is_regular &= job.strides[axis][kSite] % 4 == 0;
    std::copy_n(job.numbers.begin(), kMaxLevels, doubles);
    doubles[kMaxLevels] = job.low, doubles[kMaxLevels + 1] = job.high;
    std::copy_n(doubles, kMaxLevels + 2, floats);
  }

  template <class S>
  FD_CORE S number(int index) const {
    return sizeof(S) == 4 ? S(floats[index]) : S(doubles[index]);
  }

 private:
  bool tensors_are_regular() const {
    for (int i = 0; i < kInputs + kMaxOutputs; ++i) {
      if (tensors[i].data && !tensors[i].is_aligned && (i >= kOutput || tensors[i].step != 0)) return false;
    }
    return true;
  }

  static QuadTensor describe(const Job& job, const Piece& piece, int operand, const void* data, int64_t dtype,
                             int64_t draw_stride) {
    if (!data) return {};
    const int bytes = kDtypeBytes[dtype];
    // Quads start where the site is a multiple of 4, so the address has to keep in step with the site.
    bool is_aligned = job.steps[operand] == 1 && draw_stride % 4 == 0 && uintptr_t(data) % (4 * bytes) == 0;
    for (int axis = 0; axis < job.rank; ++axis) {
      is_aligned &= (job.strides[axis][operand] - job.strides[axis][kSite]) % 4 == 0;
    }
    char* origin = static_cast<char*>(const_cast<void*>(data)) + piece.origins[operand] * bytes;
    return {origin, job.steps[operand], draw_stride, int(dtype), is_aligned};
  }
};

// Halves the piece along its longest stretch until its offsets and its count of quads are in reach.
template <class Visit>
void for_each_piece(const Job& job, int64_t max_reach, Piece piece, Visit& visit) {
  int64_t reach = 1, longest = 0;
  int cut = 0;
  for (int axis = 0; axis < job.rank; ++axis) reach *= piece.sizes[axis];
  for (int operand = 0; operand < kOperands; ++operand) {
    int64_t last_offset = 0;
    for (int axis = 0; axis < job.rank; ++axis) {
      const int64_t stretch = (piece.sizes[axis] - 1) * job.strides[axis][operand];
      if (stretch > longest) longest = stretch, cut = axis;
      last_offset += stretch;
    }
    reach = std::max(reach, last_offset);
  }
  if (reach <= max_reach) return visit(QuadJob(job, piece));

  const int64_t size = piece.sizes[cut], half = size / 2;
  piece.sizes[cut] = half;
  for_each_piece(job, max_reach, piece, visit);
  piece.sizes[cut] = size - half;
  for (int operand = 0; operand < kOperands; ++operand) piece.origins[operand] += half * job.strides[cut][operand];
  for_each_piece(job, max_reach, piece, visit);
}

template <class Visit>
void for_each_piece(const Job& job, int64_t max_reach, Visit visit) {
  Piece whole;
  std::copy_n(job.sizes, kMaxRank, whole.sizes.begin());
  for_each_piece(job, max_reach, whole, visit);
}

}  // namespace fastdenoise::noise
