// Autograd for fused operators. torch::autograd::Function refuses to run under a transform, so the
// graph node is built by hand.
#pragma once

#include "batchrules/core/fused.h"

namespace batchrules {

// The Autograd kernel: runs the operator and records it.
void record_fused(const Fused& op, Call& call);

}  // namespace batchrules
