// What forward and backward share: the saved statistics, and how they mix into each plane's scale and center.
#pragma once

#include <vector>

#include "common/simd_math.h"
#include "norm/loops.h"
#include "norm/norm.h"

namespace fastdenoise::norm {

inline Shape get_shape(const Problem& problem) {
  return {problem.batch_size, problem.channel_count, problem.plane_size, problem.is_channels_last, problem.group_count};
}

template <class R>
struct MixtureWeights {
  R instance, layer, batch;
};

// Over a group of planes: mean = scale * sum(mean), var = within * sum(var) + between * sum(gap^2).
template <class R>
struct Pooling {
  R scale, within, between;
};

template <class R>
struct Constants {
  MixtureWeights<R> mean, var;
  Pooling<R> layer, batch;
  R eps, padding[3];
};

// The layout is described in fastdenoise/norm/constants.py. The constants come last, so a vector that
// runs over the end of any array stays inside the buffer.
template <class R>
struct Statistics {
  R *batch_mean, *batch_var, *layer_mean, *layer_var, *plane_mean, *plane_var;
  Constants<R>* constants;

  static int64_t saved_planes(Shape shape) { return shape.length > 1 ? shape.planes() : 0; }

  Statistics(void* buffer, Shape shape) {
    const int64_t planes = saved_planes(shape);
    batch_mean = static_cast<R*>(buffer), batch_var = batch_mean + shape.channels;
    layer_mean = batch_var + shape.channels, layer_var = layer_mean + shape.batch * shape.group_count;
    plane_mean = layer_var + shape.batch * shape.group_count, plane_var = plane_mean + planes;
    constants = reinterpret_cast<Constants<R>*>(plane_var + planes);
  }
};

// Where a mixture's logits go among (instance, layer, batch).
struct LogitRange {
  int first, count;
  explicit LogitRange(int mixture) : first(mixture == kLayerBatch), count(mixture == kInstanceLayerBatch ? 3 : 2) {}
};

// Parameters come in any dtype. Calls body(pointer, i, count) on each vector of them.
template <class R, class Body>
void for_each_parameter(const void* data, int dtype, int64_t size, Body body) {
  dispatch_dtype(dtype, [&]<class P>() {
    if constexpr (std::is_same_v<Real<P>, R>) {
      for (int64_t i = 0; i < size; i += kLanes<R>) body(static_cast<P*>(const_cast<void*>(data)), AtTail{i, size});
    }
  });
}

// `values` is padded to whole vectors.
template <class R>
void read_parameter(const void* data, int dtype, int64_t size, R* values) {
  for_each_parameter<R>(data, dtype, size, [&](auto* typed, AtTail at) { At{at.offset}.store(values, at(typed)); });
}

template <class R>
void write_parameter(void* data, int dtype, int64_t size, const R* values) {
  for_each_parameter<R>(data, dtype, size, [&](auto* typed, AtTail at) { at.store(typed, At{at.offset}(values)); });
}

// A (batch, groups) array, read as vectors over a sample's channels. With several groups it is expanded beforehand:
// a gather in the loops over (N, C) input would slow them by a quarter, with one group too.
template <class R>
class GroupValues {
 public:
  GroupValues(const R* values, Shape shape) : values_(values) {
    if (shape.group_count == 1) return;
    const int64_t group_size = shape.channels / shape.group_count;
    expanded_.resize(shape.planes() + kLanes<R>);
    for (int64_t group = 0; group < shape.batch * shape.group_count; ++group) {
      std::fill_n(&expanded_[group * group_size], group_size, values[group]);
    }
    values_ = expanded_.data(), sample_stride_ = shape.channels;
  }
  GroupValues(const GroupValues&) = delete;

  // Gives get_vector(channel).
  FD_INLINE auto select_sample(int64_t sample) const {
    return [row = values_ + sample * sample_stride_, is_expanded = sample_stride_ > 1](int64_t channel)
               FD_INLINE_LAMBDA { return is_expanded ? simd::load(row + channel) : simd::broadcast(*row); };
  }

 private:
  const R* values_;
  int64_t sample_stride_ = 1;
  std::vector<R> expanded_;
};

// One vector of planes. Normalized and scaled, a value is (x - center) * scale + bias.
template <class R>
struct Planes {
  Vec<R> mean, var, layer_var, layer_gap, batch_gap, center, inverse_std, scale, bias;
};

// `Points` says that planes are single values: they are their own means, and nothing is saved for them.
template <class T, bool Points, class R = Real<T>>
struct Mixer {
  const T* x;
  Shape shape;
  Statistics<R> statistics;
  Constants<R> constants;
  const R *weight, *bias;
  GroupValues<R> layer_means{statistics.layer_mean, shape}, layer_vars{statistics.layer_var, shape};

  // Gives planes(at, channel) for one sample. It holds copies, which stay in registers across stores.
  FD_INLINE auto operator()(int64_t sample) const {
    const auto layer_mean = layer_means.select_sample(sample), layer_var = layer_vars.select_sample(sample);
    const R eps = constants.eps;
    // Capturing the whole Mixer would copy it to the stack for each sample.
    return [=, x = x, weight = weight, bias = bias, plane_mean = statistics.plane_mean,
            plane_var = statistics.plane_var, batch_mean = statistics.batch_mean, batch_var = statistics.batch_var,
            mean_weights = constants.mean, var_weights = constants.var](auto at, int64_t channel) FD_INLINE_LAMBDA {
      const At of_plane{at.offset}, of_channel{channel};
      Planes<R> p;
      p.mean = Points ? at(x) : of_plane(plane_mean);
      p.var = Points ? Vec<R>{} : of_plane(plane_var);
      // Mixing gaps, not means, keeps a large common offset out of the rounding.
      p.layer_gap = layer_mean(channel) - p.mean;
      p.batch_gap = of_channel(batch_mean) - p.mean;
      p.center = p.mean + (mean_weights.layer * p.layer_gap + mean_weights.batch * p.batch_gap);
      p.layer_var = layer_var(channel);
      Vec<R> var = var_weights.batch * of_channel(batch_var) + (var_weights.layer * p.layer_var + eps);
      if (!Points) var += var_weights.instance * p.var;
      p.inverse_std = Points ? simd::rsqrt(var) : 1 / simd::sqrt(var);
      p.scale = p.inverse_std * of_channel(weight);
      p.bias = of_channel(bias);
      return p;
    };
  }

  // The coefficients {center, scale, bias} of the passes that need no others.
  auto affine() const {
    return [this](int64_t sample) FD_INLINE_LAMBDA {
      return [planes = (*this)(sample)](auto at, int64_t channel) FD_INLINE_LAMBDA {
        const Planes<R> p = planes(at, channel);
        return std::array{p.center, p.scale, p.bias};
      };
    };
  }
};

// Calls body(mixer) with the Mixer that suits the shape.
template <class T, class Body>
void with_mixer(const T* x, Shape shape, Statistics<Real<T>> statistics, const void* weight, const void* bias,
                int parameter_dtype, Body body) {
  const Scratch<Real<T>> affine(1, 2, shape.channels);
  read_parameter(weight, parameter_dtype, shape.channels, affine.row(0));
  read_parameter(bias, parameter_dtype, shape.channels, affine.row(1));
  const auto run = [&]<bool Points>() {
    const Mixer<T, Points> mixer{x, shape, statistics, *statistics.constants, affine.row(0), affine.row(1)};
    body(mixer, std::bool_constant<Points>{});
  };
  shape.length == 1 ? run.template operator()<true>() : run.template operator()<false>();
}

}  // namespace fastdenoise::norm
