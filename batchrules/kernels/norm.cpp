#include "batchrules/kernels/norm.h"

#include <span>

#include "batchrules/kernels/simd/norm.h"

namespace batchrules::kernels {
namespace {

// Tensors as the inner loops take them, for activations that are stored as S.
template <class S>
struct Types {
  static constexpr at::ScalarType kReal = c10::CppTypeToScalarType<simd::Real<S>>::value;

  static simd::Lanes<S> read(const Tensor& x) {
    if (!x.defined()) return {};
    return {static_cast<const S*>(x.const_data_ptr()), lane_stride(x)};
  }
  static S* write(const Tensor& y) {
    return y.defined() ? static_cast<S*>(y.mutable_data_ptr()) : nullptr;
  }
};

// Calls body(Types<S>{}) for the dtype of x.
Tensors with_types(const Tensor& x, const auto& body) {
  const auto dtype = x.scalar_type();
  if (dtype == at::kBFloat16) return body(Types<simd::BFloat16>{});
  if (dtype == at::kHalf) return body(Types<simd::Half>{});
  return dtype == at::kDouble ? body(Types<double>{}) : body(Types<float>{});
}

int64_t product(at::IntArrayRef sizes) { return c10::multiply_integers(sizes); }

// [L, parts, ...] -> [L, ...]
Tensor sum_parts(const Tensor& parts) {
  if (!parts.defined()) return parts;
  return parts.size(1) == 1 ? parts.squeeze(1) : parts.sum(1);
}

simd::Images images_of(const Tensor& x, int64_t lanes, int64_t groups) {
  const int64_t channels = x.size(2), size = product(x.sizes().slice(3));
  return {lanes,
          x.size(1),
          channels,
          size,
          is_interleaved(x),
          groups == 0,
          groups ? channels / groups : 1};
}

// With one slope, any dense layout is one plane of one channel.
struct PreluLayout {
  PreluLayout(const Tensor& x, const Tensor& slope, int64_t lanes)
      : interleaved(x.dim() > 2 && is_interleaved(x)),
        images(slope.size(1) > 1
                   ? images_of(x, lanes, 0)
                   : simd::Images{lanes, 1, 1, x.numel() / x.size(0), false, true, 1}) {}

  // Threads divide the lanes and the channels, where PyTorch's divide the elements.
  int64_t tasks() const { return images.lanes * images.channels; }

  bool interleaved;
  simd::Images images;
};

// Rows of `width` elements, whose parameters repeat every `period` rows.
struct RowLayout {
  int64_t width, period;
  at::DimVector statistics;  // The sizes of one lane's.
};

// -> y, mean, rstd, variance
Tensors normalise_rows(const Tensor& x, const Tensor& weight, const Tensor& bias, RowLayout rows,
                       bool centred, bool with_variance, double eps) {
  return with_types(x, [&]<class S>(Types<S> as) -> Tensors {
    using T = simd::Real<S>;
    const int64_t lanes = count_lanes({x, weight, bias});
    const Tensor input = dense(x, x.scalar_type()), scale = dense(weight, as.kReal),
                 shift = dense(bias, as.kReal);
    auto& sizes = rows.statistics;
    sizes.insert(sizes.begin(), lanes);
    const Tensor y = at::empty(with_lanes(x, lanes), x.scalar_type());
    const Tensor mean = empty_if(centred, sizes, as.kReal), rstd = at::empty(sizes, as.kReal),
                 variance = empty_if(with_variance, sizes, as.kReal);
    simd::run(simd::RowNorm<S>{lanes, rstd.numel() / lanes, rows.width, rows.period, eps,
                               as.read(input), lanes_of<T>(scale), lanes_of<T>(shift), as.write(y),
                               pointer<T>(mean), pointer<T>(rstd), pointer<T>(variance)});
    return {y, mean, rstd, variance};
  });
}

// The arguments of a backward pass, or of its second-order terms.
struct Pass {
  Tensor grad, x, mean, rstd, weight;
  Wanted want;
  bool second_order = false, wants_y = false;
  Tensor dx{}, dweight{}, dbias{};

  int64_t lanes() const { return count_lanes({grad, x, mean, rstd, weight, dx, dweight, dbias}); }

