// The indices that a backward operator is given. Its kernel trusts them, so under a folded batch a
// bad one would write into another sample's gradient.
#pragma once

#include "batchrules/core/sample_values.h"

namespace batchrules {

// Whether the caller is one of PyTorch's own derivatives. Those pass indices that the forward
// operator made or checked, so an ordinary backward pass need not read them again.
bool indices_are_trusted();

}  // namespace batchrules
