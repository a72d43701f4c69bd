#include "batchrules/layers/convolution_patches.h"

#include "batchrules/core/devices.h"

namespace batchrules {
namespace {

constexpr int64_t kMostPatchElements = 1 << 26;

// The window slides over `images`, and stands once at each place of `places`. Both are
// [L, N, C, *S]. A transposed convolution swaps their roles.
struct Slide {
  Slide(const Pullback<>& tensors, const ConvolutionOptions& options)
      : images(options.transposed ? tensors.grad : tensors.x),
        places(options.transposed ? tensors.x : tensors.grad),
        taps(tensors.weight.sym_sizes().slice(3).vec()),
        count(places.sym_size(1) * product(places.sym_sizes().slice(3))) {}

  Tensor images, places;
  Shape taps;
  SymInt count;  // Of one lane's places.
};

// [L, N, C, *S] -> [L, C * taps, N * places]. im2col would launch a kernel for each image.
Tensor patches_of(Tensor images, c10::SymIntArrayRef places, const Shape& taps,
                  const kernels::Window& window) {
  const int64_t dims = std::ssize(taps);
  Dims padding;
  for (int64_t d = dims - 1; d >= 0; --d) padding.insert(padding.end(), 2, window.padding[d]);
  if (padding != Dims(2 * dims, 0)) images = at::constant_pad_nd(images, padding);
  Dims order{0, 2};
  for (int64_t d = 0; d < dims; ++d) {
    const int64_t reach = (taps[d].guard_int(__FILE__, __LINE__) - 1) * window.dilation[d] + 1;
    images = images.unfold(3 + d, reach, window.stride[d])
                 .narrow_symint(3 + d, 0, places[d])
                 .slice(-1, 0, reach, window.dilation[d]);
    order.push_back(3 + dims + d);
  }
  order.push_back(1);
  for (int64_t d = 0; d < dims; ++d) order.push_back(3 + d);
  return images.permute(order).reshape_symint({images.sym_size(0),
                                               images.sym_size(2) * product(taps),
                                               images.sym_size(1) * product(places)});
}

}  // namespace

bool patches_pay(const Pullback<>& tensors, const ConvolutionOptions& options) {
  const Slide slide(tensors, options);
  const SymInt lanes = slide.places.sym_size(0), inputs = tensors.weight.sym_size(2),
               outputs = tensors.weight.sym_size(1) / options.window.groups;
  const bool depthwise = options.window.groups > 1 && inputs == 1;
  if (lanes == 1 || slide.images.sym_size(0) != lanes || depthwise) return false;
  const bool on_cpu = tensors.x.is_cpu();
  if (on_cpu && tensors.x.itemsize() < 4) return false;  // Few processors multiply these fast.
  // Patches cost little if they are the images themselves, or much smaller than the result.
  if (product(slide.taps) == 1 || 2 * slide.count <= outputs) return true;
  // Measured: oneDNN is slow with few channels a group, and has no kernel for float64. The bound
  // for a GPU is the one at which PyTorch's ExpandedWeights changes over.
  return on_cpu ? inputs <= 4 || tensors.x.itemsize() == 8 : lanes >= 32;
}

Tensor weight_gradient_by_patches(const Pullback<>& tensors, const ConvolutionOptions& options) {
  const Slide slide(tensors, options);
  const auto weight = tensors.weight.sym_sizes().slice(1);
  const int64_t groups = options.window.groups;
  const SymInt terms = product(weight.slice(1));
  const auto multiply = [&](const Tensors& piece) {
    const Tensor &images = piece[0], &places = piece[1];
    const SymInt lanes = images.sym_size(0);
    const Tensor patches =
        patches_of(images, places.sym_sizes().slice(3), slide.taps, options.window)
            .reshape_symint({lanes * groups, terms, slide.count});
    const Tensor rows =
        places.transpose(1, 2).reshape_symint({lanes * groups, weight[0] / groups, slide.count});
    return Tensors{at::bmm(rows, patches.mT()).view_symint(concat({lanes}, weight))};
  };
  // Pieces bound the patches, but cost a copy of the result. They would also fix a traced size.
  const Tensors both{slide.images, slide.places};
  if (product(slide.taps) == 1 || slide.count <= weight[0] / groups ||
      slide.images.sym_numel().is_symbolic()) {
    return multiply(both)[0];
  }
  return in_lanes_of(how_many(groups * terms * slide.count, kMostPatchElements), both, multiply)[0];
}

}  // namespace batchrules
