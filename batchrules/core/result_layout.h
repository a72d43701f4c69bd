// The order of results in memory. It is the loop's, since users go on to view them.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// Whether the operator's results are new tensors, laid out as its inputs are.
bool inherits_layout(const c10::OperatorHandle& op);

// In a loop each such result is dense, and so can be viewed. With in_dims=1 the batch would lie
// between a sample's dimensions, so this moves it outermost in the results of a finished call.
void separate_samples(Call& call);

// The same values, dense, and copied only if need be: in the order of another tensor of their
// shape, or in a memory format. Unlike contiguous(format), these work inside vmap.
Tensor laid_out_as(const Tensor& result, const Tensor& other);
Tensor in_format(const Tensor& result, at::MemoryFormat format);

}  // namespace batchrules
