#pragma once

#include "batchrules/core/types.h"

namespace batchrules {

// index_fill on logical tensors, by way of a mask. `value` has no dimensions.
Tensor fill_by_mask(const Tensor& self, int64_t dim, const Tensor& index, const Tensor& value);

}  // namespace batchrules
