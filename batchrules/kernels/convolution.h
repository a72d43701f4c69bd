// Convolutions in one to three dimensions, on images [L, N, C, *S] in either layout, computed in
// float32. Each function returns an undefined tensor where PyTorch's kernel is the better one.
#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// One value for each spatial dimension.
struct Window {
  std::vector<int64_t> stride, padding, dilation;
  int64_t groups;
};

// weight: [L, O, C / groups, *K], or [L, C, O / groups, *K] if transposed. -> [L, N, O, *sizes].
// The input gradient of either kind of convolution is one of the other kind.
Tensor convolve(const Tensor& x, const Tensor& weight, const Tensor& bias, const Window& window,
                bool transposed, at::IntArrayRef sizes, bool interleaved);

// Of a plain convolution: -> [L, O, C / groups, *filter], summed over each lane's N images.
Tensor filter_gradient(const Tensor& grad, const Tensor& x, const Window& window,
                       at::IntArrayRef filter);

}  // namespace batchrules::kernels
