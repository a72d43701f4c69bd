#pragma once

#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

// Over the last two or three dimensions. `options` is the window, stride, padding and dilation,
// each with a value for each of them, and they have been checked. -> the maxima and their places in
// their planes.
Tensors max_pool(const Tensor& x, const std::vector<int64_t>& options, bool ceil_mode);

}  // namespace batchrules::kernels
