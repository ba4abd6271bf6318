#include "norm/activations.h"
#include "norm/mixing.h"
#include "norm/passes.h"

namespace fastdenoise::norm {
namespace {

template <class R>
MixtureWeights<R> softmax(const void* logits, int dtype, LogitRange range) {
  R values[16], weights[3] = {}, total = 0;
  read_parameter(logits, dtype, range.count, values);
  const R largest = *std::max_element(values, values + range.count);
  for (int i = 0; i < range.count; ++i) total += weights[range.first + i] = std::exp(values[i] - largest);
  return {weights[0] / total, weights[1] / total, weights[2] / total};
}

// Pools the planes' statistics over channels or over samples. Seen as `groups`, the (batch, channels)
// arrays are small tensors of their own, so the pass that measured the planes measures them too.
template <class T, class R>
void pool(const T* x, Shape shape, Statistics<R> statistics, Shape groups, Pooling<R> pooling, Pair<R*> out,
          int threads) {
  if (shape.length == 1) return plane_moments(x, groups, out, pooling.between, threads);
  plane_moments(statistics.plane_mean, groups, out, pooling.between, threads);
  const Scratch<R> of_variances(1, 2, groups.channels);
  R* mean_var = of_variances.row(0);
  plane_moments(statistics.plane_var, groups, {mean_var, of_variances.row(1)}, R(0), threads);
  for (int64_t i = 0; i < groups.channels; ++i) out.b[i] += pooling.within * groups.length * mean_var[i];
}

}  // namespace

void run_forward(const ForwardArguments& arguments) {
  const Problem& problem = arguments.problem;
  const Coefficients& coefficients = arguments.coefficients;
  const int threads = arguments.thread_count;
  dispatch_dtype(problem.dtype, [&]<class T>() {
    using R = Real<T>;
    const T* x = static_cast<const T*>(arguments.input);
    const Shape shape = get_shape(problem);
    const int64_t group_size = problem.channel_count / problem.group_count;
    const Statistics<R> s(arguments.statistics, shape);

    if (arguments.reduces) {
      *s.constants = {softmax<R>(arguments.mean_weight, problem.parameter_dtype, LogitRange(problem.mixture)),
                      softmax<R>(arguments.var_weight, problem.parameter_dtype, LogitRange(problem.mixture)),
                      {R(1) / group_size, R(coefficients.layer_within), R(coefficients.layer_between)},
                      {R(1) / problem.batch_size, R(coefficients.batch_within), R(coefficients.batch_between)},
                      R(coefficients.eps),
                      {}};
      if (problem.plane_size > 1)
        plane_moments(x, shape, {s.plane_mean, s.plane_var}, R(1) / (problem.plane_size - problem.correction), threads);
      pool(x, shape, s, {1, problem.batch_size * problem.group_count, group_size, false}, s.constants->layer,
           {s.layer_mean, s.layer_var}, threads);
      R* mean = static_cast<R*>(arguments.running_mean);
      R* var = static_cast<R*>(arguments.running_var);
      if (problem.uses_batch_statistics) {
        pool(x, shape, s, {1, problem.channel_count, problem.batch_size, true}, s.constants->batch,
             {s.batch_mean, s.batch_var}, threads);
        for (int64_t c = 0; mean && c < problem.channel_count; ++c) {
          const double batch_mean = s.batch_mean[c];
          mean[c] = coefficients.running_weight * mean[c] + coefficients.batch_weight * batch_mean;
          var[c] = coefficients.running_weight * var[c] + coefficients.batch_weight * s.batch_var[c] +
                   coefficients.squared_mean_weight * batch_mean * batch_mean;
        }
      } else if (mean) {
        std::copy_n(mean, problem.channel_count, s.batch_mean);
        std::copy_n(var, problem.channel_count, s.batch_var);
      } else {
        std::fill_n(s.batch_mean, 2 * problem.channel_count, R(0));
      }
    }

    if (!arguments.applies) return;
    const T* residual = static_cast<const T*>(arguments.residual);
    T* output = static_cast<T*>(arguments.output);
    const auto normalize = [&](const auto& mixer, auto points) {
      dispatch_activation<R, points>(problem.activation, problem.negative_slope, [&](auto activation) {
        const auto formula = [x, residual, activation](auto at, const auto& vectors) FD_INLINE_LAMBDA {
          const auto& [center, scale, shift] = vectors;
          const Vec<R> z = (at(x) - center) * scale + shift;
          return activation.value(residual ? z + at(residual) : z);
        };
        map_planes<points>(shape, output, output == x, threads, mixer.affine(), formula);
      });
    };
    with_mixer(x, shape, s, arguments.weight, arguments.bias, problem.parameter_dtype, normalize);
  });
}

}  // namespace fastdenoise::norm
