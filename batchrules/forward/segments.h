#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// The rule of segment_reduce and of its backward, whose kernels take dimensions before `axis` as a
// batch.
void by_segments(Call& call);

}  // namespace batchrules
