#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

Tensors attention_derivative(const Saved& saved);

}  // namespace batchrules
