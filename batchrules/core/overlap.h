// Kernels refuse to write a tensor that they also read in part. They look only at tensors without
// gaps, though, and a batch of such parts has gaps.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// Raises if the first argument, which is written, overlaps another in part. All must be logical.
void check_no_overlap(Call& call);

}  // namespace batchrules
