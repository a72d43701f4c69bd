// Layer norm and RMS norm, which normalise the last dimensions.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

// Checks one sample's arguments. -> y, mean (if centred), rstd.
Tensors row_norm(const Tensor& x, const Shape& row, const Tensor& weight, const Tensor& bias,
                 bool centred, double eps);

// The tensor has at least the row's dimensions, and its last ones have the row's sizes.
bool ends_with(const Tensor& tensor, const Shape& row);

// A parameter [L, *row] -> [L, 1, ..., *row], with `rank` dimensions.
Tensor over_rows(const Tensor& parameter, int64_t rank);

}  // namespace batchrules
