// One recurrent layer in one direction, over a whole sequence.
#pragma once

#include "batchrules/core/fused.h"
#include "batchrules/kernels/recurrence.h"

namespace batchrules {

using kernels::Cell;
using kernels::Trace;

// x: [T, N, I], h: [N, P], c: [N, H] in an LSTM, the weights [gates * H, I] and [gates * H, P],
// their biases, and a projection [P, H] from an LSTM's output to its state. Without one, P = H.
template <class T = Tensor>
struct RecurrenceInputs {
  T x{}, h{}, c{}, w_ih{}, w_hh{}, b_ih{}, b_hh{}, w_hr{};
};

struct Recurrence : RecurrenceInputs<> {
  // For one sample.
  Trace<> run() const;

  Cell cell;
  bool reverse;
};

}  // namespace batchrules
