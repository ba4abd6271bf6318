// The CPU kernel: for each chunk, read the inputs, draw the random numbers, apply the model and write.
#include <numeric>

#include "common/parallel.h"
#include "noise/chunk_randoms.h"
#include "noise/core/models.h"
#include "noise/kernels.h"

namespace fastdenoise::noise {
namespace {

constexpr int kCachedDraws = 4;

// What a buffer holds, if that may be wanted again.
struct Run {
  int64_t first = 0;
  int count = 0;
  bool operator==(const Run&) const = default;
};

// One thread's buffers, and the steps that are the same for every model.
template <class S>
class Workspace {
 public:
  using L = SimdLanes<S>;

  Workspace(const Job& job, int levels, int needs) : job_(job), levels_(levels), needs_(needs) {
    for (int operand = 0; operand <= kLine; ++operand) {
      walks_[operand] = Walk(job, operand, operand == kSite && needs & kColorWord ? kLine : operand);
    }
    for (int input = kFirstLevel; input <= levels; ++input) {
      if (job.inputs[input]) continue;
      std::fill_n(input_buffers_[input].values, kChunk, S(job.numbers[input - kFirstLevel]));
      inputs_[input] = input_buffers_[input];
    }
  }

  __attribute__((noinline)) void read_inputs(Chunk chunk) {
    chunk_ = chunk;
    for (int input = kX; input <= levels_; ++input) {
      if (!job_.inputs[input]) continue;
      // A level for each image is the same from one chunk to the next.
      const Walk& walk = walks_[input];
      const Run run =
          walk.step() == 0 && walk.is_one_run(chunk) ? Run{walk.offset_of(chunk.begin), chunk.count} : Run{};
      if (!run.count || run != constant_inputs_[input]) inputs_[input] = read(input, 0);
      constant_inputs_[input] = run;
    }
    if (!(needs_ & kCount)) return;
    for (int i = 0; i < chunk.count; i += L::kWidth) {
      simd::store(rates_ + i, poisson_rate<L>(simd::load(inputs_[kX] + i), simd::load(inputs_[kFirstLevel] + i)));
    }
  }

  const S* read_grad(int64_t draw) { return read(kGrad, draw * job_.grad_draw_stride); }

  __attribute__((noinline)) void draw_randoms(int64_t draw) {
    const Generator generator{job_.key_pointer ? *job_.key_pointer : job_.key, uint32_t(draw)};
    if (needs_ & kCount) fill_counts<S>(generator, chunk_, rates_, counts_);
    if (needs_ & kNormal) normals_ = fill_normals<S>(generator, chunk_, prefetcher(draw), normal_buffer_);
    else if (needs_) prefetcher(draw).fetch_all();
    if (needs_ & kRowNormal) fill_row_normals<S>(generator, walks_[kLine], chunk_, normal_buffer_);
    if (!(needs_ & kMainWord)) return;
    const int slot = int(draw % kCachedDraws);
    main_words_ = main_buffers_[slot];
    walks_[kSite].for_each_run(chunk_, [&](int position, int64_t site, int length) {
      // A pixel's channels take turns, and have the same word.
      const Run run = length == chunk_.count && job_.draws <= kCachedDraws ? Run{site, length} : Run{};
      if (!run.count || run != main_runs_[slot]) generator.fill(kMainStream, site, length, main_words_ + position);
      main_runs_[slot] = run;
      if (needs_ & kQuantizationWord) generator.fill(kQuantizationStream, site, length, extra_words_ + position);
      if (needs_ & kColorWord) {
        const int64_t channel = walks_[kLine].offset_of(chunk_.begin + position);
        generator.fill(kFirstColorStream + uint32_t(channel), site, length, extra_words_ + position);
      }
    });
  }

  template <class Model>
  FD_INLINE Sample<L> sample(int position) {
    Element<L> e{};
    e.x = simd::load(inputs_[kX] + position);
    for (int i = 0; i < Model::kLevels; ++i) e.levels[i] = simd::load(inputs_[kFirstLevel + i] + position);
    if (Model::kNeeds & kNormal) e.normal = simd::load(normals_ + position);
    if (Model::kNeeds & kRowNormal) e.row_normal = simd::load(normal_buffer_ + position);
    if (Model::kNeeds & kCount) e.rate = simd::load(rates_ + position), e.count = simd::load(counts_ + position);
    if (Model::kNeeds & kMainWord) e.main_word = L::load_words(main_words_ + position);
    if (Model::kNeeds & (kQuantizationWord | kColorWord)) e.extra_word = L::load_words(extra_words_ + position);
    return Model::sample(e);
  }

  S* target(int output, int64_t draw) {
    return chunk_target<S>(job_.outputs[output], job_.output_dtypes[output], draw * job_.elements,
                           walks_[kOutput], chunk_, output_buffers_[output]);
  }

  __attribute__((noinline)) void write(int output, int64_t draw, const S* values) {
    if (!job_.outputs[output] || values != output_buffers_[output].values) return;
    write_chunk(job_.outputs[output], job_.output_dtypes[output], draw * job_.elements, walks_[kOutput], chunk_,
                values);
  }

 private:
  Prefetcher prefetcher(int64_t draw) const {
    Prefetcher next;
    for (int input = 0; input < kInputs; ++input) {
      const int64_t shift = input == kGrad ? draw * job_.grad_draw_stride : 0;
      next.follow(job_.inputs[input], job_.input_dtypes[input], shift, walks_[input], chunk_);
    }
    for (int output = 0; output < kMaxOutputs; ++output) {
      const int64_t shift = job_.backward ? 0 : draw * job_.elements;
      next.follow(job_.outputs[output], job_.output_dtypes[output], shift, walks_[kOutput], chunk_);
    }
    return next;
  }

