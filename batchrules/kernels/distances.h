// pdist for p = 1, 2 and infinity.
#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// [L, N, D] -> [L, N (N - 1) / 2]
Tensors distances(const Tensor& x, double p);
Tensors distances_backward(const Tensor& grad, const Tensor& x, const Tensor& distances, double p);

}  // namespace batchrules::kernels
