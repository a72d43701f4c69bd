#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// [L, M, K] x [L, K, N] + [L, N] -> [L, M, N] in float32, for any strides. A shared operand is
// never copied lane by lane.
Tensor product(const Tensor& a, const Tensor& b, const Tensor& bias);

// Whether that beats BLAS on these shapes.
bool product_pays(const Tensor& a, const Tensor& b);

}  // namespace batchrules::kernels
