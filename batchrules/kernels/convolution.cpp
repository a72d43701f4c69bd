#include "batchrules/kernels/convolution.h"

#include "batchrules/kernels/geometry.h"
#include "batchrules/kernels/product.h"

namespace batchrules::kernels {
namespace {

constexpr int64_t kCachedFloats = 1 << 17;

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

// A convolution's sizes, and the choices that follow from them. Channels are those of one group.
struct Layer {
  Layer(const Tensor& x, int64_t channels, at::IntArrayRef sizes, at::IntArrayRef taps,
        const Window& window, bool transposed)
      : window(window),
        transposed(transposed),
        inputs(x.size(2) / window.groups),
        outputs(channels / window.groups),
        input(spatial(x)),
        output(sizes),
        filter(taps) {
    const auto all = [](at::IntArrayRef values, int64_t wanted) {
      return std::count(values.begin(), values.end(), wanted) == std::ssize(values);
    };
    depthwise = window.groups > 1 && inputs == 1 && outputs == 1;
    pointwise = window.groups == 1 && all(filter, 1) && all(window.stride, 1) &&
                all(window.padding, 0) && input == output;
    if (pointwise) {  // A plane is then one long line.
      input = output = {c10::multiply_integers(sizes)};
      filter = {1};
    }
  }

  // Whether vectors do better along the lines of planes than over the output channels.
  bool favours_planes(bool gradient) const {
    const int64_t vector = vector_floats(), stride = window.stride.back();
    const int64_t width = output.back() / (transposed ? stride : 1);
    if (!depthwise && 2 * outputs <= vector) return width >= outputs;  // They are fuller there.
    // Otherwise planes save the transposes, which count where an output has few terms. Strides cost
    // them moves of their own. The bounds are where the two kernels were measured to break even.
    if (stride > 1 && (depthwise || transposed)) return false;
    const int64_t terms = inputs * c10::multiply_integers(filter);
    if (!gradient) return terms <= (depthwise ? 36 : 72) && 2 * width >= 3 * vector;
    // Each term of a gradient also pays for the end of every line, and for a sum over its vector.
    return terms < 32 && (depthwise ? 4 : 7) * width >= terms * vector &&
           c10::multiply_integers(output) >= 24 * vector;
  }

  // Whether the kernel would mostly copy or multiply zeros, which PyTorch's skip. The padded copy
  // may be twice what the filter's size alone asks for, whatever the dilation and the padding. A
  // transposed filter may be applied at four times the positions that have an input.
  bool is_mostly_padding() const {
    double copied = 1, needed = 1, applied = 1, useful = 1;
    for (size_t d = 0; d < input.size(); ++d) {
      const int64_t stride = window.stride[d], reach = (filter[d] - 1) * window.dilation[d];
      copied *=
          transposed ? (output[d] + reach) / stride + stride : (output[d] - 1) * stride + reach + 1;
      needed *= std::max(input[d], output[d]) + filter[d];
      applied *= transposed ? simd::ceil_div(output[d], stride) : 1;
      useful *= input[d];
    }
    return copied > 2 * needed || applied > 4 * useful;
  }

  Geometry geometry(bool on_planes) const {
    return {input, output, filter, window, transposed, on_planes};
  }

