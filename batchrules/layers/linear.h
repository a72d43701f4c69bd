// The linear layer. linear, addmm, mm and bmm are all one fused operator.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

// Lanes of products: [L, M, K] x [L, K, N] + [L, N] -> [L, M, N]. Any operand may be shared.
using Product = Tensor (*)(const Tensor& a, const Tensor& b, const Tensor& bias);
// In ATen operators, without copying a shared operand.
Tensor portable_product(const Tensor& a, const Tensor& b, const Tensor& bias);
// On plain CPU tensors: ours where that is faster.
Tensor fastest_product(const Tensor& a, const Tensor& b, const Tensor& bias);

// [L, *, K] -> [L, M, K]
Tensor as_rows(const Tensor& lanes);

// One sample's x: [*, I], weight: [O, I], bias: [O], or nothing if the arguments are anything else.
std::optional<Tensor> regular_linear(const Tensor& x, const Tensor& weight, const Tensor& bias);

// The product of logical tensors, without multiplying, if either is a tangent that PyTorch's
// forward mode has made up for an input without one.
std::optional<Tensor> known_zeros(const Tensor& a, const Tensor& b, c10::SymIntArrayRef sizes);

// The fused operator, for lanes: [L, M, K] x [L, K, N] -> [L, M, N].
Tensor lane_products(const Tensor& a, const Tensor& b);

}  // namespace batchrules
