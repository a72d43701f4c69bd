// Results that copy their input's order in memory.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// Whether the operator's results are new tensors, laid out as its inputs are.
bool inherits_layout(const c10::OperatorHandle& op);

// In a loop each such result is dense, and so can be viewed. With in_dims=1 the batch would lie
// between a sample's dimensions, so this moves it outermost in the results of a finished call.
void separate_samples(Call& call);

}  // namespace batchrules
