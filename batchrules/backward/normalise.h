// The derivative of every normalisation, in primitive operators.
#pragma once

#include "batchrules/forward/normalise.h"

namespace batchrules {

// Saved statistics with their values as given, and with the derivatives that they have as functions
// of x. PyTorch's own double backward reads saved statistics in this way.
Statistics tied_to(const Tensor& x, const Statistics& saved, const Dims& dims);

// The gradient of x, given that of standardise(x), which is `normal`.
Tensor pull_back_standardise(const Tensor& grad, const Tensor& normal, const Statistics& statistics,
                             const Dims& dims);

// With no dimensions to sum, at::sum would sum them all.
inline Tensor sum_over(const Tensor& tensor, const Dims& dims, ScalarType dtype) {
  return dims.empty() ? tensor.to(dtype, false, /*copy=*/true) : tensor.sum(dims, false, dtype);
}

}  // namespace batchrules
