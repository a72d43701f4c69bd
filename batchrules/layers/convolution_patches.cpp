#include "batchrules/layers/convolution_patches.h"

#include "batchrules/core/devices.h"
#include "batchrules/core/tensor_cores.h"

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

// Whether convolutions may use TF32 while matrix products may not, which is PyTorch's default on a
// GPU. Meta tensors stand for a GPU's.
bool only_convolutions_use_tf32(const Tensor& x) {
  if (x.scalar_type() != at::kFloat) return false;
  const auto& context = at::globalContext();
  const auto backend = x.is_cpu() ? at::Float32Backend::MKLDNN : at::Float32Backend::CUDA;
  const auto allows = [&](at::Float32Op op) {
    return context.float32Precision(backend, op) == at::Float32Precision::TF32;
  };
  return allows(at::Float32Op::CONV) && !allows(at::Float32Op::MATMUL) &&
         (x.is_cpu() || (context.userEnabledCuDNN() && (x.is_meta() || is_on_ampere_or_later(x))));
}

// [L, N, C, *S] -> [L, C, *taps, N, *places], a view. im2col would launch a kernel for each image.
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
  return images.permute(order);
}

// rows [G, O, K] x patches [L, C, *taps, N, *places] -> [G, O, terms], as a 1 x 1 convolution with
// G groups of K channels. A switch of TF32 for matrix products would act on all threads.
Tensor convolved_product(const Tensor& rows, const Tensor& patches, int64_t dims, int64_t groups,
                         const SymInt& terms) {
  const SymInt products = rows.sym_size(0), depth = rows.sym_size(2);
  const Tensor planes = patches.unflatten_symint(1, {groups, patches.sym_size(1) / groups})
                            .movedim(dim_range(2, 3 + dims), dim_range(3 + dims, 4 + 2 * dims))
                            .reshape_symint({1, products * depth, terms});
  const SymInt one = 1, none = 0;
  return at::convolution_symint(planes, rows.flatten(0, 1).unsqueeze(2), {}, one, none, one, false,
                                none, products);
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
        patches_of(images, places.sym_sizes().slice(3), slide.taps, options.window);
    const Tensor rows =
        places.transpose(1, 2).reshape_symint({lanes * groups, weight[0] / groups, slide.count});
    // cuDNN counts the elements of one image in 32 bits.
    const SymInt largest = (terms * slide.count * groups).max(weight[0] * terms.max(slide.count));
    const Tensor result =
        only_convolutions_use_tf32(rows) && lanes <= int32_samples(rows, largest)
            ? convolved_product(rows, patches, std::ssize(slide.taps), groups, terms)
            : at::bmm(rows, patches.reshape_symint({lanes * groups, terms, slide.count}).mT());
    return Tensors{result.reshape_symint(concat({lanes}, weight))};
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
