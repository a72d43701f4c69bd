#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

Tensors channel_norm_derivative(const Saved& saved);

}  // namespace batchrules
