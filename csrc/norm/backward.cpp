// With g the gradient before the activation, each plane needs only sum(g) and sum(g * (x - center)).
// They give the gradients of its center and mixed variance, which are totalled over channels and over
// samples, and then grad_x = scale * g + slope * (x - center) + offset.
#include "norm/activations.h"
#include "norm/mixing.h"
#include "norm/passes.h"

namespace fastdenoise::norm {
namespace {

// Laid out like Statistics: totals of the gradients of center and variance, then each plane's two sums.
template <class R>
struct Totals {
  Pair<R*> batch, layer, plane;

  Totals(void* buffer, Shape shape) {
    const Statistics<R> s(buffer, shape);
    batch = {s.batch_mean, s.batch_var}, layer = {s.layer_mean, s.layer_var}, plane = {s.plane_mean, s.plane_var};
  }
};

struct ParameterGradients {
  void *weight, *bias, *mean_logits, *var_logits;
  int dtype;
  LogitRange range;
};

// The gradients of a plane's center and of its mixed variance.
template <class R>
FD_INLINE Pair<Vec<R>> mixed_gradients(const Planes<R>& p, Pair<Vec<R>> sums) {
  return {-p.scale * sums.a, R(-0.5) * p.scale * p.inverse_std * p.inverse_std * sums.b};
}

// `layer` and `batch` are the gradients of those weights, less that of the instance weight.
template <class R>
void write_logit_gradients(MixtureWeights<R> weights, double layer, double batch, void* out, ParameterGradients grads) {
  const double average = weights.layer * layer + weights.batch * batch;
  const R values[32] = {R(weights.instance * -average), R(weights.layer * (layer - average)),
                        R(weights.batch * (batch - average))};
  write_parameter(out, grads.dtype, grads.range.count, values + grads.range.first);
}

// Sums each group of `group_size` adjacent values.
template <class R>
void sum_groups(const R* values, int64_t group_size, int64_t group_count, R* sums) {
  for (int64_t group = 0; group < group_count; ++group) {
    sums[group] = R(std::accumulate(values + group * group_size, values + (group + 1) * group_size, 0.0));
  }
}

// The work on (batch, channels) values: all totals, and the gradients of the parameters. `sums_of` may write to a
// tensor, so no vector runs over into the samples of another block.
template <class Mixer, class SumsOf, class R>
void total_gradients(const Mixer& mixer, SumsOf sums_of, Totals<R> totals, bool from_batch, ParameterGradients grads,
                     int threads) {
  enum { kCenter, kVariance, kWeight, kBias, kColumns };
  constexpr int64_t kMinSummedCount = 128;
  const Shape shape = mixer.shape;
  const int64_t block = std::clamp<int64_t>(shape.batch / 16, 8, 256), blocks = ceil_div(shape.batch, block);
  const Scratch<R> columns(blocks, kColumns + 2, shape.channels);
  const auto mixture_grads = std::make_unique<std::array<double, 4>[]>(blocks);

  parallel_for(threads_for(threads, 8 * shape.planes(), kGrain), blocks, [&](int64_t begin, int64_t end) {
    const int64_t channels = shape.channels;
    const R* batch_var = mixer.statistics.batch_var;
    for (int64_t b = begin; b < end; ++b) {
      const Table<R, kColumns> table(columns, b);
      std::fill(table.rows[0], columns.row(kColumns, b), R(0));
      const Pair<R*> ungrouped{columns.row(kColumns, b), columns.row(kColumns + 1, b)};
      std::array<double, 4> block_grads{};
      Vec<R> mean_layer{}, mean_batch{}, var_layer{}, var_batch{};
      const int64_t last = std::min(shape.batch, (b + 1) * block) - 1;
      for (int64_t n = b * block, pending_count = 0; n <= last; ++n) {
        Vec<R> center{}, variance{};
        const auto planes = mixer(n);
        for_each_vector<R>(n, channels, (last + 1) * channels, [&, sums_of](auto at, int64_t c) FD_INLINE_LAMBDA {
          const At column{c};
          const Planes<R> p = planes(at, c);
          const Pair<Vec<R>> sums = sums_of(at, p);
          const auto [d_center, d_variance] = mixed_gradients(p, sums);
          const auto add = [&](R* row, Vec<R> value) FD_INLINE_LAMBDA { column.store(row, column(row) + value); };
          add(table.rows[kCenter], d_center), add(table.rows[kVariance], d_variance);
          add(table.rows[kWeight], p.inverse_std * sums.b), add(table.rows[kBias], sums.a);
          const auto valid = [&](Vec<R> value) FD_INLINE_LAMBDA {
            return std::is_same_v<decltype(at), At> ? value : simd::first_lanes<R>(channels - c) ? value : Vec<R>{};
          };
          if (shape.group_count > 1) column.store(ungrouped.a, d_center), column.store(ungrouped.b, d_variance);
          center += valid(d_center), variance += valid(d_variance);
          mean_layer += valid(d_center * p.layer_gap), mean_batch += valid(d_center * p.batch_gap);
          var_layer += valid(d_variance * (p.layer_var - p.var));
          var_batch += valid(d_variance * (column(batch_var) - p.var));
        });
        if (const int64_t count = shape.group_count; count > 1) {
          sum_groups(ungrouped.a, channels / count, count, totals.layer.a + n * count);
          sum_groups(ungrouped.b, channels / count, count, totals.layer.b + n * count);
        } else {
          const Pair<R> layer = Sums<R>{center, variance}.total();
          totals.layer.a[n] = layer.a, totals.layer.b[n] = layer.b;
        }
        // Short rows share these horizontal sums, which would take longer than the rows do.
        if ((pending_count += channels) < kMinSummedCount && n < last) continue;
        block_grads[0] += simd::sum(mean_layer), block_grads[1] += simd::sum(mean_batch);
        block_grads[2] += simd::sum(var_layer), block_grads[3] += simd::sum(var_batch);
        mean_layer = mean_batch = var_layer = var_batch = Vec<R>{}, pending_count = 0;
      }
      mixture_grads[b] = block_grads;
    }
  });

  R* first = columns.row(0);
  for (int64_t b = 1; b < blocks; ++b) {
    std::transform(first, columns.row(kColumns), columns.row(0, b), first, std::plus<>());
    for (int i = 0; i < 4; ++i) mixture_grads[0][i] += mixture_grads[b][i];
  }
  // Running statistics do not depend on the input.
  if (!from_batch) std::fill(columns.row(kCenter), columns.row(kWeight), R(0));
  std::copy_n(columns.row(kCenter), shape.channels, totals.batch.a);
  std::copy_n(columns.row(kVariance), shape.channels, totals.batch.b);
  write_parameter(grads.weight, grads.dtype, shape.channels, columns.row(kWeight));
  write_parameter(grads.bias, grads.dtype, shape.channels, columns.row(kBias));
  const Constants<R>& constants = mixer.constants;
  write_logit_gradients(constants.mean, mixture_grads[0][0], mixture_grads[0][1], grads.mean_logits, grads);
  write_logit_gradients(constants.var, mixture_grads[0][2], mixture_grads[0][3], grads.var_logits, grads);
}

// The coefficients {center, scale, bias, offset, slope}. A plane of one value has no slope.
template <bool Points, class Mixer, class SumsOf, class R>
auto input_coefficients(const Mixer& mixer, SumsOf sums_of, Totals<R> totals, const Pair<GroupValues<R>>& layer,
                        int64_t correction) {
  const R per_value = R(1) / mixer.shape.length, per_degree = Points ? 0 : R(2) / (mixer.shape.length - correction);
  return [=, &mixer, &layer](int64_t sample) FD_INLINE_LAMBDA {
    const Constants<R> k = mixer.constants;
    const auto planes = mixer(sample);
    const auto layer_center_total = layer.a.select_sample(sample);
    const auto layer_var_total = layer.b.select_sample(sample);
    return [=](auto at, int64_t channel) FD_INLINE_LAMBDA {
      const Planes<R> p = planes(at, channel);
      const Vec<R> from_layer = k.mean.layer * k.layer.scale * layer_center_total(channel);
      const Vec<R> layer_var = k.var.layer * layer_var_total(channel);
      const Vec<R> batch_var = At{channel}(totals.batch.b);
      const auto [d_center, d_variance] = mixed_gradients(p, sums_of(at, p));
      Vec<R> d_mean = from_layer + k.mean.batch * k.batch.scale * At{channel}(totals.batch.a) -
                      2 * k.layer.between * layer_var * p.layer_gap -
                      2 * k.batch.between * k.var.batch * batch_var * p.batch_gap + k.mean.instance * d_center;
      if constexpr (Points) {
        return std::array{p.center, p.scale, p.bias, d_mean};
      } else {
        const Vec<R> slope = per_degree * (k.var.instance * d_variance + k.layer.within * layer_var +
                                           k.batch.within * k.var.batch * batch_var);
        return std::array{p.center, p.scale, p.bias, d_mean * per_value + slope * (p.center - p.mean), slope};
      }
    };
  };
}

template <class R>
struct SavedSums {
  Pair<R*> plane;
  FD_INLINE Pair<Vec<R>> operator()(auto at, const Planes<R>&) const {
    return {At{at.offset}(plane.a), At{at.offset}(plane.b)};
  }
};

// Gives {g, x - center}. With a residual, g is also its gradient: the first pass stores it, and the second reads it.
template <class T, class Activate, bool Stores, class R = Real<T>>
struct Terms {
  const T *x, *grad, *activation_source;
  T* grad_residual;
  Activate activation;

