// Autocast for batched operators. Its dispatch key comes after vmap's, so PyTorch applies it to
// whatever a rule calls and not to the operator that the user called. These put it first.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

bool has_autocast_policy(const c10::OperatorHandle& op);
bool autocast_on(const Tensor& tensor);

// Casts the arguments, calls the operator anew with autocast off and returns true. Does nothing
// where autocast is off or leaves the operator alone.
bool autocast_in_front(Call& call);
// Does the same, or else runs `rule`, with autocast off unless the operator is composite.
void autocast_at_vmap_level(Call& call, Action rule);

}  // namespace batchrules
