#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// The result of the call's out-of-place operator, with `self` as its first argument.
Tensor out_of_place(Call& call, const Tensor& self);

}  // namespace batchrules
