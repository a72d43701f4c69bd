#include "batchrules/kernels/norm.h"

#include "batchrules/kernels/simd/norm.h"

namespace batchrules::kernels {
namespace {

template <class T>
constexpr at::ScalarType kType = c10::CppTypeToScalarType<T>::value;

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
  bool interleaved;
  simd::Images images;
};

}  // namespace

Tensors row_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, int64_t dims,
                 bool centred, double eps) {
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const int64_t lanes = count_lanes({x, weight, bias}),
                  width = product(x.sizes().slice(x.dim() - dims));
    const Tensor input = dense(x, kType<T>), scale = dense(weight, kType<T>),
                 shift = dense(bias, kType<T>);
    auto sizes = with_lanes(x, lanes);
    const Tensor y = at::empty(sizes, kType<T>);
    std::fill(sizes.end() - dims, sizes.end(), 1);
    const Tensor mean = empty_if(centred, sizes, kType<T>), rstd = at::empty(sizes, kType<T>);
    simd::run(simd::RowNorm<T>{lanes, rstd.numel() / lanes, width, eps, lanes_of<T>(input),
                               lanes_of<T>(scale), lanes_of<T>(shift), pointer<T>(y),
                               pointer<T>(mean), pointer<T>(rstd)});
    return {as_type(y, x.scalar_type()), mean, rstd};
  });
}

Tensors row_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                          const Tensor& rstd, const Tensor& weight, int64_t dims, int64_t wanted) {
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const Wanted want(wanted);
    const auto row = x.sizes().slice(x.dim() - dims);
    const int64_t lanes = count_lanes({grad, x, mean, rstd, weight}), width = product(row);
    const int64_t rows = x.numel() / x.size(0) / width;
    // Enough chunks to occupy the threads, and to keep each running sum short.
    const int64_t chunks = std::min(
        rows, std::max(simd::ceil_div(simd::thread_count(), lanes), simd::ceil_div(rows, 512)));
    at::DimVector parts{lanes, chunks};
    parts.append(row.begin(), row.end());

    Tensors in{grad, x, mean, rstd, weight};
    for (auto& each : in) each = dense(each, kType<T>);
    const Tensor grad_x = empty_if(want.input, with_lanes(x, lanes), kType<T>);
    const Tensor grad_weight = empty_if(want.weight, parts, kType<T>),
                 grad_bias = empty_if(want.bias, parts, kType<T>);
    simd::run(simd::RowNormBackward<T>{lanes, rows, width, chunks, lanes_of<T>(in[0]),
                                       lanes_of<T>(in[1]), lanes_of<T>(in[2]), lanes_of<T>(in[3]),
                                       lanes_of<T>(in[4]), pointer<T>(grad_x),
                                       pointer<T>(grad_weight), pointer<T>(grad_bias)});
    return {as_type(grad_x, x.scalar_type()), sum_parts(grad_weight), sum_parts(grad_bias)};
  });
}

Tensors channel_norm(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const Tensor& known_mean, const Tensor& known_variance, int64_t groups,
                     double eps) {
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const int64_t lanes = count_lanes({x, weight, bias, known_mean, known_variance});
    const auto images = images_of(x, lanes, groups);
    const Tensor input = dense_images(x, kType<T>, images.interleaved);
    Tensors in{weight, bias, known_mean, known_variance};
    for (auto& each : in) each = dense(each, kType<T>);

    const Tensor y = empty_images(with_lanes(x, lanes), kType<T>, images.interleaved);
    const auto sizes =
        groups ? at::DimVector{lanes, images.batch, groups} : at::DimVector{lanes, images.channels};
    const Tensor mean = at::empty(sizes, kType<T>), rstd = at::empty(sizes, kType<T>),
                 variance = at::empty(sizes, kType<T>);
    simd::run(simd::ChannelNorm<T>{images, eps, lanes_of<T>(input), lanes_of<T>(in[0]),
                                   lanes_of<T>(in[1]), lanes_of<T>(in[2]), lanes_of<T>(in[3]),
                                   pointer<T>(y), pointer<T>(mean), pointer<T>(rstd),
                                   pointer<T>(variance)});
    return {as_type(y, x.scalar_type()), mean, rstd, variance};
  });
}

Tensors channel_norm_backward(const Tensor& grad, const Tensor& x, const Tensor& mean,
                              const Tensor& rstd, const Tensor& weight, int64_t groups, bool frozen,
                              int64_t wanted) {
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const Wanted want(wanted);
    const int64_t lanes = count_lanes({grad, x, mean, rstd, weight});
    const auto images = images_of(x, lanes, groups);
    const Tensor seed = dense_images(grad, kType<T>, images.interleaved),
                 input = dense_images(x, kType<T>, images.interleaved);
    Tensors in{mean, rstd, weight};
    for (auto& each : in) each = dense(each, kType<T>);

    const Tensor grad_x =
        want.input ? empty_images(with_lanes(x, lanes), kType<T>, images.interleaved) : Tensor();
    const at::DimVector parts{lanes, images.sets(), images.channels};
    const Tensor grad_weight = empty_if(want.weight, parts, kType<T>),
                 grad_bias = empty_if(want.bias, parts, kType<T>);
    simd::run(simd::ChannelNormBackward<T>{images, frozen, lanes_of<T>(seed), lanes_of<T>(input),
                                           lanes_of<T>(in[0]), lanes_of<T>(in[1]),
                                           lanes_of<T>(in[2]), pointer<T>(grad_x),
                                           pointer<T>(grad_weight), pointer<T>(grad_bias)});
    return {as_type(grad_x, x.scalar_type()), sum_parts(grad_weight), sum_parts(grad_bias)};
  });
}

Tensors prelu(const Tensor& x, const Tensor& slope) {
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const int64_t lanes = count_lanes({x, slope});
    const PreluLayout layout(x, slope, lanes);
    const Tensor input = dense_images(x, kType<T>, layout.interleaved),
                 slopes = dense(slope, kType<T>);
    const Tensor y = empty_images(with_lanes(x, lanes), kType<T>, layout.interleaved);
    simd::run(
        simd::Prelu<T>{layout.images, lanes_of<T>(input), lanes_of<T>(slopes), pointer<T>(y)});
    return {as_type(y, x.scalar_type())};
  });
}

Tensors prelu_backward(const Tensor& grad, const Tensor& x, const Tensor& slope, int64_t wanted) {
  return with_real_type(x, [&]<class T>(T) -> Tensors {
    const Wanted want(wanted);
    const int64_t lanes = count_lanes({grad, x, slope});
    const PreluLayout layout(x, slope, lanes);
    const Tensor seed = dense_images(grad, kType<T>, layout.interleaved);
    const Tensor input = dense_images(x, kType<T>, layout.interleaved),
                 slopes = dense(slope, kType<T>);
    const Tensor grad_x =
        want.input ? empty_images(with_lanes(x, lanes), kType<T>, layout.interleaved) : Tensor();
    const Tensor grad_slope = empty_if(want.weight, with_lanes(slope, lanes), kType<T>);
    simd::run(simd::PreluBackward<T>{layout.images, lanes_of<T>(seed), lanes_of<T>(input),
                                     lanes_of<T>(slopes), pointer<T>(grad_x),
                                     pointer<T>(grad_slope)});
    return {as_type(grad_x, x.scalar_type()), as_type(grad_slope, x.scalar_type())};
  });
}

}  // namespace batchrules::kernels
