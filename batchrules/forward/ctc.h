#pragma once

#include "batchrules/core/call.h"

namespace batchrules {

// Folds B into the sequences of a CTC operator's arguments: log_probs [T, B * N, C].
void fold_sequences(Call& call);

}  // namespace batchrules
