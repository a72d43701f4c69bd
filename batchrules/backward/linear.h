#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

Tensors linear_derivative(const Saved& saved);

}  // namespace batchrules
