#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// grad and output are [L, *S], and `dim` counts from the end.
Tensors softmax_backward(const Tensor& grad, const Tensor& output, int64_t dim, bool log);

}  // namespace batchrules::kernels