  FD_INLINE Pair<Vec<R>> operator()(auto at, const auto& vectors) const {
    const Vec<R> gap = at(x) - vectors[0], z = gap * vectors[1] + vectors[2];
    if constexpr (Stores && !std::is_same_v<Activate, Identity>) {
      if (grad_residual) {
        // ReLU's source is its output, which has the sign of its input.
        const Vec<R> source = at(activation_source);
        const Vec<R> g = activation.gradient(activation.kind == kRelu ? source : z + source, at(grad));
        at.store(grad_residual, g);
        return {g, gap};
      }
    }
    return {activation.gradient(z, at(grad)), gap};
  }
};

// A plane's two sums. A plane of one value computes them, and any other has them saved.
template <bool Points, class Formula, class R>
auto create_sum_getter(Formula terms, Totals<R> totals) {
  if constexpr (Points) {
    return [terms](auto at, const Planes<R>& p) FD_INLINE_LAMBDA {
      const auto [g, gap] = terms(at, std::array{p.center, p.scale, p.bias});
      return Pair{g, g * gap};
    };
  } else {
    return SavedSums<R>{totals.plane};
  }
}

template <bool Points, class T, class R>
void reduce_gradients(const BackwardArguments& arguments, const Mixer<T, Points, R>& mixer, Totals<R> totals) {
  const Problem& problem = arguments.problem;
  const ParameterGradients grads{arguments.grad_weight,     arguments.grad_bias,     arguments.grad_mean_weight,
                                 arguments.grad_var_weight, problem.parameter_dtype, LogitRange(problem.mixture)};
  T* grad_residual = static_cast<T*>(arguments.grad_residual);
  if (grad_residual) advise_huge_pages(grad_residual, mixer.shape.size() * sizeof(T));
  dispatch_activation<R, Points>(problem.activation, problem.negative_slope, [&]<class Activate>(Activate activation) {
    const Terms<T, Activate, true> terms{mixer.x, static_cast<const T*>(arguments.grad_output),
                                         static_cast<const T*>(arguments.activation_source), grad_residual, activation};
    if constexpr (!Points) plane_sums(mixer.shape, totals.plane, arguments.thread_count, mixer.affine(), terms);
    total_gradients(mixer, create_sum_getter<Points>(terms, totals), totals, problem.uses_batch_statistics, grads,
                    arguments.thread_count);
  });
}

template <bool Points, class T, class R>
void write_input_gradient(const BackwardArguments& arguments, const Mixer<T, Points, R>& mixer, Totals<R> totals) {
  const Problem& problem = arguments.problem;
  const T* grad = static_cast<const T*>(arguments.grad_residual ? arguments.grad_residual : arguments.grad_output);
  T* grad_input = static_cast<T*>(arguments.grad_input);
  const Pair<GroupValues<R>> layer{{totals.layer.a, mixer.shape}, {totals.layer.b, mixer.shape}};
  const Activation kind = arguments.grad_residual ? kIdentity : problem.activation;
  dispatch_activation<R, Points>(kind, problem.negative_slope, [&]<class Activate>(Activate activation) {
    const Terms<T, Activate, false> terms{mixer.x, grad, nullptr, nullptr, activation};
    const auto formula = [terms](auto at, const auto& vectors) FD_INLINE_LAMBDA {
      const auto [g, gap] = terms(at, vectors);
      Vec<R> rest = vectors[3];
      if constexpr (!Points) rest += vectors[4] * gap;
      return vectors[1] * g + rest;
    };
    const auto coefficients =
        input_coefficients<Points>(mixer, create_sum_getter<Points>(terms, totals), totals, layer, problem.correction);
    map_planes<Points>(mixer.shape, grad_input, grad_input == mixer.x, arguments.thread_count, coefficients, formula);
  });
}

}  // namespace

void run_backward(const BackwardArguments& arguments) {
  const Problem& problem = arguments.problem;
  dispatch_dtype(problem.dtype, [&]<class T>() {
    const Shape shape = get_shape(problem);
    const Totals<Real<T>> totals(arguments.totals, shape);
    with_mixer(static_cast<const T*>(arguments.input), shape, {arguments.statistics, shape}, arguments.weight,
               arguments.bias, problem.parameter_dtype, [&](const auto& mixer, auto) {
                 if (arguments.reduces) reduce_gradients(arguments, mixer, totals);
                 if (arguments.applies) write_input_gradient(arguments, mixer, totals);
               });
  });
}

}  // namespace fastdenoise::norm
