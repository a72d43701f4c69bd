#include "batchrules/kernels/convolution.h"

#include "batchrules/kernels/product.h"
#include "batchrules/kernels/simd/convolution.h"

namespace batchrules::kernels {
namespace {

using Indices = std::vector<int64_t>;

// Row-major indices of the pairs: outer * extent + inner.
Indices combine(const Indices& outer, int64_t extent, const Indices& inner) {
  Indices all(outer.size() * inner.size());
  auto* next = all.data();
  for (const int64_t i : outer) {
    for (const int64_t j : inner) *next++ = i * extent + j;
  }
  return all;
}

// The tables of simd::Plan, built one dimension at a time.
class Geometry {
 public:
  Geometry(at::IntArrayRef input, at::IntArrayRef output, at::IntArrayRef filter,
           const Window& window, bool transposed) {
    for (size_t d = 0; d < input.size(); ++d) {
      add_dimension(input[d], output[d], filter[d], window.stride[d], window.padding[d],
                    window.dilation[d], transposed);
    }
    const auto list = [](const Indices& all) { return simd::List{all.data(), std::ssize(all)}; };
    for (const auto& each : tables_)
      phases_.push_back(
          {list(each.outputs), list(each.origins), list(each.taps), list(each.shifts)});
  }

  simd::Plan plan() const {
    return {padded_, places_.data(), phases_.data(), std::ssize(phases_), taps_};
  }

 private:
  struct Tables {
    Indices outputs, origins, taps, shifts;
  };

  // Output i and tap t read input i * stride - padding + t * dilation. Transposed, they read
  // (i + padding - t * dilation) / stride, where that is whole.
  void add_dimension(int64_t input, int64_t output, int64_t filter, int64_t stride, int64_t padding,
                     int64_t dilation, bool transposed) {
    std::vector<Tables> phases(transposed ? stride : 1);
    for (int64_t i = 0; i < output; ++i) {
      auto& phase = phases[transposed ? (i + padding) % stride : 0];
      phase.outputs.push_back(i);
      phase.origins.push_back(transposed ? (i + padding) / stride : i * stride - padding);
    }
    for (int64_t t = 0; t < filter; ++t) {
      auto& phase = phases[transposed ? t * dilation % stride : 0];
      phase.taps.push_back(t);
      phase.shifts.push_back(transposed ? -(t * dilation / stride) : t * dilation);
    }
    int64_t low = 0, high = input - 1;
    for (const auto& phase : phases) {
      if (phase.outputs.empty() || phase.taps.empty()) continue;
      low = std::min(low,
                     phase.origins.front() + std::min(phase.shifts.front(), phase.shifts.back()));
      high = std::max(high,
                      phase.origins.back() + std::max(phase.shifts.front(), phase.shifts.back()));
    }
    const int64_t extent = high - low + 1;
    Indices places(input);
    std::iota(places.begin(), places.end(), -low);
    for (auto& phase : phases) {
      for (auto& origin : phase.origins) origin -= low;
    }

    std::vector<Tables> tables;
    for (const auto& outer : tables_) {
      for (const auto& inner : phases) {
        tables.push_back({combine(outer.outputs, output, inner.outputs),
                          combine(outer.origins, extent, inner.origins),
                          combine(outer.taps, filter, inner.taps),
                          combine(outer.shifts, extent, inner.shifts)});
      }
    }
    tables_ = std::move(tables);
    places_ = combine(places_, extent, places);
    padded_ *= extent;
    taps_ *= filter;
  }