  // Lays the arguments out, and runs a problem of either order, whose sizes `problem` gives.
  // -> the gradients of x, weight and bias, or the changes of y and of the first two.
  template <template <class> class SecondOrder>
  Tensors run(bool interleaved, at::IntArrayRef parts, const auto& problem) {
    return with_types(x, [&]<class S>(Types<S> as) -> Tensors {
      using T = simd::Real<S>;
      const auto dtype = x.scalar_type();
      for (Tensor* each : {&grad, &x, &dx}) *each = dense_images(*each, dtype, interleaved);
      for (Tensor* each : {&mean, &rstd, &weight, &dweight, &dbias}) *each = dense(*each, as.kReal);
      const auto like_x = [&](bool wanted) {
        return wanted ? empty_images(with_lanes(x, parts[0]), dtype, interleaved) : Tensor();
      };
      const Tensor y = like_x(wants_y), of_x = like_x(want.input),
                   of_weight = empty_if(want.weight, parts, as.kReal),
                   of_bias = empty_if(want.bias, parts, as.kReal);
      auto p = problem(as);
      p.grad = as.read(grad), p.x = as.read(x);
      p.mean = lanes_of<T>(mean), p.rstd = lanes_of<T>(rstd), p.weight = lanes_of<T>(weight);
      p.grad_x = as.write(of_x), p.grad_weight = pointer<T>(of_weight),
      p.grad_bias = pointer<T>(of_bias);
      if (!second_order) {
        simd::run(p);
        return {of_x, sum_parts(of_weight), sum_parts(of_bias)};
      }
      simd::run(
          SecondOrder<S>{p, {as.read(dx), lanes_of<T>(dweight), lanes_of<T>(dbias), as.write(y)}});
      return {y, of_x, sum_parts(of_weight)};
    });
  }
};

// The parameters' results are [L, *parameter].
Tensors pass_over_rows(Pass pass, int64_t period, at::IntArrayRef parameter) {
  const int64_t lanes = pass.lanes(), width = product(parameter) / period,
                rows = pass.x.numel() / pass.x.size(0) / width;
  // Enough chunks to occupy the threads, and to keep each running sum short.
  const int64_t chunks = std::min(rows, std::max(simd::ceil_div(simd::thread_count(), lanes),
                                                 simd::ceil_div(rows, 128 * period)));
  at::DimVector parts{lanes, chunks};
  parts.append(parameter.begin(), parameter.end());
  return pass.run<simd::RowNormChanges>(false, parts, [&]<class S>(Types<S>) {
    return simd::RowNormBackward<S>{lanes, rows, width, period, chunks};
  });
}

// The loops over channels pay a few scalar operations for each plane. With planes shorter than a
// vector of AVX-512 that is most of the work, so a group is taken as one row instead.
bool groups_are_rows(const simd::Images& images) {
  return !images.pooled && (images.size == 1 || (images.size < 16 && !images.interleaved));
}

// [L, C] -> [L, C * S], for those rows.
Tensor for_each_position(const Tensor& parameter, const simd::Images& images) {
  if (!parameter.defined() || images.size == 1) return parameter;
  return parameter.unsqueeze(2).expand({-1, -1, images.size}).flatten(1);
}

Tensors pass_over_channels(Pass pass, int64_t groups, bool frozen) {
  const auto images = images_of(pass.x, pass.lanes(), groups);
  if (!groups_are_rows(images)) {
    return pass.run<simd::ChannelNormChanges>(
        images.interleaved, {images.lanes, images.sets(), images.channels},
        [&]<class S>(Types<S>) { return simd::ChannelNormBackward<S>{images, frozen}; });
  }
  for (Tensor* each : {&pass.weight, &pass.dweight, &pass.dbias})
    *each = for_each_position(*each, images);
  Tensors results = pass_over_rows(pass, groups, {images.channels, images.size});
  for (Tensor& each : std::span(results).subspan(1 + pass.second_order)) {
    if (each.defined()) each = images.size == 1 ? each.squeeze(2) : each.sum(2);
  }
  return results;
}

}  // namespace

Tensors row_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                 bool centred, double eps) {
  RowLayout rows{product(x.sizes().slice(x.dim() - dims)), 1, at::DimVector(x.sizes().slice(1))};
  std::fill(rows.statistics.end() - dims, rows.statistics.end(), 1);
  Tensors results = normalise_rows(x, weight, bias, rows, centred, false, eps);
  results.pop_back();
  return results;
}

Tensors row_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                          const Tensor& rstd, const Tensor& weight, int64_t dims, int64_t wanted) {
  return pass_over_rows({grad, x, mean, rstd, weight, Wanted(wanted)}, 1,
                        x.sizes().slice(x.dim() - dims));
}