  __attribute__((noinline)) const S* read(int input, int64_t shift) {
    return read_chunk<S>(job_.inputs[input], job_.input_dtypes[input], shift, walks_[input], chunk_,
                         input_buffers_[input]);
  }

  const Job& job_;
  const int levels_, needs_;
  Walk walks_[kLine + 1];
  Chunk chunk_{};
  Run constant_inputs_[kInputs], main_runs_[kCachedDraws];
  const S* inputs_[kInputs] = {};
  const S* normals_ = nullptr;
  Buffer<S> input_buffers_[kInputs], output_buffers_[kMaxOutputs], normal_buffer_, rates_, counts_;
  Buffer<uint32_t> main_buffers_[kCachedDraws], extra_words_;
  uint32_t* main_words_ = nullptr;
};

template <class Model, class S>
void forward_chunk(const Job& job, Workspace<S>& space, int count) {
  const S low = S(job.low), high = S(job.high);
  const bool clips = job.clips();
  for (int64_t draw = 0; draw < job.draws; ++draw) {
    space.draw_randoms(draw);
    S* values = space.target(0, draw);
    for (int i = 0; i < count; i += simd::kLanes<S>) {
      simd::store(values + i, forward_value(space.template sample<Model>(i)));
    }
    for (int i = 0; clips && i < count; i += simd::kLanes<S>) {
      simd::store(values + i, clip<SimdLanes<S>>(simd::load(values + i), low, high));
    }
    space.write(0, draw, values);
  }
}

template <class Model, class S>
void backward_chunk(const Job& job, Workspace<S>& space, int count) {
  const S low = S(job.low), high = S(job.high);
  S* sums[Model::kSlopes];
  for (int output = 0; output < Model::kSlopes; ++output) sums[output] = space.target(output, 0);
  for (int64_t draw = 0; draw < job.draws; ++draw) {
    const S* grad = space.read_grad(draw);
    space.draw_randoms(draw);
    for (int i = 0; i < count; i += simd::kLanes<S>) {
      const auto sample = space.template sample<Model>(i);
      for (int output = 0; output < Model::kSlopes; ++output) {
        const auto term = backward_value(sample, output, simd::load(grad + i), low, high);
        simd::store(sums[output] + i, draw ? simd::load(sums[output] + i) + term : term);
      }
    }
  }
  for (int output = 0; output < Model::kSlopes; ++output) space.write(output, 0, sums[output]);
}

void advise_outputs(const Job& job) {
  for (int output = 0; output < kMaxOutputs; ++output) {
    const int64_t elements = job.elements * (job.backward ? 1 : job.draws);
    if (job.outputs[output]) advise_huge_pages(job.outputs[output], elements * kDtypeBytes[job.output_dtypes[output]]);
  }
}

// For a gradient that the noise does not enter: the same slope and the same NaNs, with no random numbers.
template <class Model>
struct WithoutNoise : Model {
  static constexpr int kSlopes = 1, kNeeds = 0;
};

// With no random numbers, nothing ties the walk to the logical order.
Job in_memory_order(const Job& job) {
  int order[kMaxRank];
  std::iota(order, order + job.rank, 0);
  // An axis of size 1 has any stride, and must not come last.
  const auto stride = [&](int axis) { return job.sizes[axis] == 1 ? INT64_MAX : job.strides[axis][kOutput]; };
  for (int done = 1; done < job.rank; ++done) {
    for (int i = done; i > 0 && stride(order[i - 1]) < stride(order[i]); --i) std::swap(order[i - 1], order[i]);
  }
  Job sorted = job;
  for (int axis = 0; axis < job.rank; ++axis) {
    sorted.sizes[axis] = job.sizes[order[axis]];
    std::copy_n(job.strides[order[axis]], kOperands, sorted.strides[axis]);
  }
  return sorted;
}

template <class Model, class S, bool Backward>
void run(const Job& job, int threads) {
  const Chunking chunks(job, Model::kNeeds != 0);
  const int64_t grain = Model::kNeeds & kCount ? 2048 : 8192;
  parallel_for(threads_for(threads, job.elements, grain), chunks.count(), [&](int64_t begin, int64_t end) {
    Workspace<S> space(job, Model::kLevels, Model::kNeeds);
    for (int64_t index = begin; index < end; ++index) {
      const Chunk chunk = chunks[index];
      space.read_inputs(chunk);
      if constexpr (Backward) backward_chunk<Model>(job, space, chunk.count);
      else forward_chunk<Model>(job, space, chunk.count);
    }
  });
}

}  // namespace

void sample(const SampleArguments& arguments) {
  const Job& job = arguments.job;
  const int threads = arguments.thread_count;
  advise_outputs(job);
  dispatch_model(job.model, [&]<class Model>() {
    dispatch_pass(job, [&]<class S, bool Backward>() {
      if constexpr (Backward && (std::is_same_v<Model, Gaussian> || std::is_same_v<Model, Sensor>)) {
        if (!job.clips() && !job.outputs[1]) return run<WithoutNoise<Model>, S, true>(in_memory_order(job), threads);
      }
      // An impulse's color has no gradient.
      using Cheapest =
          std::conditional_t<Backward && std::is_same_v<Model, Replacement<true>>, Replacement<false>, Model>;
      run<Cheapest, S, Backward>(job, threads);
    });
  });
}

}  // namespace fastdenoise::noise
