#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

Tensors row_norm_derivative(const Saved& saved);

}  // namespace batchrules