Tensors channel_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const Tensor& known_mean, const Tensor& known_variance, int64_t groups,
                     double eps) {
  const int64_t lanes = count_lanes({x, weight, bias, known_mean, known_variance});
  const auto images = images_of(x, lanes, groups);
  if (groups_are_rows(images)) {
    return normalise_rows(x, for_each_position(weight, images), for_each_position(bias, images),
                          {images.group * images.size, groups, {images.batch, groups}}, true, true,
                          eps);
  }
  return with_types(x, [&]<class S>(Types<S> as) -> Tensors {
    using T = simd::Real<S>;
    const Tensor input = dense_images(x, x.scalar_type(), images.interleaved);
    Tensors in{weight, bias, known_mean, known_variance};
    for (auto& each : in) each = dense(each, as.kReal);

    const Tensor y = empty_images(with_lanes(x, lanes), x.scalar_type(), images.interleaved);
    const auto sizes =
        groups ? at::DimVector{lanes, images.batch, groups} : at::DimVector{lanes, images.channels};
    const Tensor mean = at::empty(sizes, as.kReal), rstd = at::empty(sizes, as.kReal),
                 variance = at::empty(sizes, as.kReal);
    simd::run(simd::ChannelNorm<S>{
        images, eps, as.read(input), lanes_of<T>(in[0]), lanes_of<T>(in[1]), lanes_of<T>(in[2]),
        lanes_of<T>(in[3]), as.write(y), pointer<T>(mean), pointer<T>(rstd), pointer<T>(variance)});
    return {y, mean, rstd, variance};
  });
}

Tensors channel_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                              const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                              int64_t wanted) {
  return pass_over_channels({grad, x, mean, rstd, weight, Wanted(wanted)}, groups, frozen);
}

Tensors row_norm_changes(const Tensor& grad, const Tensor& x, const Tensor& mean,
                         const Tensor& rstd, const Tensor& weight, const Tensor& dx,
                         const Tensor& dweight, const Tensor& dbias, int64_t dims, int64_t wanted) {
  return pass_over_rows({grad, x, mean, rstd, weight, Wanted(wanted >> 1), true, (wanted & 1) != 0,
                         dx, dweight, dbias},
                        1, x.sizes().slice(x.dim() - dims));
}

Tensors channel_norm_changes(const Tensor& grad, const Tensor& x, const Tensor& mean,
                             const Tensor& rstd, const Tensor& weight, const Tensor& dx,
                             const Tensor& dweight, const Tensor& dbias, int64_t groups,
                             bool frozen, int64_t wanted) {
  return pass_over_channels({grad, x, mean, rstd, weight, Wanted(wanted >> 1), true,
                             (wanted & 1) != 0, dx, dweight, dbias},
                            groups, frozen);
}

Tensors prelu(const Tensor& x, const Tensor& slope) {
  const int64_t lanes = count_lanes({x, slope});
  const PreluLayout layout(x, slope, lanes);
  if (!keeps_threads_busy(layout.tasks())) return {};
  return with_types(x, [&]<class S>(Types<S> as) -> Tensors {
    using T = simd::Real<S>;
    const Tensor input = dense_images(x, x.scalar_type(), layout.interleaved),
                 slopes = dense(slope, as.kReal);
    const Tensor y = empty_images(with_lanes(x, lanes), x.scalar_type(), layout.interleaved);
    simd::run(simd::Prelu<S>{layout.images, as.read(input), lanes_of<T>(slopes), as.write(y)});
    return {y};
  });
}

Tensors prelu_backward(const Tensor& grad, const Tensor& x, const Tensor& slope, int64_t wanted) {
  const Wanted want(wanted);
  const int64_t lanes = count_lanes({grad, x, slope});
  const PreluLayout layout(x, slope, lanes);
  // PyTorch moves twice the memory, since it writes the slope's terms out and sums them after.
  if (2 * layout.tasks() < simd::thread_count()) return {};
  return with_types(x, [&]<class S>(Types<S> as) -> Tensors {
    using T = simd::Real<S>;
    const auto dtype = x.scalar_type();
    const Tensor seed = dense_images(grad, dtype, layout.interleaved),
                 input = dense_images(x, dtype, layout.interleaved),
                 slopes = dense(slope, as.kReal);
    const Tensor grad_x =
        want.input ? empty_images(with_lanes(x, lanes), dtype, layout.interleaved) : Tensor();
    const Tensor grad_slope = empty_if(want.weight, with_lanes(slope, lanes), as.kReal);
    simd::run(simd::PreluBackward<S>{layout.images, as.read(seed), as.read(input),
                                     lanes_of<T>(slopes), as.write(grad_x),
                                     pointer<T>(grad_slope)});
    return {grad_x, as_type(grad_slope, dtype)};
  });
}

}  // namespace batchrules::kernels