  std::vector<Tables> tables_{{{0}, {0}, {0}, {0}}};
  Indices places_{0};
  int64_t padded_ = 1, taps_ = 1;
  std::vector<simd::Phase> phases_;
};

bool suits(const Tensor& x) { return fits_float(x) && simd::path() != simd::Path::kBaseline; }

at::IntArrayRef spatial(const Tensor& tensor) { return tensor.sizes().slice(3); }

Tensor in_either_layout(const Tensor& images) {
  return dense_images(images, at::kFloat, is_interleaved(images));
}

simd::Maps maps_of(const Tensor& images) {
  const int64_t channels = images.size(2), positions = c10::multiply_integers(spatial(images));
  const bool interleaved = is_interleaved(images);
  return {lanes_of<float>(images),
          channels * positions,
          interleaved ? 1 : positions,
          interleaved ? channels : 1,
          channels,
          positions};
}

bool is_pointwise(const Window& window, at::IntArrayRef filter, const Tensor& x,
                  at::IntArrayRef sizes) {
  const auto all = [](at::IntArrayRef values, int64_t wanted) {
    return std::count(values.begin(), values.end(), wanted) == std::ssize(values);
  };
  return window.groups == 1 && all(filter, 1) && all(window.stride, 1) && all(window.padding, 0) &&
         spatial(x) == sizes;
}

// [L, N, C, *S] -> [L, N * S, C]: a view if the images are interleaved or N is 1.
Tensor position_rows(const Tensor& images) { return images.flatten(3).mT().flatten(1, 2); }

}  // namespace

Tensor convolve(const Tensor& x, const Tensor& weight, const Tensor& bias, const Window& window,
                bool transposed, at::IntArrayRef sizes, bool interleaved) {
  const int64_t lanes = count_lanes({x, weight, bias}), batch = x.size(1), groups = window.groups;
  const int64_t inputs = x.size(2) / groups,
                outputs = transposed ? weight.size(2) : weight.size(1) / groups;
  const bool depthwise = groups > 1 && inputs == 1 && outputs == 1;
  // The threads divide the images, and vectors run over a group's output channels.
  if (lanes * batch < simd::thread_count() ||
      (groups > 1 && !depthwise && outputs < 8 && weight.size(0) == 1))
    return {};

  // With one set of filters, PyTorch's kernels gain from a low precision and ours do not.
  if (!suits(x) || (x.scalar_type() != at::kFloat && count_lanes({weight, bias}) == 1)) return {};

  const Tensor input = in_either_layout(x), filters = in_either_layout(weight),
               shift = dense(bias, at::kFloat);
  at::DimVector shape{lanes, batch, groups * outputs};
  shape.append(sizes.begin(), sizes.end());
  const int64_t positions = c10::multiply_integers(sizes);
  // On planes, a 1 x 1 filter is a product that transposes nothing.
  if (is_pointwise(window, spatial(weight), x, sizes) && !interleaved && !is_interleaved(input) &&
      !bias.defined() && positions >= 128 && (weight.size(0) == 1 || batch == 1) &&
      x.size(0) == lanes) {
    const Tensor matrix = filters.flatten(2);
    const Tensor planes = input.reshape({lanes * batch, inputs, positions});
    return as_type(product(transposed ? matrix.mT() : matrix, planes, {}).view(shape),
                   x.scalar_type());
  }

  const Tensor y = empty_images(shape, at::kFloat, interleaved);
  const Geometry geometry(spatial(x), sizes, spatial(weight), window, transposed);
  const simd::Maps w = maps_of(filters);  // Its images are the weight's first dimension.
  const simd::Filters strides{w.lanes, filters.size(1) / groups * w.image_stride,
                              transposed ? w.channel_stride : w.image_stride,
                              transposed ? w.image_stride : w.channel_stride, w.position_stride};
  simd::run(simd::Convolution{lanes, batch, groups, geometry.plan(), maps_of(input), maps_of(y),
                              strides, lanes_of<float>(shift), pointer<float>(y)});
  return as_type(y, x.scalar_type());
}

Tensor filter_gradient(const Tensor& grad, const Tensor& x, const Window& window,
                       at::IntArrayRef filter) {
  const int64_t lanes = count_lanes({grad, x});
  if (!suits(x) || lanes == 1) return {};  // The threads divide the lanes.
  const Tensor input = in_either_layout(x), output = in_either_layout(grad);
  at::DimVector shape{lanes, grad.size(2), x.size(2) / window.groups};
  shape.append(filter.begin(), filter.end());
  // That of a 1 x 1 filter is a product in the result's own order, with vectors over the inputs.
  if (is_pointwise(window, filter, x, spatial(grad)) && x.size(2) >= 32 &&
      (x.size(1) == 1 || (is_interleaved(input) && is_interleaved(output)))) {
    return as_type(product(position_rows(output).mT(), position_rows(input), {}).view(shape),
                   x.scalar_type());
  }
  const Tensor result = at::empty(shape, at::kFloat);
  const Geometry geometry(spatial(x), spatial(grad), filter, window, false);
  simd::run(simd::FilterGradient{lanes, x.size(1), window.groups, geometry.plan(), maps_of(input),
                                 maps_of(output), pointer<float>(result)});
  return as_type(result, x.scalar_type());
}

}  // namespace batchrules::kernels
