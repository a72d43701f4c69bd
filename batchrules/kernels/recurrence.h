// The steps of one recurrent layer in one direction, in float32 and without a projection.
// Sequences are [L, T, N, *] and states [L, N, H].
#pragma once

#include "batchrules/kernels/simd/recurrence.h"
#include "batchrules/kernels/tensors.h"

namespace batchrules::kernels {

using simd::Cell;

// What the steps leave behind. Only an LSTM has c.
template <class T = Tensor>
struct Trace {
  T y{}, last_h{}, last_c{};
  T gates{};     // After their activations.
  T previous{};  // h before each step.
  T inner{};     // An LSTM's c after each step, or what h adds to a GRU's new gate.
};

// The gradients of the gates before their activations, on the input's side and on the state's.
struct TraceGradients {
  Tensor input_side, state_side, first_h, first_c;
};

// Whether the steps are faster here than as separate products, for x: [L, T, N, *].
bool recurrence_pays(const Tensor& x, const Tensor& weight);

// `gates` is what the input adds to each gate. It is contiguous, has all lanes, and is overwritten.
Trace<> recur(const Tensor& gates, const Tensor& h, const Tensor& c, const Tensor& weight,
              const Tensor& bias, Cell cell, bool reverse);

// The trace's y, last_h and last_c hold their gradients, which may be absent.
TraceGradients recur_backward(const Trace<>& trace, const Tensor& c, const Tensor& weight,
                              Cell cell, bool reverse);

}  // namespace batchrules::kernels
