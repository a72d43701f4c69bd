// Checks on the values of every sample, at every level of vmap.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// Raises, naming the operator, unless `holds` is true throughout. It reads nothing back from the
// device, so it can be traced. The stand-in for an empty batch always passes.
void require_all(const Tensor& holds, const std::string& cause);
// Raises IndexError unless low <= index < high throughout.
void require_indices(const Tensor& index, const SymInt& low, const SymInt& high);

// The value, but no less than `least`, of a logical integer scalar that decides a shape. Samples
// must agree on it, unless per_sample_grad is there to split them.
int64_t agreed_size(const Tensor& size, int64_t least);

}  // namespace batchrules