  const Window& window;
  bool transposed, depthwise, pointwise;
  int64_t inputs, outputs;
  at::DimVector input, output, filter;
};

template <class Problem>
void run(const Problem& problem, bool on_planes) {
  on_planes ? simd::run(simd::OnPlanes<Problem>{problem}) : simd::run(problem);
}

// [L, N, C, *S] -> [L, N * S, C]: a view if the images are interleaved or N is 1.
Tensor position_rows(const Tensor& images) { return images.flatten(3).mT().flatten(1, 2); }

}  // namespace

Tensor convolve(const Tensor& x, const Tensor& weight, const Tensor& bias, const Window& window,
                bool transposed, at::IntArrayRef sizes, bool interleaved) {
  const int64_t lanes = count_lanes({x, weight, bias}), batch = x.size(1), groups = window.groups;
  const int64_t channels = transposed ? weight.size(2) * groups : weight.size(1);
  const Layer layer(x, channels, sizes, spatial(weight), window, transposed);
  const bool on_planes = !interleaved && !is_interleaved(x) && layer.favours_planes(false);
  // The threads divide the images. Off planes, vectors run over a group's output channels.
  // PyTorch's divide an image, but gain from that only with one set of filters.
  const int64_t images = lanes * batch;
  if ((weight.size(0) == 1 ? !keeps_threads_busy(images) : images < simd::thread_count()) ||
      layer.is_mostly_padding() ||
      (!on_planes && groups > 1 && !layer.depthwise && layer.outputs < 8 && weight.size(0) == 1))
    return {};

  // With one set of filters, PyTorch's kernels gain from a low precision and ours do not.
  if (!suits(x) || (x.scalar_type() != at::kFloat && count_lanes({weight, bias}) == 1)) return {};

  const Tensor input = in_either_layout(x), filters = in_either_layout(weight),
               shift = dense(bias, at::kFloat);
  at::DimVector shape{lanes, batch, channels};
  shape.append(sizes.begin(), sizes.end());
  const int64_t positions = c10::multiply_integers(sizes);
  // With positions innermost, a 1 x 1 filter is a product that transposes nothing. It also needs no
  // copy of the planes, which counts once that would leave the cache.
  if (layer.pointwise && (!on_planes || layer.inputs * positions > kCachedFloats) && !interleaved &&
      !is_interleaved(input) && !bias.defined() && positions >= 128 &&
      (weight.size(0) == 1 || batch == 1) && x.size(0) == lanes) {
    const Tensor matrix = filters.flatten(2);
    const Tensor planes = input.reshape({lanes * batch, layer.inputs, positions});
    return as_type(product(transposed ? matrix.mT() : matrix, planes, {}).view(shape),
                   x.scalar_type());
  }

  const Tensor y = empty_images(shape, at::kFloat, interleaved);
  const Geometry geometry = layer.geometry(on_planes);
  const simd::Maps w = maps_of(filters);  // Its images are the weight's first dimension.
  const simd::Filters strides{w.lanes, filters.size(1) / groups * w.image_stride,
                              transposed ? w.channel_stride : w.image_stride,
                              transposed ? w.image_stride : w.channel_stride, w.position_stride};
  run(simd::Convolution{lanes, batch, groups, geometry.plan(), maps_of(input), maps_of(y), strides,
                        lanes_of<float>(shift), pointer<float>(y)},
      on_planes);
  return as_type(y, x.scalar_type());
}

Tensor filter_gradient(const Tensor& grad, const Tensor& x, const Window& window,
                       at::IntArrayRef filter) {
  const int64_t lanes = count_lanes({grad, x});
  const Layer layer(x, grad.size(2), spatial(grad), filter, window, false);
  // The threads divide the lanes and their groups, and PyTorch's kernel is half as fast on those.
  if (!suits(x) || lanes == 1 || 2 * lanes * window.groups < simd::thread_count() ||
      layer.is_mostly_padding())
    return {};
  const Tensor input = in_either_layout(x), output = in_either_layout(grad);
  at::DimVector shape{lanes, grad.size(2), x.size(2) / window.groups};
  shape.append(filter.begin(), filter.end());
  const bool on_planes =
      !is_interleaved(input) && !is_interleaved(output) && layer.favours_planes(true);
  // That of a 1 x 1 filter is a product in the result's own order, with vectors over the inputs.
  if (!on_planes && layer.pointwise && x.size(2) >= 32 &&
      (x.size(1) == 1 || (is_interleaved(input) && is_interleaved(output)))) {
    return as_type(product(position_rows(output).mT(), position_rows(input), {}).view(shape),
                   x.scalar_type());
  }
  const Tensor result = at::empty(shape, at::kFloat);
  const Geometry geometry = layer.geometry(on_planes);
  run(simd::FilterGradient{lanes, x.size(1), window.groups, geometry.plan(), maps_of(input),
                           maps_of(output), pointer<float>(result)},
      on_planes);
  return as_type(result, x.scalar_type());
}

}  // namespace batchrules::kernels
