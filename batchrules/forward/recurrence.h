// One recurrent layer in one direction, over a whole sequence.
#pragma once

#include "batchrules/core/fused.h"
#include "batchrules/kernels/recurrence.h"

namespace batchrules {

using kernels::Cell;
using kernels::Trace;

// x: [T, N, I], h: [N, P], c: [N, H] in an LSTM, the weights [gates * H, I] and [gates * H, P],
// their biases, and a projection [P, H] from an LSTM's output to its state. Without one, P = H.
struct Recurrence {
  static constexpr size_t kTensors = 8;
  static constexpr const char* kSchema =
      "Tensor x, Tensor h, Tensor? c, Tensor w_ih, Tensor w_hh, Tensor? b_ih, Tensor? b_hh, "
      "Tensor? w_hr";
  static Recurrence read(std::span<const IValue> tensors, std::span<const IValue> options);
  Tensors tensors() const { return {x, h, c, w_ih, w_hh, b_ih, b_hh, w_hr}; }

  // For one sample. -> y, last h, last c.
  Tensors run() const;
  // For lanes, step by step in ATen operators.
  Trace trace() const;
  bool suits_kernel() const { return kernels::has_fast_product(x) && !w_hr.defined(); }

  Tensor x, h, c, w_ih, w_hh, b_ih, b_hh, w_hr;
  Cell cell;
  bool reverse;
};

// Joins [L, N, *] of each step into [L, T, N, *], in the order of time.
Tensor stack_steps(Tensors steps, bool reversed);

}  // namespace batchrules
