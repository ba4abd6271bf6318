// The CUDA kernel: each thread reads a quad, draws its random numbers, applies the model and writes.
#pragma once

#include "noise/core/philox.h"
#include "noise/cuda/launch.cuh"
#include "noise/cuda/quad.cuh"
#include "noise/cuda/thread_lanes.cuh"

namespace fastdenoise::noise {

constexpr int kThreadsPerBlock = 128;

struct QuadGenerator {
  uint64_t key;
  uint32_t draw;

  FD_CORE Four<uint32_t> operator()(uint64_t index, uint32_t stream) const {
    using L = PreciseLanes<float>;
    Block<L> blocks[] = {make_counter<L>(index, stream, draw)};
    philox(blocks, key);
    const auto& words = blocks[0].words;
    return {{words[0], words[1], words[2], words[3]}};
  }
};

// A thread retries one element at a time, so a warp waits for its unluckiest thread and not, four times
// over, for the unluckiest element.
template <class L>
FD_CORE void draw_counts(QuadGenerator generate, uint64_t site, Element<L> (&elements)[4]) {
  const auto first = generate(site / 4, kProposalStream), second = generate(site / 4, kAcceptanceStream);
  unsigned pending = 0;
  FD_UNROLL
  for (int i = 0; i < 4; ++i) {
    const auto attempt = attempt_poisson<L>(elements[i].rate, first.values[i], second.values[i]);
    elements[i].count = attempt.count;
    pending |= attempt.accepted ? 0 : 1 << i;
  }
  for (int retry = 0; pending;) {
    // Selections, because an array with a variable index would leave the registers.
    const int chosen = pending & 1 ? 0 : pending & 2 ? 1 : pending & 4 ? 2 : 3;
    auto rate = elements[0].rate;
    FD_UNROLL
    for (int i = 1; i < 4; ++i) rate = chosen == i ? elements[i].rate : rate;
    const auto words = generate(site + chosen, kFirstRetryStream + retry);
    const auto attempt = attempt_poisson<L>(rate, words.values[0], words.values[1]);
    FD_UNROLL
    for (int i = 0; i < 4; ++i) elements[i].count = chosen == i ? attempt.count : elements[i].count;
    if (attempt.accepted || ++retry == kMaxRetries) pending &= pending - 1, retry = 0;
  }
}

template <int Needs, class L, class Quad>
FD_CORE void draw_randoms(QuadGenerator generate, const Quad& quad, Element<L> (&elements)[4]) {
  const uint64_t site = quad.site(), line = quad.line();
  if constexpr (Needs & kCount) draw_counts(generate, site, elements);
  const auto main = generate(site / 4, kMainStream);
  const auto extra = generate(site / 4, Needs & kColorWord ? kFirstColorStream + uint32_t(line) : kQuantizationStream);
  const auto row = generate(line, kRowStream);
  const auto row_normal = normal_pair<L>(row.values[0], row.values[1]).first;
  FD_UNROLL
  for (int i = 0; i < 4; i += 2) {  // the compiler drops whatever the model does not read
    const auto pair = normal_pair<L>(main.values[i], main.values[i + 1]);
    elements[i].normal = pair.first, elements[i + 1].normal = pair.second;
  }
  FD_UNROLL
  for (int i = 0; i < 4; ++i) {
    elements[i].main_word = main.values[i], elements[i].extra_word = extra.values[i];
    elements[i].row_normal = row_normal;
  }
}

template <class Model, class L, class Quad>
FD_CORE void read_elements(const QuadJob& job, const Quad& quad, Element<L> (&elements)[4]) {
  using S = ScalarOf<L>;
  S values[4];
  quad.read(kX, 0, values);
  FD_UNROLL
  for (int i = 0; i < 4; ++i) elements[i].x = values[i];
  FD_UNROLL
  for (int level = 0; level < Model::kLevels; ++level) {
    values[0] = values[1] = values[2] = values[3] = job.number<S>(level);
    if (job.tensors[kFirstLevel + level].data) quad.read(kFirstLevel + level, 0, values);
    FD_UNROLL
    for (int i = 0; i < 4; ++i) elements[i].levels[level] = values[i];
  }
  FD_UNROLL
  for (int i = 0; i < 4; ++i) elements[i].rate = poisson_rate<L>(elements[i].x, elements[i].levels[0]);
}

template <class Model, class S, bool Backward, bool Regular>
FD_CORE void sample_quad(const QuadJob& job, uint32_t index) {
  const uint64_t key = job.key_pointer ? *job.key_pointer : job.key;
  const Quad<Regular> quad(job, index);
  const S low = job.number<S>(kMaxLevels), high = job.number<S>(kMaxLevels + 1);
  Element<ThreadLanes<S>> elements[4] = {};
  read_elements<Model>(job, quad, elements);

  S results[Model::kSlopes][4] = {};
  uint32_t draw = 0;
#pragma unroll 1
  do {
#if defined(__CUDA_ARCH__)
    asm volatile("" : "+r"(draw));  // or every thread prepares the next draw's addresses for every dtype
#endif
    S grad[4];
    if constexpr (Backward) quad.read(kGrad, draw, grad);
    draw_randoms<Model::kNeeds>({key, draw}, quad, elements);
    FD_UNROLL
    for (int i = 0; i < 4; ++i) {
      const auto sample = Model::sample(elements[i]);
      if constexpr (Backward) {
        FD_UNROLL
        for (int output = 0; output < Model::kSlopes; ++output) {
          results[output][i] += backward_value(sample, output, grad[i], low, high);
        }
      } else {
        results[0][i] = clip<ThreadLanes<S>>(forward_value(sample), low, high);
      }
    }
    if constexpr (!Backward) quad.write(0, draw, results[0]);
  } while (++draw < job.draws);

  FD_UNROLL
  for (int output = 0; Backward && output < Model::kSlopes; ++output) {
    if (job.tensors[kOutput + output].data) quad.write(output, 0, results[output]);
  }
}

template <class Model, class S, bool Backward, bool Regular>
__global__ void __launch_bounds__(kThreadsPerBlock) sample_kernel(const __grid_constant__ QuadJob job) {
  const uint32_t index = blockIdx.x * kThreadsPerBlock + threadIdx.x;
  if (index < job.quads) sample_quad<Model, S, Backward, Regular>(job, index);
}

template <class Model, class S, bool Backward, bool Regular>
void launch_variant(const QuadJob& piece, cudaStream_t stream) {
  const uint32_t blocks = (piece.quads + kThreadsPerBlock - 1) / kThreadsPerBlock;
  sample_kernel<Model, S, Backward, Regular><<<blocks, kThreadsPerBlock, 0, stream>>>(piece);
}

template <class Model>
void launch(const Job& job, const QuadJob& piece, cudaStream_t stream) {
  dispatch_pass(job, [&]<class S, bool Backward>() {
    // Beside Poisson counts or float64 arithmetic, addressing costs too little to earn a second kernel.
    constexpr bool has_regular_variant = sizeof(S) == 4 && !(Model::kNeeds & kCount);
    if (piece.is_regular) launch_variant<Model, S, Backward, has_regular_variant>(piece, stream);
    else launch_variant<Model, S, Backward, false>(piece, stream);
  });
}

}  // namespace fastdenoise::noise
