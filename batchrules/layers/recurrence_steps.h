// The time steps of a recurrence in ATen operators, for lanes. Sequences are [L, T, N, *].
#pragma once

#include "batchrules/layers/recurrence.h"

namespace batchrules {

struct StepGradients : kernels::TraceGradients {
  Tensor projected;  // Of each step's state, if it is a projection.
};

// With `fused`, a step uses the device's fused cell if it has one. That has no second derivative.
Trace<> run_steps(const Recurrence& r, bool fused);
// The trace's y, last_h and last_c hold their gradients, which may be absent.
StepGradients pull_back_steps(const Recurrence& r, const Trace<>& trace, bool fused, bool wants_h);

}  // namespace batchrules
