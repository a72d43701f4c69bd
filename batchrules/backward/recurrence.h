#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

Tensors recurrence_derivative(const Saved& saved);

}  // namespace batchrules
