#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// Runs the rule of an operator that makes a tensor like its first argument, so that each sample of
// the result has the call's `memory_format`, if the operator takes one.
void in_memory_format(Call& call, Action rule);

}  // namespace batchrules
