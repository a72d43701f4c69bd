#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

Tensors convolution_derivative(const Saved& saved);

}  // namespace batchrules
