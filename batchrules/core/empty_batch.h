// Empty batches, which Poisson sampling produces. Folding B = 0 into another dimension loses that
// dimension's size, so the rule runs on one stand-in sample and the results are cut back to none.
#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

bool needs_stand_in(const Call& call);
void run_on_stand_in(Call& call, Action rule);
// For rules that check values: the stand-in's zeros are not the user's data.
bool on_stand_in();

}  // namespace batchrules
