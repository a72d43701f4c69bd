// Each lane's weight gradient as one matrix product of its gradient and its input's patches.
#pragma once

#include "batchrules/layers/affine.h"
#include "batchrules/layers/convolution_options.h"

namespace batchrules {

// Whether that beats a convolution with a group for each lane.
bool patches_pay(const Pullback<>& tensors, const ConvolutionOptions& options);
Tensor weight_gradient_by_patches(const Pullback<>& tensors, const ConvolutionOptions& options);

}  // namespace batchrules
