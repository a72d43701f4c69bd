#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// For (self, indices, ...). If a batched index without dimensions would change the order of what is
// selected, moves it and its dimension of `self` to where it does not, and returns true.
bool move_scalar_indices(Call& call);

}  // namespace batchrules
